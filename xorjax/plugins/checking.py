"""Prepares a part for a cell: gives it its options, works out its identity, and checks it before any training."""

import dataclasses
import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import jax
from jax.errors import TracerArrayConversionError, TracerBoolConversionError

from xorjax.core.config import digest
from xorjax.core.errors import InputError
from xorjax.plugins.binding import Bound, Fault, PartSpec
from xorjax.plugins.finding import Part
from xorjax.plugins.python_file import describe_error, source_location

Once = Callable[[Hashable, Callable[[], Any]], Any]
"""Calls a function once for each key, and then gives the same result again."""

# Its value is part of the key of each of JAX's caches.
_CACHE_KEY = jax.make_user_context(None)


def checked(key: str, part: Part, options: Mapping[str, Any], sizes: Any, once: Once) -> PartSpec:
    """Binds a part to its options. Its floats are traced, unless it branches on them."""
    floats = {name: value for name, value in options.items() if isinstance(value, float)}
    with blaming(part):
        attempt = None
        if floats and part.kind.traces_floats(part):
            # If the cause is not the tracing, the second attempt meets it again.
            with suppress(Exception):
                attempt = _identified(part, options, floats, sizes, once)
        bound = attempt or _identified(part, options, {}, sizes, once)
        numbers, report = {name: floats[name] for name in bound.traced}, ""
        if not part.is_built_in:
            alike = (part, repr(options), part.kind.checked_alike(sizes))
            report = f"Checked {part}: " + once(alike, lambda: part.kind.check(bound, numbers, sizes))
    return PartSpec(key, part.name, tuple(options.items()), bound.traced, bound, sizes, report)


def _identified(part: Part, options: Mapping[str, Any], numbers: Mapping[str, float], sizes: Any, once: Once) -> Bound:
    """Binds a part with `numbers` traced and its other options fixed."""
    fixed = tuple((name, value) for name, value in options.items() if name not in numbers)
    bound = Bound(part.name, part.name, part, fixed, tuple(numbers))
    return bound if part.is_built_in else identified(bound, numbers, sizes, once)


def identified(bound: Bound, numbers: Mapping[str, float], sizes: Any, once: Once) -> Bound:
    """Gives a plug-in with the digest of what it computes now.

    JAX keeps the trace of any function that the plug-in jits or scans, even after a global that it reads has changed.
    So the plug-in is also traced past JAX's caches, and those are cleared if they are stale.
    """

    def traced() -> str:
        # Our own caches go by `Bound`, and must not know this one.
        unknown = dataclasses.replace(bound, digest=uuid.uuid4().hex)
        return digest(bound.part.kind.programs(unknown, numbers, sizes))

    def identity() -> str:
        with _CACHE_KEY(once("cache key", uuid.uuid4)):
            current = traced()
        if traced() != current:
            jax.clear_caches()
            if traced() != current:
                raise Fault("it computes something else at each call. Give its random numbers a fixed seed")
        return current

    found = once((bound.part, repr(bound), sizes), identity)
    return dataclasses.replace(bound, digest=found, source=bound.part.source_digest)


@contextmanager
def blaming(part: Part) -> Iterator[None]:
    """Turns whatever goes wrong with a part into an `InputError` that names it and the line of its own."""
    try:
        yield
    except InputError:
        raise
    except Fault as fault:
        raise InputError(f"{part}: {fault}{source_location(part.function)}") from None
    except Exception as error:
        occasion = "".join(f" {note}" for note in getattr(error, "__notes__", ()) if note.startswith("on "))
        raise InputError(f"{part} failed{occasion}: {describe_error(error, part.function)}{_advice(error)}") from error


def _advice(error: Exception) -> str:
    if isinstance(error, TracerArrayConversionError):
        return ". Use jax.numpy in the place of numpy"
    if isinstance(error, TracerBoolConversionError):
        return ". Use jnp.where in the place of an `if` on an array"
    return ""
