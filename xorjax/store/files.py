"""Reads and writes single files. After a kill or a full disk, each is there whole or not at all."""

import ast
import itertools
import json
import os
import secrets
import shutil
import sys
import time
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from xorjax.core.errors import CheckpointError, InputError

FORMAT_VERSION = 1
RUN_AGAIN = "Run the sweep again: it reuses the runs that are there"
# What reading a damaged file may raise. The zip's checksums catch flipped bits.
_DAMAGE = (zipfile.BadZipFile, OSError, ValueError, EOFError, KeyError, RuntimeError, SyntaxError, TypeError)
_PIECE_BYTES = 2**14


class NewerFormatError(CheckpointError):
    """A later release wrote the file."""


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file to write, which takes the place of `path` only once it is complete and on disk."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def unique_name() -> str:
    """Gives a file's name that sorts after all the earlier ones."""
    return f"{time.time_ns():020}-{secrets.token_hex(4)}"


def set_aside(folder: Path, paths: Iterable[Path]) -> Path:
    """Moves these paths of a folder to a new place inside it, which it gives."""
    places = (folder / "set-aside" / str(number) for number in itertools.count(1))
    place = next(place for place in places if not os.path.lexists(place))
    for path in paths:
        target = place / path.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)
    return place


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")


def read_versioned(path: Path, kind: str, error: type[InputError] = InputError) -> dict[str, Any]:
    """Reads a JSON file that xorjax wrote as that kind of thing, in a format that this release reads."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as cause:
        raise error(f"{path} is damaged or unreadable: {cause}") from None
    version = content.get("format_version") if isinstance(content, dict) else None
    if type(version) is int and version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format version {version}, from a newer xorjax; "
            f"this release reads up to version {FORMAT_VERSION}. Upgrade xorjax."
        )
    if type(version) is not int or version < 1 or content.get("kind") != kind:
        raise error(f"{path} is damaged, or is not that of a {kind}")
    return dict(content)


def check_writable(folder: Path) -> None:
    """Makes the folder and tries a write, since permission bits do not tell of a read-only or full disk."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        probe = folder / f".probe.{secrets.token_hex(4)}.partial"
        try:
            probe.write_bytes(b"\0")
        finally:
            probe.unlink(missing_ok=True)
    except FileExistsError:
        raise InputError(f"cannot write to {folder}: it is a file, not a folder") from None
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None


@dataclass(frozen=True)
class ArrayFile:
    """A file of named arrays, in NumPy's format."""

    path: Path

    def load(self, names: Collection[str] | None = None) -> dict[str, NDArray[Any]] | None:
        """Reads its arrays, or only those of these names. A missing or damaged file gives None."""
        try:
            # A header names every metric of a run, and NumPy's own limit is met by a hundred test lengths.
            with self.path.open("rb") as file, np.load(file, max_header_size=sys.maxsize) as arrays:
                return {name: arrays[name] for name in arrays.files if names is None or name in names}
        except _DAMAGE:
            return None

    def matching_rows(
        self, names: Collection[str] | None, matches: Callable[[NDArray[Any]], Any]
    ) -> dict[str, NDArray[Any]] | None:
        """Gives the matching rows of its arrays of records, as `load` would, but holds only a piece at a time."""
        try:
            with zipfile.ZipFile(self.path) as archive:
                members = {member.removesuffix(".npy"): member for member in archive.namelist()}
                wanted = [name for name in members if names is None or name in names]
                found = {name: list(_matching(archive, members[name], matches)) for name in wanted}
        except _DAMAGE:
            return None
        return {name: np.concatenate(pieces) for name, pieces in found.items() if pieces}

    def save(self, arrays: Mapping[str, Any]) -> None:
        self.path.parent.mkdir(exist_ok=True)
        with replacing(self.path) as file, warnings.catch_warnings():
            # A long header, or one with a name outside Latin-1, needs a format that NumPy before 1.17 cannot read.
            warnings.filterwarnings("ignore", "Stored array in format")
            np.savez(file, **arrays)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)


def _matching(archive: zipfile.ZipFile, member: str, matches: Callable[[NDArray[Any]], Any]) -> Iterator[NDArray[Any]]:
    """Yields an array's matching records. It reads a few at a time, and to the end, where the checksum is compared."""
    with archive.open(member) as file:
        dtype = _read_dtype(file)
        while dtype.names and (piece := file.read(max(1, _PIECE_BYTES // dtype.itemsize) * dtype.itemsize)):
            rows = np.frombuffer(piece, dtype)
            if len(kept := rows[matches(rows)]):
                yield kept


def _read_dtype(file: IO[bytes]) -> np.dtype[Any]:
    """Reads an array's header. NumPy has no public reader for that of version 3."""
    version, _ = npy.read_magic(file)
    size = int.from_bytes(file.read(2 if version == 1 else 4), "little")
    header = ast.literal_eval(file.read(size).decode("utf-8" if version == 3 else "latin-1"))
    return npy.descr_to_dtype(header["descr"])
