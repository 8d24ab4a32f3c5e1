"""What a folder records of its latest study: each of its cells, and what the next study will be compared with."""

import dataclasses
import gzip
import itertools
import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd

from xorjax.core.config import Config, digest, lazy, with_tuples
from xorjax.core.errors import CheckpointError
from xorjax.core.runs import Runs
from xorjax.models.transformer.config import TransformerConfig
from xorjax.store.descriptions import describe
from xorjax.store.files import RUN_AGAIN, replacing, write_json
from xorjax.store.folder import STORE
from xorjax.store.shards import stored_run
from xorjax.store.tables import column_types, read_csv, write_csv
from xorjax.study.block import BlockSpec
from xorjax.study.describing import data_digest, task_name
from xorjax.study.sequences import SequenceSpec
from xorjax.study.spec import CellSpec
from xorjax.study.study import Study
from xorjax.study.train_config import SequenceTrain
from xorjax.tasks.settings import SCORING, SequenceTask

_CATALOGUE = f"{STORE}/cells.jsonl.gz"
_CELLS_COPY = f"{STORE}/cells.copy"
"""This is `cells.csv` as it was written. Its rows name the cells, so they must not move when someone sorts that."""
_CONFIGS: dict[str, type[Config]] = {"task": SequenceTask, "model": TransformerConfig, "train": SequenceTrain}
_environment = lazy("xorjax.plugins.probing:environment")


@dataclasses.dataclass(frozen=True)
class Entry:
    """All that a cell's models have in common."""

    id: str
    description: dict[str, Any]
    """It has the form that a checkpoint gives it."""
    shapes: Mapping[str, Any]
    """The tensors are in the order in which a run stores them."""
    curve_steps: list[int]

    @classmethod
    def of(cls, cell: CellSpec) -> Self:
        shapes = {name: tensor.shape for name, tensor in cell.tensors.items()}
        dtypes = cell.architecture.dtypes if isinstance(cell, SequenceSpec) else {}
        return cls(cell.id, describe(cell, cell.num_params, dtypes), shapes, cell.train.curve_steps.tolist())


@dataclasses.dataclass(frozen=True)
class Catalogue:
    """Says what each cell of a folder's study is, so that a stored run becomes a model without the study's files.

    Its file is compressed JSON lines: a head, and then an `Entry` for each row of `cells.csv`.
    """

    folder: Path
    cell_count: int
    column_types: Mapping[str, Mapping[str, str]]

    @classmethod
    def open(cls, folder: Path, manifest: Mapping[str, Any]) -> Self | None:
        """Gives None if there is none for this manifest: a release without catalogues may have swept here since."""
        head = _line(folder, 0) if (folder / _CATALOGUE).exists() else {}
        return cls(folder, head["cells"], head["types"]) if head.get("manifest") == _digest(manifest) else None

    @cached_property
    def cell_ids(self) -> list[str]:
        return [json.loads(line)["id"] for line in itertools.islice(_lines(self.folder), 1, None)]

    def entry_and_run(self, row: int, seed: int) -> tuple[Entry, Runs]:
        entry = Entry(**_line(self.folder, 1 + row))
        return entry, stored_run(self.folder / STORE, entry.id, seed)

    def table(self, name: str) -> pd.DataFrame:
        has_copy = name == "cells.csv" and (self.folder / _CELLS_COPY).exists()
        return read_csv(self.folder / (_CELLS_COPY if has_copy else name), self.column_types[name])


def write_catalogue(
    folder: Path, manifest: Mapping[str, Any], cells: Sequence[CellSpec], tables: Mapping[str, pd.DataFrame]
) -> None:
    write_csv(folder / _CELLS_COPY, tables["cells.csv"])
    types = {name: column_types(table) for name, table in tables.items()}
    head = {"manifest": _digest(manifest), "cells": len(cells), "types": types}
    with replacing(folder / _CATALOGUE) as file, gzip.GzipFile("", "wb", 1, file, mtime=0) as packed:
        for line in itertools.chain([head], (vars(Entry.of(cell)) for cell in cells)):
            packed.write(f"{json.dumps(line)}\n".encode())


def _digest(manifest: Mapping[str, Any]) -> str:
    """Ties a catalogue to its manifest, which may gain warnings afterwards."""
    return digest({key: value for key, value in manifest.items() if key != "warnings"})


def _line(folder: Path, number: int) -> Any:
    """Parses one line, but reads them all, since the checksum comes last."""
    (wanted,) = [line for index, line in enumerate(_lines(folder)) if index == number]
    return json.loads(wanted)


def _lines(folder: Path) -> Iterator[str]:
    try:
        with gzip.open(folder / _CATALOGUE, "rt", encoding="utf-8") as lines:
            yield next(lines)
            yield from lines
    except (OSError, EOFError, ValueError, StopIteration, zlib.error):
        raise CheckpointError(f"{folder / _CATALOGUE} is damaged. {RUN_AGAIN}") from None


def record_study(store: Path, study: Study) -> list[str]:
    """Notes a study as the folder's last, and lists how it differs from the one before."""
    path, description = store / "last-study.json", {**study.resolved, **_content_digests(study.cells)}
    try:
        before = dict(_flat(json.loads(path.read_bytes())))
    except (OSError, ValueError):
        before = None
    write_json(path, description)
    if before is None:
        return []

    now, changes = dict(_flat(json.loads(json.dumps(description)))), []
    for key in dict.fromkeys([*now, *before]):
        if key.startswith("content of"):
            changes += [f"the {key} differs"] if _differs(before.get(key, []), now.get(key, [])) else []
        elif before.get(key) != now.get(key) and (key in before or not _is_at_default(key, now[key])):
            changes.append(f"{key} was {_shown(before.get(key))} and is {_shown(now.get(key))}")
    return changes


def _content_digests(cells: Iterable[CellSpec]) -> dict[str, list[str]]:
    """Digests the data and the code that cells read. Each digest follows one of the settings for which it holds."""
    contents: dict[str, set[str]] = defaultdict(set)
    for cell in cells:
        if isinstance(cell, BlockSpec):
            contents[task_name(cell)].add(data_digest(cell))
            continue
        task, layout = cell.task.model_dump(exclude=SCORING), cell.data.layout
        settings = digest(repr((task, layout.kind, layout.mark_first, cell.train.batch_size == "full")))
        contents["the data" if task.get("train_file") else task_name(cell)].add(f"{settings} {cell.data.digest}")
        for part in cell.parts:
            settings = digest(repr((part.bound.options, part.traced, part.sizes, _environment())))
            contents[part.name].add(f"{settings} {part.bound.digest}")
    return {f"content of {name}": sorted(digests) for name, digests in contents.items()}


def _is_at_default(key: str, value: Any) -> bool:
    """Says whether a key has its default. The last study may have been run before there was such a key."""
    section, _, name = key.partition(".")
    field = _CONFIGS[section].model_fields.get(name) if section in _CONFIGS else None
    return field is not None and (with_tuples(value) == field.default or value == {})


def _differs(before: list[str], now: list[str]) -> bool:
    """Says whether a digest has changed under the same settings. Each entry reads "SETTINGS CONTENT"."""
    settings = [{entry.rpartition(" ")[0] for entry in entries} for entries in (before, now)]
    return any(entry.rpartition(" ")[0] in settings[0] & settings[1] for entry in set(before) ^ set(now))


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if key == "case" and isinstance(value, list):
        value = {case.pop("name"): case for case in value}
    if not isinstance(value, dict):
        yield key, value
        return
    for name, item in value.items():
        yield from _flat(item, f"{key}.{name}" if key else name)


def _shown(value: Any) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)[:80]
