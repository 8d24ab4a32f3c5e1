"""All that a report is made from. It holds no cell and no data set, so it outlives the study's files."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd
from numpy.typing import NDArray
from pydantic import TypeAdapter

from xorjax.analysis.design import Design, Measurements
from xorjax.analysis.effects import comparisons_frame, effects_frame

MAX_TASKS = 16
"""The tasks that get findings and a grid of their own."""
MAX_DRAWN_TASKS = 6
"""The tasks that get figures too."""


@dataclass(frozen=True)
class Curves:
    """One cell's learning curves."""

    row: int
    steps: list[int]
    bands: dict[str, tuple[list[float], list[float], list[float]]]
    """By metric, the 10th, 50th and 90th percentile over the seeds."""


@dataclass(frozen=True)
class TaskNotes:
    metric: str
    """What the findings are about, unless the reader asks for another."""
    goal: str
    """What counts as solved. Empty where nothing does."""
    models: list[str]
    """Sentences on the smallest and the best model."""
    curves: list[Curves]
    shown_row: int | None
    """The cell whose saved model is drawn."""


@dataclass(frozen=True)
class Summary:
    """Output folders store this, so a field that is added later needs a default."""

    name: str
    description: str
    is_block: bool
    design: Design
    cells: dict[str, list[Any]]
    """The columns of `cells.csv` that follow the varied fields."""
    tuned: dict[str, list[str]]
    """Each cell's chosen value, by tuned field."""
    tuning: list[str]
    """Sentences on how those were chosen, and then any warnings."""
    tasks: dict[str, TaskNotes]
    settings: list[tuple[str, str]]
    """What all the cells share, and what they ran on."""
    tables: dict[str, dict[str, list[Any]]]
    """The columns of the diagnostics' tables, by file name. `row` is the cell."""


@dataclass(frozen=True, eq=False)
class Evidence:
    summary: Summary
    runs: Measurements

    @cached_property
    def cells(self) -> pd.DataFrame:
        return pd.DataFrame(self.summary.cells)

    @cached_property
    def effects(self) -> pd.DataFrame:
        return effects_frame(self.summary.design, self.runs)

    @cached_property
    def comparisons(self) -> pd.DataFrame:
        return comparisons_frame(self.summary.design, self.runs)

    def table(self, name: str) -> pd.DataFrame:
        """Empty if the study has none of that name."""
        return pd.DataFrame(self.summary.tables.get(name, {"row": []})).set_index("row")

    @property
    def seeds(self) -> int:
        return int(self.runs.diverged.shape[1])

    def stored(self) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        return dataclasses.asdict(self.summary), {"diverged": self.runs.diverged, **self.runs.values}

    @classmethod
    def restored(cls, summary: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> "Evidence":
        values = {name: array for name, array in arrays.items() if name != "diverged"}
        return cls(TypeAdapter(Summary).validate_python(summary), Measurements(arrays["diverged"], values))
