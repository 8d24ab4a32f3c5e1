"""The values that a study gives to its keys, and their expansion to cells."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from xorjax.core.config import shown
from xorjax.core.errors import InputError
from xorjax.study.builder import CellBuilder
from xorjax.study.document import Misfit
from xorjax.study.keys import Keys
from xorjax.study.seeds import MAX_RUNS
from xorjax.study.spec import CASE, SECTIONS, TASK, Variant

MAX_CELLS = 2**16

Values = dict[str, Any]


@dataclass(frozen=True)
class Assignments:
    shared: Values
    """From `[task]`, `[model]` and `[train]`."""
    grid: Values
    cases: dict[str, Values]
    when: dict[str, Values]
    """By task."""

    def resolved(self, keys: Keys, dropped: Collection[str]) -> "Assignments":
        """Writes every key in its dotted form, leaves out the `dropped` ones, and checks where lists stand."""

        def dotted(values: Values, place: str) -> Values:
            return keys.resolve_all({key: value for key, value in values.items() if key not in dropped}, place)

        resolved = Assignments(
            shared=dotted(self.shared, ""),
            grid=dotted(self.grid, "[grid]"),
            cases={name: dotted(case, f"case {name!r}") for name, case in self.cases.items()},
            when={task: dotted(values, f"[when.{task}]") for task, values in self.when.items()},
        )
        resolved._check_axes(keys)
        return resolved

    def overridden(self, overrides: Values, keys: Keys) -> "Assignments":
        """Replaces each overridden key wherever it is set. A list makes it an axis of the grid."""
        shared, grid = dict(self.shared), dict(self.grid)
        for key, value in overrides.items():
            if keys.is_axis(key, value):
                grid[key] = value
            elif key in grid:
                grid[key] = [value]
            else:
                shared[key] = value

        def without_overrides(named: dict[str, Values]) -> dict[str, Values]:
            return {name: {k: v for k, v in values.items() if k not in overrides} for name, values in named.items()}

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
        varied = itertools.chain(self.grid, *self.cases.values())
        columns = {keys.column(key): key.split(".") for key in varied}
        variants: dict[tuple[Any, ...], Variant] = {}
        points = itertools.product(*self.grid.values())
        cases: list[tuple[str | None, Values]] = list(self.cases.items()) or [(None, {})]
        for point, (name, case) in itertools.product(points, cases):
            own = dict(zip(self.grid, point, strict=True)) | case
            task = str((self.shared | own).get(TASK))
            try:
                values = complete(self.shared | self.when.get(task, {}) | own)
                cell = builder.cell(*(section_of(values, section) for section in SECTIONS))
            except Misfit as error:
                misfit = error
                continue
            except InputError as error:
                raise InputError(str(error) if name is None else f"case {name!r}: {error}") from None
            labels: Values = {} if name is None else {CASE: name}
            lacks = frozenset(column for column, key in columns.items() if not cell.takes(*key))
            for column, (section, field) in columns.items():
                labels[column] = None if column in lacks else getattr(getattr(cell, section), field)
            # Keyed by validated values, so that `[0.001, 1e-3]` is one cell.
            variants.setdefault((cell.id, *labels.values()), Variant(labels, cell, lacks))
        if not variants:
            raise misfit
        return tuple(variants.values())

    def _check_axes(self, keys: Keys) -> None:
        specific = [*self.cases.values(), *self.when.values()]
        for key, values in self.grid.items():
            lists_single_values = isinstance(values, list) and keys.takes_one_or_a_list(key)
            if values != [] and not lists_single_values and not keys.is_axis(key, values):
                nested = ", each a list itself, as in [[a], [b]]" if isinstance(values, list) else ""
                raise InputError(f"[grid] {key} = {shown(values)}: should be a list of the values to try{nested}")
            if any(key in own for own in specific):
                raise InputError(f"{key} is set both in [grid] and in a [[case]] or [when]")
        for key, value in (item for own in (self.shared, *specific) for item in own.items()):
            if keys.is_axis(key, value):
                raise InputError(f"{key} = {shown(value)}: a list of values to try belongs under [grid]")


def section_of(values: Mapping[str, Any], section: str) -> Values:
    prefix = f"{section}."
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
