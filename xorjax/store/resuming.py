"""What lets a rerun go on as if it had never stopped: the plan's runs, and the state of unfinished calls."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xorjax.store.files import replacing

DAMAGE = (zipfile.BadZipFile, OSError, ValueError, EOFError, KeyError, NotImplementedError, RuntimeError)
"""What reading a damaged `.npz` may raise. The zip's checksums catch flipped bits."""


@dataclass(frozen=True)
class ArrayFile:
    """Named arrays that save work but decide no result, so a damaged file counts as a missing one."""

    path: Path

    def load(self) -> dict[str, NDArray[Any]] | None:
        try:
            with self.path.open("rb") as file, np.load(file) as arrays:
                return dict(arrays)
        except DAMAGE:
            return None

    def save(self, snapshot: dict[str, Any]) -> None:
        self.path.parent.mkdir(exist_ok=True)
        with replacing(self.path) as file:
            np.savez(file, **snapshot)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)


def plan_file(store: Path, key: str) -> ArrayFile:
    return ArrayFile(store / "plans" / f"{key}.npz")


def state_file(store: Path, key: str) -> ArrayFile:
    return ArrayFile(store / "unfinished" / f"{key}.npz")
