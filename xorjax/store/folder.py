"""The output folder: claims it without harm to what is there, and keeps a second writer out."""

import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from xorjax.core.errors import InputError
from xorjax.store.files import FORMAT_VERSION, check_writable, is_damaged, read_versioned, write_json

STORE = "store"
MODELS = "models"
MANIFEST = "manifest.json"
REPORT = "report.html"
FIGURES = "figures"
TABLES = "tables"
_KIND = "xorjax output folder"
_MARKER = "xorjax.json"
_TABLES = ("runs", "cells", "curves", "effects", "comparisons", "tuning")
_WRITTEN = (*(f"{name}.csv" for name in _TABLES), MANIFEST, REPORT)
KNOCKOUT_FILES = ("knockouts.csv", "head_sets.csv")
SEARCH_TABLE = "searched.csv"
RESERVED = (*_WRITTEN, *KNOCKOUT_FILES, SEARCH_TABLE)
"""In a folder that has been claimed, a file of one of these names counts as xorjax's."""


def check_release(folder: Path) -> None:
    """Refuses the folder of a later release."""
    marker = folder / STORE / _MARKER
    if marker.exists() and not is_damaged(marker, _KIND):
        read_versioned(marker, _KIND)


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = dict(json.loads((folder / MANIFEST).read_bytes()))
    except FileNotFoundError:
        raise InputError(
            f"{folder} has no {MANIFEST}. It holds a comparison of runs made elsewhere, or has lost it"
        ) from None
    except (OSError, ValueError, TypeError):
        manifest = {}
    if not manifest.keys() >= {"name", "study", "tables", "models"}:
        raise InputError(f"{folder / MANIFEST} is damaged. Run the sweep again: it reuses the runs that are there")
    return manifest


def check_folder(folder: Path) -> None:
    """Refuses a folder in which a sweep would replace files that it did not write."""
    try:
        if (folder / STORE / _MARKER).exists():
            check_release(folder)
            return
        taken = [name for name in (*_WRITTEN, MODELS) if os.path.lexists(folder / name)]
        taken += [name for name in (FIGURES, TABLES) if (folder / name).is_file()]
        # Hidden files there are what a kill before the marker was written leaves.
        taken += [STORE] if (folder / STORE).is_file() or any((folder / STORE).glob("[!.]*")) else []
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
    if taken:
        raise InputError(f"{folder} holds {', '.join(taken)}, which xorjax did not write; choose another folder")


@contextmanager
def claimed(folder: Path, warn: Callable[[str], None] = warnings.warn) -> Iterator[None]:
    check_folder(folder)
    check_writable(folder)
    check_writable(folder / STORE)
    lock = _acquired_lock(folder)
    try:
        marker = folder / STORE / _MARKER
        if damaged := is_damaged(marker, _KIND):
            warn(f"{marker} was damaged, and is written again")
        if damaged or not marker.exists():
            write_json(marker, {"kind": _KIND, "format_version": FORMAT_VERSION})
        _remove_half_written(folder)
        yield
    finally:
        lock.release()


def _acquired_lock(folder: Path) -> BaseFileLock:
    """Locks a folder. On a file system without locks, the mere presence of a file is the lock."""
    lock: BaseFileLock = FileLock(folder / STORE / ".lock")
    try:
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise
        except (OSError, NotImplementedError):
            lock = SoftFileLock(folder / STORE / ".in-use")
            lock.acquire(timeout=0)
    except Timeout:
        stale = f". If none is, delete {lock.lock_file}" if isinstance(lock, SoftFileLock) else ""
        raise InputError(
            f"another sweep is writing to {folder}; wait for it, or choose another folder{stale}"
        ) from None
    return lock


def _remove_half_written(folder: Path) -> None:
    """Deletes the partial files that kills have left in the places that a sweep writes to."""
    for place in (".", FIGURES, TABLES, f"{STORE}/**", f"{MODELS}/**"):
        for path in folder.glob(f"{place}/.*.{'[0-9a-f]' * 8}.partial"):
            with suppress(OSError):
                path.unlink()


def seeds_of(manifest: Mapping[str, Any]) -> Sequence[int]:
    seeds = manifest["study"]["seeds"]
    return range(seeds) if isinstance(seeds, int) else list(seeds)
