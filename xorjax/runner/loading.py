"""Opens the folder of a finished sweep. It writes nothing, and reads each piece only when that is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from xorjax.core.errors import InputError
from xorjax.core.formatting import printable
from xorjax.core.paths import PathLike
from xorjax.plugins.locator import FileLocator
from xorjax.report.data import ReportData
from xorjax.runner.made import run_note
from xorjax.runner.results import Results
from xorjax.runner.writing import findings_lines, stored_report_data, warning_lines
from xorjax.store.catalogue import CELLS_COPY, manifest_digest, read_entry, read_head, read_ids
from xorjax.store.folder import MANIFEST, MODELS, STORE, check_marker, read_manifest
from xorjax.store.legacy import TEXT_COLUMNS, OlderFolder
from xorjax.store.shards import stored_run
from xorjax.store.snapshot import check_snapshot
from xorjax.store.tables import read_csv, text_columns
from xorjax.trained.model import Model
from xorjax.trained.opening import saved_model, stored_model


def load_results(folder: Path, files: PathLike | None, plug_ins: Sequence[Any]) -> Results:
    check_marker(folder)
    check_snapshot(folder, "load")
    where = FileLocator.of(folder, files, plug_ins)
    manifest, head = read_manifest(folder), read_head(folder)
    # An earlier release may have written another study here since, and would have left the catalogue.
    head = head if head.get("manifest") == manifest_digest(manifest) else {}
    return Results(read_manifest(folder), folder, _Folder(folder.absolute(), manifest, head, where))


@dataclass(frozen=True, eq=False)
class _Folder:
    path: Path
    manifest: dict[str, Any]
    head: dict[str, Any]
    """The catalogue's. It is empty where the folder has none."""
    where: FileLocator
    _tables: dict[str, pd.DataFrame] = field(default_factory=dict)

    @property
    def cell_count(self) -> int:
        return int(self.head["cells"]) if self.head else len(self.report_data.cells)

    @cached_property
    def cell_ids(self) -> list[str]:
        self._check_unchanged()
        return read_ids(self.path) if self.head else [self._older.cell_id(row) for row in range(self.cell_count)]

    @cached_property
    def models(self) -> dict[str, Model]:
        self._check_unchanged()
        return {name: saved_model(self.path / MODELS / name, self.where) for name in self.manifest["models"]}

    @cached_property
    def report_data(self) -> ReportData:
        self._check_unchanged()
        return stored_report_data(self.path)[0]

    @property
    def screen(self) -> str:
        data = self.report_data
        return printable("\n".join([*findings_lines(data, None), *warning_lines(data), f"Loaded from {self.path}"]))

    def table(self, name: str) -> pd.DataFrame:
        if name not in self._tables:
            self._check_unchanged()
            assumed = text_columns("case", "task.name", *TEXT_COLUMNS.get(name, ()))
            types = self.head["types"][name] if self.head else assumed
            has_copy = name == "cells.csv" and self.head and (self.path / CELLS_COPY).exists()
            path = self.path / (CELLS_COPY if has_copy else name)
            self._tables[name] = read_csv(path, types, has_all_types=bool(self.head))
        return self._tables[name]

    def model(self, row: int, seed: int, note: str) -> Model:
        self._check_unchanged()
        if self.head:
            entry = read_entry(self.path, row)
            run = stored_run(self.path / STORE, entry.id, seed)
        else:
            entry, run = self._older.entry_and_run(row, seed)
        return stored_model(entry, run, run_note(note, run), self.where, self.manifest["versions"]["xorjax"])

    @cached_property
    def _older(self) -> OlderFolder:
        return OlderFolder(self.path, self.manifest, self.where)

    def _check_unchanged(self) -> None:
        if not (self.path / MANIFEST).is_file() or read_manifest(self.path) != self.manifest:
            raise InputError(f"{self.path} has been moved or written again since it was loaded; load it again")
