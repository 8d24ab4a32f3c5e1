"""Says what each cell of a folder's latest study is, so that a stored run becomes a model without the study's files.

It is compressed JSON lines: a head, and then an `Entry` for each row of `cells.csv`.
"""

import dataclasses
import gzip
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from xorjax.core.config import digest
from xorjax.core.errors import CheckpointError
from xorjax.store.descriptions import describe
from xorjax.store.files import replacing
from xorjax.store.folder import STORE
from xorjax.study.sequences import SequenceSpec
from xorjax.study.spec import CellSpec

_NAME = "cells.jsonl.gz"
CELLS_COPY = f"{STORE}/cells.copy"
"""`cells.csv` as it was written. Its rows name the cells, so they must not move when someone sorts that file."""


@dataclasses.dataclass(frozen=True)
class Entry:
    """All that a cell's models have in common."""

    id: str
    description: dict[str, Any]
    """As in a checkpoint."""
    shapes: Mapping[str, Any]
    """Of the tensors, in the order in which a run stores them."""
    curve_steps: list[int]

    @classmethod
    def of(cls, cell: CellSpec) -> Self:
        shapes = {name: tensor.shape for name, tensor in cell.tensors.items()}
        dtypes = cell.architecture.dtypes if isinstance(cell, SequenceSpec) else {}
        return cls(cell.id, describe(cell, cell.num_params, dtypes), shapes, cell.train.curve_steps.tolist())

    @classmethod
    def from_line(cls, line: str) -> Self:
        return cls(**json.loads(line))

    @property
    def line(self) -> str:
        return json.dumps(vars(self))


def manifest_digest(manifest: Mapping[str, Any]) -> str:
    """Ties a catalogue to its manifest, which may gain warnings afterwards."""
    return digest({key: value for key, value in manifest.items() if key != "warnings"})


def write_catalogue(folder: Path, head: Mapping[str, Any], lines: Iterable[str]) -> None:
    with replacing(folder / STORE / _NAME) as file, gzip.GzipFile("", "wb", 1, file, mtime=0) as packed:
        for line in (json.dumps(head), *lines):
            packed.write(f"{line}\n".encode())


def read_head(folder: Path) -> dict[str, Any]:
    """Gives nothing for a folder without a catalogue."""
    return dict(json.loads(_line(folder, 0))) if (folder / STORE / _NAME).exists() else {}


def read_entry(folder: Path, row: int) -> Entry:
    return Entry.from_line(_line(folder, 1 + row))


def read_ids(folder: Path) -> list[str]:
    """Gives the id of each row's cell."""
    return [Entry.from_line(line).id for line in itertools.islice(_lines(folder), 1, None)]


def _line(folder: Path, number: int) -> str:
    """Keeps one line, but reads them all, since the checksum comes last."""
    (wanted,) = [line for index, line in enumerate(_lines(folder)) if index == number]
    return wanted


def _lines(folder: Path) -> Iterator[str]:
    path = folder / STORE / _NAME
    try:
        with gzip.open(path, "rt", encoding="utf-8") as lines:
            yield next(lines)
            yield from lines
    except (OSError, EOFError, ValueError, StopIteration, zlib.error):
        raise CheckpointError(f"{path} is damaged. Run the sweep again: it reuses the runs that are there") from None
