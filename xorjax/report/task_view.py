"""One task's share of the report's data, seen through one metric."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from xorjax.core.errors import InputError, suggestion
from xorjax.core.formatting import number
from xorjax.metrics.names import SOLVED, SOLVED_STEP
from xorjax.report.data import MAX_TASKS, ReportData, TaskNotes
from xorjax.stats.design import Design
from xorjax.stats.paired import DECIDED


@dataclass(frozen=True, eq=False)
class TaskView:
    data: ReportData
    name: str
    metric: str

    @property
    def design(self) -> Design:
        return self.data.summary.design

    @property
    def notes(self) -> TaskNotes:
        return self.data.summary.tasks[self.name]

    @property
    def direction(self) -> int:
        return self.data.runs.direction(self.metric)

    @property
    def is_censored(self) -> bool:
        return self.data.runs.is_censored(self.metric)

    @property
    def rows(self) -> list[int]:
        return self.design.rows[self.name]

    @cached_property
    def cells(self) -> pd.DataFrame:
        """The task's rows of `cells.csv`, with the metric's `mean`."""
        return self.data.cells.loc[self.rows].assign(mean=self.data.runs.means(self.metric, self.rows))

    @cached_property
    def shared_baseline(self) -> int | None:
        """The row of the one cell that all the others are compared with, if there is such a one."""
        baselines = {base for _, base in self.design.pairs(self.name)}
        return baselines.pop() if len(baselines) == 1 else None

    def cell_name(self, row: int) -> str:
        """What tells a cell from the others, or the task's name if it is the only one."""
        return self.design.name(row) or self.name

    def has_one_unit(self, metric: str | None = None) -> bool:
        """Whether a metric, by default this view's, means the same in all the task's cells."""
        return len(set(self.design.units_of(metric or self.metric, self.rows))) == 1

    @cached_property
    def comparisons(self) -> pd.DataFrame:
        return self._own(self.data.comparisons)

    @cached_property
    def effects(self) -> pd.DataFrame:
        """The task's effects on the metric, or none where they would only repeat the comparisons."""
        effects = self._own(self.data.effects)
        return effects[:0] if len(self.design.levels[self.name]) == 1 and len(self.comparisons) else effects

    def _own(self, frame: pd.DataFrame) -> pd.DataFrame:
        return frame[(frame["task"] == self.name) & (frame["metric"] == self.metric)]

    @property
    def finished_text(self) -> str:
        """What must follow "mean METRIC" where the means leave out runs that diverged."""
        is_partial = self.cells["diverged_seeds"].any() and not self.data.runs.is_share(self.metric)
        return " of the runs that finished" if is_partial else ""

    @property
    def label(self) -> str:
        return "success rate" if self.metric == SOLVED else self.metric


def task_views(data: ReportData, metric: str | None = None) -> list[TaskView]:
    """The first tasks, each through its own metric unless one is given."""
    if metric is not None and metric not in data.runs.values:
        raise InputError(f"the study has no metric {metric!r}. {suggestion(metric, data.runs.values)}")
    tasks = list(data.summary.tasks.items())[:MAX_TASKS]
    return [TaskView(data, task, metric or notes.metric) for task, notes in tasks]


def level_text(metric: str, value: float) -> str:
    return f"{value:.0%}" if metric == SOLVED and np.isfinite(value) else change_text(metric, value, "")


def change_text(metric: str, value: float, sign: str = "+") -> str:
    """A success rate changes by percentage points, and `solved_step` by whole steps."""
    if metric == SOLVED_STEP and 1 <= abs(value) < np.inf:
        return format(value, f"{sign},.{0 if abs(value) >= 10 or value == round(value) else 1}f")
    return format(100 * value, f"{sign}.1f") if metric == SOLVED and np.isfinite(value) else number(value, sign)


def term_text(factor: str, level: str, reference: str) -> str:
    if (level, reference) in (("true", "false"), ("false", "true")):
        return f"{factor} {'on' if level == 'true' else 'off'}"
    return f"{factor} ({level} vs {reference})"


def effect_names(effects: pd.DataFrame) -> list[str]:
    first, second = (effects[[f"factor{n}", f"level{n}", f"reference{n}"]].to_numpy() for n in ("", "_2"))
    return [
        term_text(*one) + (f" \N{MULTIPLICATION SIGN} {term_text(*other)}" if kind == "interaction" else "")
        for kind, one, other in zip(effects["kind"], first, second, strict=True)
    ]


def largest(contrasts: pd.DataFrame, most: int) -> pd.DataFrame:
    """Keeps the first contrasts, in the order of the decided ones and then of size."""
    order = np.lexsort((-contrasts["effect"].abs().to_numpy(), ~contrasts["conclusion"].isin(DECIDED).to_numpy()))
    return contrasts.iloc[order[:most]]
