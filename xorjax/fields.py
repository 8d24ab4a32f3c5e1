"""The base of every config, and the mark that declares a field traced."""

import hashlib
import inspect
import json
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from xorjax.errors import InputError, suggestion

TRACED = "traced"
"""In a field's `Annotated`: cells that differ only here share a compiled program. Other fields are static."""


class Config(BaseModel):
    """Immutable, hashable and strictly typed, so that `softmax = "false"` is an error and not true."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    def static_values(self) -> tuple[tuple[str, Any], ...]:
        fields = type(self).model_fields
        return tuple((name, value) for name, value in self if TRACED not in fields[name].metadata)


def known_names(names: Any, known: Sequence[str], noun: str) -> tuple[str, ...]:
    """Validates a field that lists names, and puts them in one order, so that equal sets are equal cells."""
    names = names.split() if isinstance(names, str) else names
    if not isinstance(names, list | tuple):
        raise ValueError(f"should be a list of {noun} names")
    for name in names:
        if name not in known:
            raise ValueError(f"unknown {noun} {name!r}. {suggestion(str(name), known)}")
    return tuple(name for name in known if name in names)


def function_options(function: Callable[..., Any], given: Sequence[str]) -> dict[str, Any]:
    """A function's parameters but for those `given`, as pydantic fields typed by their annotation or default."""
    fields = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name in given or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if name.startswith("_") or hasattr(Config, name):
            raise InputError(f"the parameter name {name!r} is taken; rename it")
        known = (kind for kind in (parameter.annotation, type(parameter.default)) if _is_plain(kind))
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[name] = (next(known, bool | int | float | str | None), default)
    return fields


def _is_plain(kind: Any) -> bool:
    """Whether a study file can give a value of that type."""
    origin, parts = typing.get_origin(kind), [part for part in typing.get_args(kind) if part is not type(None)]
    if origin is None or origin is typing.Literal:
        return origin is not None or kind in (bool, int, float, str)
    is_union = origin in (typing.Union, type(int | str))
    return _is_plain(parts[0]) if origin is typing.Annotated else is_union and all(map(_is_plain, parts))


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:24]


def file_digest(path: Path) -> str:
    """Of a source file, whatever its line ends."""
    return digest(path.read_bytes().replace(b"\r\n", b"\n").hex())
