"""All that xorjax knows of earlier releases: how their files differ, and which of their results may be wrong."""

import dataclasses
import json
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xorjax.core.errors import CheckpointError, InputError
from xorjax.core.formatting import wrapped
from xorjax.core.runs import Runs, columns_of
from xorjax.core.tensors import unflatten
from xorjax.models.block.config import BlockConfig
from xorjax.plugins.locator import FileLocator
from xorjax.stats.design import numbered
from xorjax.store.catalogue import Entry
from xorjax.store.checkpoint import INDEX
from xorjax.store.descriptions import Description, read_parts, read_spec
from xorjax.store.files import RUN_AGAIN
from xorjax.store.folder import KNOCKOUT_FILES, MODELS, STORE, read_manifest, read_snapshot, seeds_of
from xorjax.store.shards import has_knockouts, release_of, runs_of_seed
from xorjax.store.tables import read_csv, read_texts, text_columns
from xorjax.study.builder import builder_for
from xorjax.study.describing import data_digest
from xorjax.study.document import Settings, parse_assignment
from xorjax.study.keys import flatten, values_of
from xorjax.study.restoring import read_dataset, with_model_code
from xorjax.study.sequences import SequenceSpec, sequence_id, solved_steps
from xorjax.study.spec import CASE, SECTIONS, TASK, CellSpec
from xorjax.tasks.encoding import Dataset, digest_of, with_targets
from xorjax.tasks.files.settings import FILE_KEYS
from xorjax.tasks.files.text import EncodingError, lenient_reading
from xorjax.tasks.truth_table import names_a_file

Values = dict[str, Any]
Rescore = Callable[[Any, Mapping[str, Any]], Mapping[str, float]]
"""Measures a cell's metrics at these weights, as they are measured today."""

WRONG_SUMS = "xorjax 0.1.5 or earlier trained them on a CPU with jaxlib 0.10.2, which gets some large sums wrong"
TIES = "xorjax 0.1.6 or earlier scored them, and may have counted a tie between logits as a right answer"
UNKNOWN_TARGETS = "xorjax 0.1.1 or earlier scored them, and counted an unknown target as a right answer"

# What 0.1.6 and earlier took a file for that is now refused for its encoding.
_GUESSED_ENCODINGS = ("cp1252", "latin_1", "utf_16_le", "utf_16_be")
# A label that ties has a probability of at most about a half.
_LEAST_LOSS_OF_A_TIE = 0.99 * math.log(2)


# Older files, in today's form.


def upgraded_description(description: Mapping[str, Any]) -> Description:
    """Adds what releases up to 0.1.7 left to be worked out: a block's size, and the kind of any other model's task."""
    task = description["task"]
    added: Values
    if "table" in task:
        added = {} if "num_params" in task else {"num_params": BlockConfig(**description["config"]).num_params}
    else:
        added = {"kind": "number" if "scaling" in task else "text" if task["window"] else task["layout"]["form"]}
    return {**description, "task": added | task}


def upgraded_summary(folder: Path, summary: Mapping[str, Any], metrics: Sequence[str]) -> dict[str, Any]:
    """Adds to a report's summary the faults of its release, and the metrics' units, which 0.1.1 did not record."""
    upgraded = {**summary, "warnings": [*release_warnings(folder), *summary.get("warnings", ())]}
    if not summary.get("has_units", False):
        # Outputs of text must not be compared across tokenisers.
        design, text_tasks = summary["design"], ("pairs", "text")
        factors = [
            design["factors"][name] for name in design["factors"] if name in ("tokens", "vocabulary", "lowercase")
        ]
        keys = [key[1:] if key[0] in text_tasks else () for key in zip(design["tasks"], *factors, strict=True)]
        upgraded |= {"design": design | {"units": dict.fromkeys(metrics, numbered(keys))}, "has_units": True}

        faults = ["its findings ignore the luck of the tuning"] if summary["tuned"] else []
        if any(task in text_tasks for task in summary["tasks"]):
            faults.append("its scores may count unknown tokens as right")
        if faults:
            cause = f"xorjax 0.1.1 or earlier ran this study, and {' and '.join(faults)}"
            upgraded["warnings"].append(f"{cause}. Run the sweep again to correct that.")
    return upgraded | {"warnings": list(dict.fromkeys(upgraded["warnings"]))}


def older_readings(spec: SequenceSpec, task: Mapping[str, Any], fault: InputError | None) -> Iterator[Dataset]:
    """Yields a model's data, if it has its digest when read as 0.1.6 did, which guessed wherever it was in doubt."""
    encodings = [{"encoding": name} for name in _GUESSED_ENCODINGS] if isinstance(fault, EncodingError) else [{}]
    for encoding in encodings:
        try:
            with lenient_reading():
                dataset = read_dataset(spec, {**task, **encoding})
        except InputError:
            continue
        if spec.data.digest in (dataset.digest, _former_digest(dataset)):
            yield dataset


def _former_digest(dataset: Dataset) -> str:
    """Gives the digest up to 0.1.1, which took every unknown target for one ordinary token."""
    if (unknown := dataset.rare_id) is None:
        return dataset.digest
    splits = with_targets(dataset.splits, lambda targets: np.where(targets < 0, unknown, targets))
    return digest_of(dataset, dataset.layout, splits)


# Results that may be wrong.


def release_warnings(folder: Path) -> list[str]:
    """Says why the tables of a folder's study cannot be trusted until its sweep has run again."""
    reasons = []
    with suppress(InputError):
        manifest = read_manifest(folder)
        if any(map(has_wrong_sums, [manifest, *manifest.get("reused_from", ())])):
            reasons.append(WRONG_SUMS)
        # The block, which has no curves, was always judged in float64.
        if _may_have_ties(manifest) and "curves.csv" in manifest["tables"] and has_truth_table(folder):
            reasons.append(TIES)
    return [f"The scores of these runs may be wrong: {why}. Run the sweep again to correct them." for why in reasons]


def has_truth_table(folder: Path) -> bool:
    """Whether a folder's study has such a task. Training drives the rows that a model cannot tell apart to a tie."""
    tasks = read_snapshot(folder)[0]["summary"]["tasks"]
    return not all(notes.get("holds_out", True) for notes in tasks.values())


def has_older_knockouts(folder: Path) -> bool:
    """Whether a folder has knock-outs of 0.1.6 to take into its store. Only its snapshot and its tables have those.

    On a truth table that release is likely to have scored ties, so there its tables are set aside.
    """
    with suppress(InputError):
        return (folder / KNOCKOUT_FILES[0]).exists() and not (has_knockouts(folder / STORE) or has_truth_table(folder))
    return False


def former_id(cell: CellSpec) -> tuple[str, str] | None:
    """Gives the id under which an earlier release stored runs that cannot be trusted, and why they cannot."""
    if not isinstance(cell, SequenceSpec):
        return None
    digest = _former_digest(cell.data.dataset)
    cell_id = sequence_id(cell, digest, {})
    reason = "a built-in part has changed" if digest == cell.data.digest else UNKNOWN_TARGETS
    return None if cell_id == cell.id else (cell_id, reason)


def without_lucky_ties(cell: CellSpec, runs: Runs, provenance: Mapping[str, Any], rescore: Rescore) -> Runs:
    """Leaves out the runs that may owe a score to a tie, if their release could count one as right."""
    return runs[~_may_rest_on_ties(cell, runs, rescore)] if _may_have_ties(provenance) else runs


def tie_corrections(model: Any, release: str, with_data: Callable[[], CellSpec]) -> dict[str, Any]:
    """Gives the fields to change in a model that this release called solved for a tie.

    Without its data or its code nothing can be told, which is no reason not to open it.
    """
    if not (model.solved and _may_have_ties({"versions": {"xorjax": release}})):
        return {}
    with suppress(InputError), warnings.catch_warnings(action="ignore"):
        cell, metrics = with_data(), model.metrics
        if isinstance(cell, SequenceSpec):
            if not _has_room_for_a_tie(cell.data.dataset, metrics):
                return {}
            metrics = metrics | model.evaluate()
        value = metrics[cell.goal.metric.column]
        if not cell.goal.is_met_by(np.float32(value) if isinstance(cell, SequenceSpec) else value):
            note = f"xorjax {release} called this model solved, but some of its answers only tie. Run its study again."
            return {"solved": False, "proved_minimal": False, "metrics": metrics, "note": "\n".join(wrapped(note))}
    return {}


def has_wrong_sums(provenance: Mapping[str, Any]) -> bool:
    """Whether JAX's issue 39103 may have touched the gradients or the scores of the runs that were trained there."""
    jaxlib, platform = provenance.get("versions", {}).get("jaxlib"), provenance.get("device", {}).get("platform")
    return release_of(provenance) <= (0, 1, 5) and jaxlib == "0.10.2" and platform == "cpu"


def _may_have_ties(provenance: Mapping[str, Any]) -> bool:
    """Whether that release let rounding, or the order of the labels, settle a tie in a model's favour."""
    return release_of(provenance) <= (0, 1, 6)


def _may_rest_on_ties(cell: CellSpec, runs: Runs, rescore: Rescore) -> NDArray[np.bool_]:
    goal = cell.goal
    is_misjudged: NDArray[np.bool_] = runs["solved"] & ~goal.is_met_by(runs["metrics"][goal.metric.column])
    if not isinstance(cell, SequenceSpec):
        return is_misjudged
    is_open = _has_room_for_a_tie(cell.data.dataset, columns_of(runs["metrics"]))
    if not goal.validation_size:
        # Training drives the rows that a model cannot tell apart to a tie, which any point of the curves may have won.
        return np.logical_or(is_misjudged, is_open)

    steps = solved_steps(cell, runs)
    met_the_threshold = runs["solved"] | (steps is not None and np.isfinite(steps))
    for index in np.flatnonzero(is_open & met_the_threshold & ~runs["diverged"]):
        today, then = rescore(cell, unflatten(cell.tensors, runs["params"][index])), runs["metrics"][index]
        columns = today.keys() & {goal.metric.column, goal.metric.on("validation").column}
        is_misjudged[index] |= not all(math.isclose(today[name], then[name], rel_tol=1e-4) for name in columns)
    return is_misjudged


def _has_room_for_a_tie(dataset: Dataset, metrics: Mapping[str, Any]) -> Any:
    """Whether the whole NLL on some split that is not trained on is as high as that of one tie."""
    if "nll" not in metrics:
        return False
    names = {split: f"nll_{split}" for split in dataset.splits} | {"test": "nll", "validation": "validation_nll"}
    totals = [metrics[name] * dataset.count_targets(split) for split, name in names.items() if split != "train"]
    return ~(np.max(totals, axis=0) < _LEAST_LOSS_OF_A_TIE)


# Folders of 0.1.5 or earlier, which have no catalogue.

_TEXT_COLUMNS = {"predictions.csv": ("input", "truth", "prediction")}
"""The columns that hold text whatever it looks like, beside the case and the task. A catalogue says so itself."""


@dataclasses.dataclass(frozen=True, eq=False)
class OlderFolder:
    """Finds a run and its cell. The cell is built again, and a run is taken for a row only if it has that row's scores.

    The manifest has the settings that all cells share, and `cells.csv` those that the study varied. A key that only
    some cells take is in neither, but may be in a saved model.
    """

    path: Path
    manifest: Mapping[str, Any]
    locator: FileLocator
    _entries: dict[int, Entry] = dataclasses.field(default_factory=dict)
    """By row, those that a run has confirmed."""
    _made: dict[Any, Any] = dataclasses.field(default_factory=dict)
    """What its cells share, such as their data."""

    @property
    def cell_count(self) -> int:
        return len(self._snapshot[0]["summary"]["design"]["tasks"])

    @cached_property
    def cell_ids(self) -> list[str]:
        return [self._cell_id(row) for row in range(self.cell_count)]

    def table(self, name: str) -> pd.DataFrame:
        types = text_columns("case", "task.name", *_TEXT_COLUMNS.get(name, ()))
        return read_csv(self.path / name, types, has_all_types=False)

    def entry_and_run(self, row: int, seed: int) -> tuple[Entry, Runs]:
        faults: list[InputError] = []
        for entry in [self._entries[row]] if row in self._entries else self._candidates(row, faults):
            if found := self._run_of(entry, row, seed):
                self._entries[row] = dataclasses.replace(entry, id=found[0])
                return self._entries[row], found[1]
        cause = "its run is damaged or missing, its plug-in has changed, or the folder does not record all its settings"
        raise faults[-1] if faults else CheckpointError(f"cannot open cell {row} of {self.path}: {cause}. {RUN_AGAIN}")

    def _cell_id(self, row: int) -> str:
        """Gives the id under which a row's runs are stored. It is empty if the cell cannot be opened."""
        try:
            return self.entry_and_run(row, seeds_of(self.manifest)[0])[0].id
        except InputError:
            return ""

    def _candidates(self, row: int, faults: list[InputError]) -> Iterator[Entry]:
        """Yields what the row's cell may be, the surest first. An empty id stands for any. Notes what went wrong."""
        study, task_name = self.manifest["study"], self._snapshot[0]["summary"]["design"]["tasks"][row]
        varied = _varied_values(study, self._labels[row])
        recorded = _recorded_values(study, varied)
        completed, cell = _saved_values(self._saved, task_name) | recorded, None
        for values in [recorded] if completed == recorded else [recorded, completed]:
            try:
                cell = self._cell(values)
            except InputError as error:
                faults.append(error)
                continue
            faults.clear()
            yield Entry.of(cell)
            if former := former_id(cell):
                yield self._as_trained(cell, former[0])

        # The id of a user's code is no longer what it was, so the saved models must say whether that has changed.
        if cell and (names := {part.name.rpartition(":")[2] for part in cell.parts}):
            for saved in self._saved:
                if {part.name.rpartition(":")[2] for part in read_parts(saved)} <= names:
                    self._shapes(saved)
            yield self._as_trained(cell, "")

        # Without its data there is no cell, but a saved model of the same task knows the vocabulary.
        for saved in self._saved:
            if saved["task"]["name"] == task_name and _keeps_data_and_parts(saved, varied):
                with suppress(InputError):
                    yield self._like(saved, varied, row)

    def _cell(self, values: Values) -> CellSpec:
        located = {key: self._located(key, value) for key, value in values.items()}
        builder = builder_for(Settings([located], {}, Path(), made=self._made))
        by_full_name: Values = {}
        for key, value in located.items():
            # A key gave way to an option of the same name.
            options = [
                name for name in builder.keys.targets(key.partition(".")[2]) if name.split(".")[0] not in SECTIONS
            ]
            by_full_name |= dict.fromkeys([key] if key.startswith("task.") else options or [key], value)
        with lenient_reading():
            cell = builder.cell(by_full_name)
        if self._recorded_digest(cell) is None:
            files = [file for key in FILE_KEYS for file in located.get(f"task.{key}", ())]
            source = f"the data file {' or '.join(files)}" if files else f"the task {values[TASK]!r}"
            raise CheckpointError(f"{source} has changed, and its examples are no longer those of the training")
        return cell

    def _located(self, key: str, value: Any) -> Any:
        """Puts in the place of a file or a plug-in's name where it is now."""
        section, _, name = key.partition(".")
        if isinstance(value, dict):
            return {self._located(key, metric): better for metric, better in value.items()}
        if section == "task" and name in FILE_KEYS:
            return [str(self.locator.data_file(file, _record_of(file))) for file in np.atleast_1d(value).tolist()]
        if not isinstance(value, str):
            return value
        if ".py:" in value:
            saved = (
                vars(part.fingerprint) for model in self._saved for part in read_parts(model) if part.name == value
            )
            record = next(saved, _record_of(value.rpartition(":")[0]))
            return self.locator.code("task" if key == TASK else name, value, record)
        if key == TASK and names_a_file(value, Path()):
            return str(self.locator.data_file(value, _record_of(value)))
        return self.locator.given(value) or value

    def _as_trained(self, cell: CellSpec, cell_id: str) -> Entry:
        """Describes a cell under another id, and with the digest that its data had then."""
        entry = Entry.of(cell)
        entry.description["task"]["digest"] = self._recorded_digest(cell)
        has_types = entry.description["task"].pop("types", None)
        shapes = self._shapes(entry.description) if has_types else entry.shapes
        return dataclasses.replace(entry, id=cell_id, shapes=shapes)

    def _like(self, saved: Description, varied: Values, row: int) -> Entry:
        """Gives a saved model's description the settings of a row."""
        description = {
            "config": saved["config"] | values_of("model", varied),
            "task": saved["task"] | {"num_params": int(self._snapshot[0]["summary"]["cells"]["num_params"][row])},
            "train": saved["train"] | values_of("train", varied),
        }
        steps = read_spec(upgraded_description(description)).train.curve_steps
        return Entry("", description, self._shapes(description), steps.tolist())

    def _shapes(self, description: Description) -> dict[str, tuple[int, ...]]:
        """Finds a model's code, and gives its tensors. Those releases held one float32 for an entry of any type."""
        spec = read_spec(upgraded_description(json.loads(json.dumps(description))))
        if not isinstance(spec, SequenceSpec):
            return {name: tensor.shape for name, tensor in spec.tensors.items()}
        architecture = with_model_code(spec, self.locator).architecture
        tensors = architecture.module.stand_ins if spec.family == "custom" else architecture.tensors
        return {name: tensor.shape for name, tensor in tensors.items()}

    def _recorded_digest(self, cell: CellSpec) -> str | None:
        """Gives the digest under which the manifest has this cell's data, if it does."""
        digests = [data_digest(cell), *([_former_digest(cell.data.dataset)] if isinstance(cell, SequenceSpec) else [])]
        recorded = {data["digest"] for data in self.manifest["data"]}
        return next((digest for digest in digests if digest in recorded), None)

    def _run_of(self, entry: Entry, row: int, seed: int) -> tuple[str, Runs] | None:
        """Gives the stored run that has this row's scores, with its cell's id, unless that is in doubt."""
        column, size = seeds_of(self.manifest).index(seed), sum(map(math.prod, entry.shapes.values()))

        def is_of_row(run: Any) -> bool:
            metrics, tables = run["metrics"][0], self._snapshot[1]
            names = [name for name in metrics.dtype.names if name in tables]
            stored, shown = [metrics[name] for name in names], [tables[name][row, column] for name in names]
            return run["params"].size == size and np.array_equal(stored, shown, equal_nan=True)

        stored = runs_of_seed(self.path / STORE, [entry.id] if entry.id else None, seed)
        alike = [(cell_id, run) for cell_id, run in stored if is_of_row(run)]
        return alike[0] if len({run["params"].tobytes() for _, run in alike}) == 1 else None

    @cached_property
    def _snapshot(self) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        return read_snapshot(self.path)

    @cached_property
    def _labels(self) -> list[dict[str, str]]:
        return read_texts(self.path / "cells.csv")

    @cached_property
    def _saved(self) -> list[Description]:
        """The descriptions of the study's saved models, as far as they can be read."""
        descriptions = []
        for name in self.manifest["models"]:
            with suppress(OSError, ValueError, KeyError):
                index = json.loads((self.path / MODELS / name / INDEX).read_bytes())
                descriptions.append({section: index[section] for section in ("config", "task", "train")})
        return descriptions


def _record_of(file: str) -> dict[str, str]:
    return {"file": file} if Path(file).is_absolute() else {}


def _varied_values(study: Mapping[str, Any], labels: Mapping[str, str]) -> Values:
    """Reads a row's labels, which are text. One that is empty stands for a default, or a key that the cell lacks."""
    tried = {key: list(values) for key, values in study["grid"].items()}
    for key, value in (item for case in study["case"] for item in case.items() if item[0] != "name"):
        tried.setdefault(key, []).append(value)
    texts = {key: labels.get(key, labels.get(key.partition(".")[2])) for key in tried}
    case: Values = next((case for case in study["case"] if case["name"] == labels.get(CASE)), {})
    from_labels = {key: _value_of(text, tried[key]) for key, text in texts.items() if text}
    return from_labels | {key: value for key, value in case.items() if key != "name"}


def _recorded_values(study: Mapping[str, Any], varied: Values) -> Values:
    shared, by_task = dict(flatten({section: study[section] for section in SECTIONS})), study.get("when", {})
    values: Values = shared | by_task.get(str((shared | varied).get(TASK)), {}) | varied
    # Where only another task states its warm-up, this one had the default of those releases.
    is_default = any("train.warmup" in table for table in by_task.values()) and not values.get("model.preset")
    return {"train.warmup": 100} | values if is_default else values


def _saved_values(descriptions: Sequence[Description], task_name: str) -> Values:
    """Gives what saved models know beside the manifest: the keys of this task, and the options of their parts."""
    values: Values = {}
    for description in descriptions:
        if description["task"]["name"] == task_name:
            values |= flatten({"task": description["task"].get("settings", {})})
        for part in read_parts(description):
            values |= {f"model.{name}": value for name, value in part.options}
        if "rope_base" in description["config"]:
            values["model.rope_base"] = description["config"]["rope_base"]
    return values


def _keeps_data_and_parts(saved: Description, varied: Values) -> bool:
    """Whether a saved model with these values in the place of its own would have the same data and the same parts."""
    task = saved["task"].get("settings", saved["task"])
    of_parts = (name for part in read_parts(saved) for name in (part.key, *dict(part.options)))
    fixed = {f"model.{key}": saved["config"].get(key) for key in ("kind", "readout", "layout", *of_parts)}
    fixed |= {key: task.get(key.removeprefix("task.")) for key in varied if key.startswith("task.")}
    return all(varied[key] == fixed[key] for key in varied.keys() & fixed)


def _value_of(text: str, tried: Sequence[Any]) -> Any:
    """Finds the value that a label was written from. A list of names may have been put in another order."""
    for arranged in (list, sorted):
        for value in tried:
            if arranged(_words(value)) == arranged(_words(text)):
                return value
    return parse_assignment(f"key={text}")[1]


def _words(value: Any) -> list[str]:
    words = []
    for word in re.findall(r"[^\s\[\],:'\"]+", str(value)):
        with suppress(ValueError):
            word = repr(float(word))
        words.append(word.lower() if word in ("True", "False") else word)
    return words
