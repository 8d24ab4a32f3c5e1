"""Compiled code on disk, XLA's and our own: kept by default, bounded, and never a reason to fail."""

import contextlib
import functools
import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

MAX_CACHE_BYTES = 512 * 2**20
MAX_GENERATED_BYTES = 64 * 2**20
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _folder() -> Path | None:
    """The user's own folder for the cache, unless caching is off or there is nowhere to write."""
    if not jax.config.values["jax_enable_compilation_cache"]:
        return None
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "xorjax")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):
        return None
    return folder


@functools.cache
def turn_cache_on() -> None:
    """Turns JAX's cache on, unless the caller has set up their own."""
    # A damaged entry only costs a compile.
    warnings.filterwarnings("ignore", ".*persistent compilation cache")
    if jax.config.values["jax_compilation_cache_dir"] or not (folder := _folder()):
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", MAX_CACHE_BYTES)
    # JAX decides at its first compile whether there is a cache.
    compilation_cache.reset_cache()


@contextlib.contextmanager
def bypassing_cache() -> Iterator[None]:
    """Inside, no compiled code is read from the disk or written to it."""
    turn_cache_on()
    was_on = jax.config.values["jax_enable_compilation_cache"]
    try:
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", was_on)
        compilation_cache.reset_cache()


def cached_bytes(name: str, make: Callable[[], bytes]) -> bytes:
    """Gives the generated code of that name from the cache, or else makes it and keeps it there."""
    if not (folder := _folder()):
        return make()
    file = folder / f"{name}.code"
    # Damaged machine code would end the process, so each file starts with a checksum.
    with contextlib.suppress(OSError):
        content = file.read_bytes()
        if content[:_CHECKSUM_BYTES] == hashlib.sha256(content[_CHECKSUM_BYTES:]).digest():
            file.touch()
            return content[_CHECKSUM_BYTES:]
    code = make()
    with contextlib.suppress(OSError):
        file.write_bytes(hashlib.sha256(code).digest() + code)
        _forget_least_used(folder)
    return code


def _forget_least_used(folder: Path) -> None:
    total = 0
    for file in sorted(folder.glob("*.code"), key=lambda file: file.stat().st_mtime, reverse=True):
        total += file.stat().st_size
        if total > MAX_GENERATED_BYTES:
            file.unlink()
