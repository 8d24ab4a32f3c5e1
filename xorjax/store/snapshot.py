"""One file with all that the report of a folder's latest study is made from."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xorjax.core.errors import InputError
from xorjax.store.array_file import ArrayFile
from xorjax.store.folder import MANIFEST, STORE

# NumPy's format, under a name that no reader of shards takes for one.
SNAPSHOT = f"{STORE}/latest.snapshot"
_DESCRIPTION = "description"


def write_snapshot(folder: Path, description: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]) -> None:
    text = np.frombuffer(json.dumps(description).encode(), np.uint8)
    ArrayFile(folder / SNAPSHOT).save({**arrays, _DESCRIPTION: text})


def check_snapshot(folder: Path, action: str = "report") -> Path:
    path = folder / SNAPSHOT
    if path.is_file():
        return path
    if (folder / STORE).is_dir():
        raise InputError(f"{folder} holds no finished sweep. Run the sweep again: it reuses the runs that are there")
    if (folder / MANIFEST).is_file():
        raise InputError(f"{folder} has no {STORE}/, in which a sweep keeps its runs")
    inside = sorted(found.parents[1] for found in folder.glob(f"*/{SNAPSHOT}"))
    problem = "it is not the output folder of a sweep" if folder.exists() else "there is no such folder"
    raise InputError(f"nothing to {action} at {folder}: {problem}" + (f". Did you mean {inside[0]}?" if inside else ""))


def read_snapshot(folder: Path) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    path = check_snapshot(folder)
    arrays = ArrayFile(path).load() or {}
    if _DESCRIPTION not in arrays:
        raise InputError(f"{path} is damaged. Run the sweep again: it reuses the runs that are there")
    return json.loads(arrays.pop(_DESCRIPTION).tobytes()), arrays
