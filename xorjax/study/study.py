"""Validates a study, and expands the values that it gives to its keys into cells."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xorjax.core.config import shown
from xorjax.core.errors import InputError, suggestion
from xorjax.plugins.finding import name_for
from xorjax.study.builder import CellBuilder, builder_for
from xorjax.study.design import MAX_RUNS, baseline_labels, read_seeds, read_tuning_seeds, tuned_keys
from xorjax.study.document import Document, Misfit, Settings, from_working_folder
from xorjax.study.keys import Keys, flatten
from xorjax.study.spec import CASE, SECTIONS, TASK, CellSpec, Variant, flat_settings
from xorjax.tasks.files.settings import OWN_TASKS
from xorjax.tasks.generated import TASKS
from xorjax.tasks.truth_table import is_table_name

MAX_CELLS = 2**16

Values = dict[str, Any]
DEFAULT_SEEDS = 32
_OPTIONS = ("seeds", "second_try", "baseline", "tuned", "tuning_seeds")
_TOP_LEVEL = ("description", *_OPTIONS, *SECTIONS, "when", "grid", "case")


@dataclass(frozen=True)
class Assignments:
    shared: Values
    """From `[task]`, `[model]` and `[train]`."""
    grid: Values
    cases: dict[str, Values]
    when: dict[str, Values]
    """By task."""

    def resolved(self, keys: Keys) -> "Assignments":
        """Writes every key by its full name, and checks where lists stand. An axis may set several parts' options."""

        def by_full_name(values: Values, place: str) -> Values:
            return keys.expanded(keys.resolve_all(values, place))

        resolved = Assignments(
            shared=by_full_name(self.shared, ""),
            grid=keys.resolve_all(self.grid, "[grid]"),
            cases={name: by_full_name(case, f"case {name!r}") for name, case in self.cases.items()},
            when={task: by_full_name(values, f"[when.{task}]") for task, values in self.when.items()},
        )
        resolved._check_axes(keys)
        return resolved

    def overridden(self, overrides: Values, keys: Keys) -> "Assignments":
        """Replaces each overridden key wherever it is set. A list makes it an axis of the grid."""
        shared, grid, targets = dict(self.shared), dict(self.grid), keys.expanded(overrides)
        for key, value in overrides.items():
            for axis in grid.keys() - {key}:
                if set(keys.targets(axis)).intersection(keys.targets(key)):
                    raise InputError(f"override: {key} is on the grid as {axis}; override it by that name")
            if keys.is_axis(key, value):
                grid[key] = value
            elif key in grid:
                grid[key] = [value]
            else:
                shared |= keys.expanded({key: value})

        def without_overrides(named: dict[str, Values]) -> dict[str, Values]:
            return {name: {k: v for k, v in values.items() if k not in targets} for name, values in named.items()}

        return Assignments(shared, grid, without_overrides(self.cases), without_overrides(self.when))

    def check_size(self, seeds: int) -> None:
        for key, values in self.grid.items():
            if not values:
                raise InputError(f"{key} = []: lists no value to try")
        cells = max(len(self.cases), 1) * math.prod(map(len, self.grid.values()))
        if cells > MAX_CELLS:
            raise InputError(f"{cells:,} cells are past the limit of {MAX_CELLS:,}")
        if cells * seeds > MAX_RUNS:
            raise InputError(f"{cells:,} cells x {seeds:,} seeds are past the limit of {MAX_RUNS:,} runs")

    def variants(self, builder: CellBuilder, keys: Keys, complete: Callable[[Values], Values]) -> tuple[Variant, ...]:
        """Builds the cell of every case at every point of the grid, unless `complete` finds it a misfit."""
        targets = {key: keys.targets(key) for key in itertools.chain(self.grid, *self.cases.values())}
        columns = {keys.column(key): names for key, names in targets.items()}
        variants: dict[tuple[Any, ...], Variant] = {}
        cases: list[tuple[str | None, Values]] = list(self.cases.items()) or [(None, {})]
        for point, (name, case) in itertools.product(itertools.product(*self.grid.values()), cases):
            varied = {full: value for key, value in zip(self.grid, point, strict=True) for full in targets[key]} | case
            task = str((self.shared | varied).get(TASK))
            try:
                cell = builder.cell(complete(self.shared | self.when.get(task, {}) | varied))
            except Misfit as error:
                misfit = error
                continue
            except InputError as error:
                raise InputError(str(error) if name is None else f"case {name!r}: {error}") from None
            variant = _labelled(cell, name, columns)
            # Keyed by validated values, so that `[0.001, 1e-3]` is one cell.
            variants.setdefault((cell.id, *variant.labels.values()), variant)
        if not variants:
            raise misfit
        return tuple(variants.values())

    def _check_axes(self, keys: Keys) -> None:
        specific = [*self.cases.values(), *self.when.values()]
        for key, values in self.grid.items():
            name, lists_single_values = keys.written(key), isinstance(values, list) and keys.takes_one_or_a_list(key)
            if values != [] and not lists_single_values and not keys.is_axis(key, values):
                nested = ", each a list itself, as in [[a], [b]]" if isinstance(values, list) else ""
                raise InputError(f"[grid] {name} = {shown(values)}: should be a list of the values to try{nested}")
            if any(target in table for table in specific for target in keys.targets(key)):
                raise InputError(f"{name} is set both in [grid] and in a [[case]] or [when]")
        for key, value in (item for table in (self.shared, *specific) for item in table.items()):
            if keys.is_axis(key, value):
                name = keys.written(key)
                raise InputError(f"{name} = {shown(value)}: a list of values to try belongs under [grid]")


def _labelled(cell: CellSpec, case: str | None, columns: Mapping[str, Sequence[str]]) -> Variant:
    """Labels a cell with its value in each column, which stands for these full names."""
    found = {
        column: cell.settings[name] for column, names in columns.items() for name in names if name in cell.settings
    }
    labels: Values = {} if case is None else {CASE: case}
    return Variant(labels | dict.fromkeys(columns) | found, cell, frozenset(columns.keys() - found))


@dataclass(frozen=True)
class Study:
    name: str
    seeds: tuple[int, ...]
    variants: tuple[Variant, ...]
    second_try: bool
    resolved: Mapping[str, Any]
    """The study with its overrides and defaults filled in, laid out as a study file."""
    description: str
    factors: tuple[str, ...]
    """The columns that tell the variants of a task apart: the case, and the grid's axes that are not tuned."""
    baseline: Mapping[str, Any]
    """The baseline's label in each of the factors that it names."""
    tuned: tuple[str, ...]
    """The columns of which each variant keeps only its best value."""
    tuning_seeds: tuple[int, ...]
    """Empty where the tuning uses the study's own seeds."""

    @property
    def is_of_block(self) -> bool:
        """Whether its cells are blocks. Those never share a study with other models, and have no validation data."""
        return self.variants[0].cell.family == "block"

    @property
    def cells(self) -> list[CellSpec]:
        """Each distinct cell once. Two named cases may be the same cell."""
        return list({variant.cell.id: variant.cell for variant in self.variants}.values())


def build_study(document: Document, overrides: Mapping[str, Any] | None = None) -> Study:
    """Builds a study. An override replaces its key wherever that is set, and a list makes it an axis of the grid."""
    try:
        return _build(document, plain(overrides or {}))
    except InputError as error:
        raise InputError(f"{document.source}: {error}") from None


def plain(value: Any) -> Any:
    """Converts a Python caller's NumPy values, ranges, tuples and paths to what a study file would give."""
    if isinstance(value, Mapping):
        return {key if callable(key) else str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        if len(value) > MAX_RUNS:
            raise InputError(f"a list of {len(value):,} values is past the limit of {MAX_RUNS:,} runs")
        return [plain(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") and not callable(value) else value


def _build(document: Document, overrides: dict[str, Any]) -> Study:
    content = document.content | {key: overrides.pop(key) for key in _OPTIONS if key in overrides}
    _check_layout(content)
    overrides = {key: from_working_folder(key, value) for key, value in flatten(overrides)}
    written, settings = _read(content, overrides, document.folder)
    settings = dataclasses.replace(settings, encoding=document.encoding)

    builder = builder_for(settings)
    keys = builder.keys
    content = _without_replaced_options(content, keys)
    assignments = written.resolved(keys)
    overrides = dataclasses.replace(keys, replaced=()).resolve_all(overrides, "override")
    assignments = assignments.overridden(overrides, keys)
    seeds = read_seeds(content.get("seeds", DEFAULT_SEEDS))
    assignments.check_size(len(seeds))
    variants = assignments.variants(builder, keys, document.complete)
    builder.check([variant.cell for variant in variants])

    is_of_block = variants[0].cell.family == "block"
    marked = tuned_keys(content.get("tuned", []), assignments.grid, keys)
    tuning_seeds = read_tuning_seeds(content.get("tuning_seeds"), seeds, bool(marked), not is_of_block)
    # An override may have left a single value, and so nothing to choose.
    tuned = tuple(keys.column(key) for key in marked if len(assignments.grid[key]) > 1)
    tuning_seeds = tuning_seeds if tuned else ()
    assignments.check_size(len(tuning_seeds))

    axes = [column for column in map(keys.column, assignments.grid) if column not in (TASK, *tuned)]
    factors = [CASE, *axes] if assignments.cases else axes
    labels = [variant.labels for variant in variants]
    study = Study(
        name=document.name,
        seeds=seeds,
        variants=variants,
        second_try=content.get("second_try", True),
        resolved={},
        description=str(content.get("description", "")),
        factors=tuple(factors),
        baseline=baseline_labels(content.get("baseline"), labels, factors, overrides, keys),
        tuned=tuned,
        tuning_seeds=tuning_seeds,
    )
    return dataclasses.replace(study, resolved=_as_study_file(study, assignments, keys))


def _read(content: Mapping[str, Any], overrides: Mapping[str, Any], folder: Path) -> tuple[Assignments, Settings]:
    """Collects a study's values under their keys as written: by their place in the file, and for looking up."""
    shared = dict(flatten({section: content.get(section, {}) for section in SECTIONS}))
    grid = dict(flatten(content.get("grid", {})))
    cases = _named_cases(content.get("case", []))
    places = [shared, grid, *cases.values()]
    when = _settings_by_task(content.get("when", {}), Settings(places, overrides, folder))
    return Assignments(shared, grid, cases, when), Settings([*places, *when.values()], overrides, folder)


def _without_replaced_options(content: dict[str, Any], keys: Keys) -> dict[str, Any]:
    """Takes the options of each part that an override has replaced out of `baseline` and `tuned`."""
    content, tuned, baseline = dict(content), content.get("tuned"), content.get("baseline")
    if isinstance(baseline, dict):
        content["baseline"] = {key: value for key, value in flatten(baseline) if not keys.is_replaced(key)}
    names = tuned if isinstance(tuned, list) else [tuned]
    if any(map(keys.is_replaced, names)):
        content["tuned"] = [name for name in names if not keys.is_replaced(name)]
        content["tuning_seeds"] = content.get("tuning_seeds") if content["tuned"] else None
    return content


def _check_layout(content: Mapping[str, Any]) -> None:
    for key, value in content.items():
        if key not in _TOP_LEVEL:
            raise InputError(f"unknown top-level key {key!r}. {suggestion(key, _TOP_LEVEL)}")
        if key in (*SECTIONS, "when", "grid") and not isinstance(value, dict):
            raise InputError(f"{key} must be a table, headed [{key}]")
    cases = content.get("case", [])
    if not (isinstance(cases, list) and all(isinstance(case, dict) for case in cases)):
        raise InputError("each case must be a table, headed [[case]]")
    if not isinstance(content.get("second_try", True), bool):
        raise InputError(f"second_try = {shown(content['second_try'])}: should be true or false")


def _named_cases(cases: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    named = {}
    for number, case in enumerate(cases, 1):
        name = str(case.get("name", number))
        if name in named:
            raise InputError(f"two cases are named {name!r}")
        named[name] = {key: value for key, value in flatten(case) if key != "name"}
    return named


def _settings_by_task(when: Mapping[str, Any], settings: Settings) -> dict[str, dict[str, Any]]:
    """The `[when.NAME]` tables of the tasks that the study runs. The others may hold keys that these tasks lack."""
    used = list(map(str, settings.values(TASK)))
    for task, table in when.items():
        if not isinstance(table, dict):
            raise InputError(f"when.{task} must be a table, headed [when.{task}]")
        known = [*TASKS.built_in, *OWN_TASKS, *used, *map(str, settings.written(TASK))]
        if task not in known and not (is_table_name(task) or "." in task):
            raise InputError(f"[when.{task}]: unknown task. {suggestion(task, known)}")
    return {task: dict(flatten(table)) for task, table in when.items() if task in used}


def _as_study_file(study: Study, assignments: Assignments, keys: Keys) -> dict[str, Any]:
    """Lays a study out as its file would, in values that JSON can hold. A function is known by its name."""

    def written(values: Mapping[str, Any]) -> dict[str, Any]:
        return {keys.written(key): value for key, value in values.items()}

    when = {task: written(values) for task, values in assignments.when.items()}
    is_count = study.seeds == tuple(range(len(study.seeds)))
    optional = {"baseline": study.baseline, "tuned": study.tuned, "tuning_seeds": study.tuning_seeds}
    content = {
        "seeds": len(study.seeds) if is_count else study.seeds,
        "second_try": study.second_try,
        **{key: value for key, value in optional.items() if value},
        **_shared_settings(study.variants),
        **({"when": when} if when else {}),
        "grid": written(assignments.grid),
        "case": [{"name": name, **written(case)} for name, case in assignments.cases.items()],
    }
    return dict(_named(content))


def _named(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name_for(key): _named(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_named, value))
    return name_for(value)


def _shared_settings(variants: tuple[Variant, ...]) -> dict[str, dict[str, Any]]:
    shared = {}
    for section in SECTIONS:
        distinct = {(getattr(variant.cell, section), variant.cell.parts): variant.cell for variant in variants}
        first, *others = (flat_settings(cell, section, mode="json") for cell in distinct.values())
        shared[section] = {k: v for k, v in first.items() if all(other.get(k) == v for other in others)}
    return shared
