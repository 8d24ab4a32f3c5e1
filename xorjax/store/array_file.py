"""A file of named arrays, in NumPy's format."""

import ast
import sys
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from xorjax.store.files import replacing

# What reading a damaged file may raise. The zip's checksums catch flipped bits.
_DAMAGE = (zipfile.BadZipFile, OSError, ValueError, EOFError, KeyError, RuntimeError, SyntaxError, TypeError)
_PIECE_BYTES = 2**14


@dataclass(frozen=True)
class ArrayFile:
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
