"""What the statistics need to know of a study: how its cells differ, and what their runs measured."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from xorjax.analysis.metrics import scored
from xorjax.study.roles import CASE


@dataclass(frozen=True)
class Design:
    """Each list has an entry for each cell, in the order of `cells.csv`. Values are text."""

    tasks: list[str]
    factors: dict[str, list[str]]
    """The case and the grid's axes, but not the task or what is tuned."""
    baseline: dict[str, str]

    @cached_property
    def rows(self) -> dict[str, list[int]]:
        """Each task's cells."""
        rows = defaultdict(list)
        for row, task in enumerate(self.tasks):
            rows[task].append(row)
        return dict(rows)

    @cached_property
    def levels(self) -> dict[str, dict[str, list[str]]]:
        """By task, the values of each factor that varies there, in the study's order."""

        def varied(rows: Sequence[int]) -> dict[str, list[str]]:
            found = {
                factor: list(dict.fromkeys(labels[row] for row in rows)) for factor, labels in self.factors.items()
            }
            return {factor: levels for factor, levels in found.items() if len(levels) > 1}

        return {task: varied(rows) for task, rows in self.rows.items()}

    def reference(self, task: str, factor: str) -> str:
        """The level that effects are measured from: the baseline's, or else off, or else the first."""
        levels = self.levels[task][factor]
        return next(level for level in (self.baseline.get(factor), "false", levels[0]) if level in levels)

    def key(self, row: int, factors: Iterable[str]) -> tuple[str, ...]:
        return tuple(self.factors[factor][row] for factor in factors)

    def name(self, row: int) -> str:
        """What tells a cell from the others of its task. Empty where it is the only one."""
        labels = ((factor, self.factors[factor][row]) for factor in self.levels[self.tasks[row]])
        return ", ".join(level if factor == CASE else f"{factor} = {level}" for factor, level in labels)

    def pairs(self, task: str) -> list[tuple[int, int]]:
        """Each cell with its baseline: the cell that has the baseline's values, and otherwise its own."""
        factors = self.levels[task]
        rows = {self.key(row, factors): row for row in self.rows[task]}
        bases = (rows.get(tuple(map(self.baseline.get, factors, key))) for key in rows)
        return [(row, base) for row, base in zip(rows.values(), bases, strict=True) if base is not None and base != row]


@dataclass(frozen=True, eq=False)
class Measurements:
    """Arrays of shape (cells, seeds). A column is one seed, which is what pairs the cells."""

    diverged: NDArray[np.bool_]
    values: dict[str, NDArray[np.float64]]
    """By metric. NaN where a run diverged, or a cell lacks the metric."""

    def scored(self, metric: str, rows: Sequence[int]) -> NDArray[np.float64]:
        """`rows` are all the cells of one task."""
        return scored(metric, self.values[metric][rows], self.diverged[rows])

    def shown(self, metric: str, rows: Sequence[int]) -> NDArray[np.float64]:
        """The same, less the cells that would show nothing but stand-ins."""
        is_measured = np.isfinite(self.values[metric][rows]).any(1, keepdims=True)
        return np.where(is_measured, self.scored(metric, rows), np.nan)
