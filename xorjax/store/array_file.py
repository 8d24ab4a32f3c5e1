"""A file of named arrays, in NumPy's format."""

import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from xorjax.store.files import replacing

# What reading a damaged file may raise. The zip's checksums catch flipped bits.
_DAMAGE = (zipfile.BadZipFile, OSError, ValueError, EOFError, KeyError, NotImplementedError, RuntimeError)
_PIECE_BYTES = 2**14


@dataclass(frozen=True)
class ArrayFile:
    path: Path

    def load(self, names: Collection[str] | None = None) -> dict[str, NDArray[Any]] | None:
        """Reads its arrays, or only those of these names. A missing or damaged file gives None."""
        try:
            with self.path.open("rb") as file, np.load(file) as arrays:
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
        with replacing(self.path) as file:
            np.savez(file, **arrays)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)


def _matching(archive: zipfile.ZipFile, member: str, matches: Callable[[NDArray[Any]], Any]) -> Iterator[NDArray[Any]]:
    """Yields an array's matching records. It reads a few at a time, and to the end, where the checksum is compared."""
    with archive.open(member) as file:
        is_first_format = npy.read_magic(file) == (1, 0)
        _, _, dtype = (npy.read_array_header_1_0 if is_first_format else npy.read_array_header_2_0)(file)
        while dtype.names and (piece := file.read(max(1, _PIECE_BYTES // dtype.itemsize) * dtype.itemsize)):
            rows = np.frombuffer(piece, dtype)
            if len(kept := rows[matches(rows)]):
                yield kept
