"""JAX's compilation cache on disk: on by default, bounded, and never a reason to fail."""

import contextlib
import functools
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import jax
from jax.experimental.compilation_cache import compilation_cache

MAX_BYTES = 512 * 2**20

T = TypeVar("T")


@functools.cache
def _own_folder() -> Path | None:
    """Turns the cache on, unless the caller has set up their own or there is nowhere to write."""
    if jax.config.values["jax_compilation_cache_dir"] or not jax.config.values["jax_enable_compilation_cache"]:
        return None
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "xorjax")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):
        return None
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", MAX_BYTES)
    # JAX decides at its first compile whether there is a cache.
    compilation_cache.reset_cache()
    return folder


def with_cache(compile_it: Callable[[], T]) -> T:
    folder = _own_folder()
    if folder is None:
        return compile_it()
    _remove_orphans(folder)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".*persistent compilation cache")
        compiled = compile_it()
    for warning in caught:
        message = str(warning.message)
        if "persistent compilation cache" not in message:
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
        elif message.startswith("Error reading"):
            # JAX compiles afresh but never replaces a damaged entry, so it would be slow for ever.
            _remove_last_read(folder)
    return compiled


def _remove_orphans(folder: Path) -> None:
    """A kill between an entry and its access time would make every later write fail."""
    for entry in folder.glob("*-cache"):
        if not _access_time_of(entry).exists():
            with contextlib.suppress(OSError):
                entry.unlink()


def _remove_last_read(folder: Path) -> None:
    with contextlib.suppress(OSError, ValueError):
        entry = max(folder.glob("*-cache"), key=lambda entry: _access_time_of(entry).stat().st_mtime_ns)
        entry.unlink()
        _access_time_of(entry).unlink()


def _access_time_of(entry: Path) -> Path:
    return entry.with_name(entry.name.removesuffix("-cache") + "-atime")
