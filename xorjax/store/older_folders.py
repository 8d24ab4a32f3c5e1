"""Finds a run and its cell in a folder from 0.1.5 or earlier, which has no catalogue.

The cell is built again from its settings. A stored run is taken for a row only if it has that row's figures.
"""

import json
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from xorjax.core.errors import CheckpointError, InputError
from xorjax.core.runs import CURVE_POINTS, Runs, curve_steps
from xorjax.plugins.locator import Whereabouts
from xorjax.report.data import ReportData
from xorjax.runner.results import seeds_of
from xorjax.store.catalogue import Entry
from xorjax.store.checkpoint import INDEX
from xorjax.store.folder import MODELS, STORE
from xorjax.store.older_settings import Values, keeps_data_and_parts, recorded_values, saved_values, varied_values
from xorjax.store.shards import runs_of_seed
from xorjax.store.tables import read_texts
from xorjax.study.assignments import section_of
from xorjax.study.builder import Settings
from xorjax.study.choice import builder_for
from xorjax.study.families import FAMILIES
from xorjax.study.spec import SECTIONS, TASK, Cell
from xorjax.tasks.files.doubts import guessing
from xorjax.tasks.files.settings import FILE_KEYS
from xorjax.tasks.files.table_file import names_a_file
from xorjax.trained.model import saved_parts
from xorjax.trained.saved import shapes_of


@dataclass(frozen=True, eq=False)
class OlderFolder:
    path: Path
    manifest: Mapping[str, Any]
    data: ReportData
    where: Whereabouts
    _entries: dict[int, Entry] = field(default_factory=dict)
    """By row, those that a run has confirmed."""
    _made: dict[Any, Any] = field(default_factory=dict)
    """What its cells share, such as their data."""

    def entry_and_run(self, row: int, seed: int) -> tuple[Entry, Runs]:
        faults: list[InputError] = []
        candidates = [self._entries[row]] if row in self._entries else self._candidates(row, faults)
        for entry in candidates:
            if found := self._run_of(entry, row, seed):
                self._entries[row] = replace(entry, id=found[0])
                return self._entries[row], found[1]
        cause = "its run is damaged or missing, its plug-in has changed, or the folder does not record all its settings"
        advice = "Run the sweep again: it reuses the runs that are there"
        raise faults[-1] if faults else CheckpointError(f"cannot open cell {row} of {self.path}: {cause}. {advice}")

    def cell_id(self, row: int) -> str:
        """Gives the id under which a row's runs are stored. It is empty if the cell cannot be opened."""
        try:
            return self.entry_and_run(row, seeds_of(self.manifest)[0])[0].id
        except InputError:
            return ""

    def _candidates(self, row: int, faults: list[InputError]) -> Iterator[Entry]:
        """Yields what the row's cell may be, the surest first. An empty id stands for any. Notes what went wrong."""
        varied = varied_values(self.manifest["study"], self._labels[row])
        recorded = recorded_values(self.manifest["study"], varied)
        completed = saved_values(self._saved, self.data.summary.design.tasks[row]) | recorded
        cell = None
        for values in [recorded] if completed == recorded else [recorded, completed]:
            try:
                cell = self._cell(values)
            except InputError as error:
                faults.append(error)
                continue
            faults.clear()
            yield Entry.of(cell)
            if cell.outdated:
                yield self._as_trained(cell, cell.outdated[0])
        # The id of a user's code is no longer what it was, so the saved models must say whether that has changed.
        if cell and cell.plug_ins:
            names = {bound.name.rpartition(":")[2] for bound in cell.plug_ins.values()}
            for saved in self._saved:
                if {part["name"].rpartition(":")[2] for part in saved_parts(saved).values()} <= names:
                    shapes_of(saved, self.where)
            yield self._as_trained(cell, "")
        # Without its data there is no cell, but a saved model of the same task knows the vocabulary.
        for description in self._saved:
            with suppress(InputError):
                yield from self._like(description, varied, row)

    def _as_trained(self, cell: Cell, cell_id: str) -> Entry:
        """Describes a cell under another id, and with the digest that its data had then."""
        entry = Entry.of(cell)
        entry.description["task"]["digest"] = self._data_digest(cell)
        # Those releases stored every variable of a module as floats.
        is_typed = entry.description["task"].pop("types", None)
        return replace(entry, id=cell_id, shapes=shapes_of(entry.description, self.where) if is_typed else entry.shapes)

    def _data_digest(self, cell: Cell) -> str | None:
        """Gives the digest under which the manifest has this cell's data, if it does."""
        recorded = {own["digest"] for own in self.manifest["data"]}
        digests = cell.data_digest, getattr(cell.examples, "former_digest", "")
        return next((own for own in digests if own in recorded), None)

    def _cell(self, values: Values) -> Cell:
        located = {key: self._located(key, value) for key, value in values.items()}
        builder = builder_for(Settings([located], {}, Path(), made=self._made), FAMILIES)
        with guessing():
            cell = builder.cell(*(section_of(located, section) for section in SECTIONS))
        if self._data_digest(cell) is None:
            files = [file for key in FILE_KEYS for file in located.get(f"task.{key}", ())]
            source = f"the data file {' or '.join(files)}" if files else f"the task {values[TASK]!r}"
            raise CheckpointError(f"{source} has changed, and its examples are no longer those of the training")
        return cell

    def _located(self, key: str, value: Any) -> Any:
        """Puts in the place of a file or a plug-in's name where it is now."""
        section, _, name = key.partition(".")
        if isinstance(value, dict):
            return {self._located(key, own): better for own, better in value.items()}
        if section == "task" and name in FILE_KEYS:
            return [str(self.where.data_file(file, _own_place(file))) for file in np.atleast_1d(value).tolist()]
        if not isinstance(value, str):
            return value
        if ".py:" in value:
            saved = (part for own in self._saved for part in saved_parts(own).values() if part["name"] == value)
            record = next(saved, _own_place(value.rpartition(":")[0]))
            return self.where.code("task" if key == TASK else name, value, record)
        if key == TASK and names_a_file(value, Path()):
            return str(self.where.data_file(value, _own_place(value)))
        return self.where.given(value) or value

    def _like(self, saved: Mapping[str, Any], varied: Values, row: int) -> Iterator[Entry]:
        """Yields a saved model's description with a row's settings, if those leave its data and its parts alone."""
        if saved["task"]["name"] != self.data.summary.design.tasks[row] or not keeps_data_and_parts(saved, varied):
            return
        train = saved["train"] | section_of(varied, "train")
        description = {
            "config": saved["config"] | section_of(varied, "model"),
            "task": saved["task"] | {"num_params": int(self.data.cells["num_params"][row])},
            "train": train,
        }
        steps = curve_steps(
            train["steps"], train.get("curve_points", CURVE_POINTS), train.get("curve_spacing", "linear")
        )
        yield Entry("", description, shapes_of(description, self.where), steps.tolist())

    def _run_of(self, entry: Entry, row: int, seed: int) -> tuple[str, Runs] | None:
        """Gives the stored run that has this row's figures, with its cell's id, unless that is in doubt."""
        column, size = seeds_of(self.manifest).index(seed), sum(map(math.prod, entry.shapes.values()))
        figures = {name: values[row, column] for name, values in self.data.runs.values.items()}
        stored = runs_of_seed(self.path / STORE, [entry.id] if entry.id else None, seed)
        sized = ((cell_id, run) for cell_id, run in stored if run["params"].size == size)
        alike = [(cell_id, run) for cell_id, run in sized if _has_figures(run["metrics"][0], figures)]
        return alike[0] if len({run["params"].tobytes() for _, run in alike}) == 1 else None

    @cached_property
    def _labels(self) -> list[dict[str, str]]:
        return read_texts(self.path / "cells.csv")

    @cached_property
    def _saved(self) -> list[dict[str, Any]]:
        """The descriptions of the study's saved models, as far as they can be read."""
        descriptions = []
        for name in self.manifest["models"]:
            with suppress(OSError, ValueError, KeyError):
                index = json.loads((self.path / MODELS / name / INDEX).read_bytes())
                descriptions.append({section: index[section] for section in ("config", "task", "train")})
        return descriptions


def _own_place(file: str) -> dict[str, str]:
    return {"file": file} if Path(file).is_absolute() else {}


def _has_figures(metrics: Any, figures: Mapping[str, float]) -> bool:
    names: Collection[str] = figures.keys() & metrics.dtype.names
    return np.array_equal([metrics[name] for name in names], [figures[name] for name in names], equal_nan=True)
