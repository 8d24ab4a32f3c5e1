"""Refuses data that can be read in two ways, except to make again the data of a model that was trained on a guess."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from xorjax.core.errors import InputError

_IS_STRICT = ContextVar("is_strict", default=True)


def is_strict() -> bool:
    return _IS_STRICT.get()


def doubt(message: str) -> None:
    """Refuses the data, with a message that names the key which settles it. Under `guessing`, reading goes on."""
    if is_strict():
        raise InputError(message)


@contextmanager
def guessing() -> Iterator[None]:
    """Reads as 0.1.6 and earlier did, which guessed where in doubt, and kept totals and rows that are in two splits.

    Nothing may train on the result. The caller must compare its digest with the one that was saved.
    """
    token = _IS_STRICT.set(False)
    try:
        yield
    finally:
        _IS_STRICT.reset(token)
