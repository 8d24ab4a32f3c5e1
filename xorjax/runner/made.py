"""What a sweep has made, as the process that ran it holds it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pandas as pd

from xorjax.core.runs import Runs
from xorjax.report.data import ReportData
from xorjax.study.spec import CellSpec
from xorjax.trained.model import Model
from xorjax.trained.opening import trained_model


@dataclass(frozen=True, eq=False)
class Made:
    tables: dict[str, pd.DataFrame]
    models: dict[str, Model]
    report_data: ReportData
    screen: str
    cells: Sequence[CellSpec]
    """One for each row of `cells.csv`."""
    device: str | None
    find_run: Callable[[str, int], Runs]
    """Gives a run by its cell's id and its seed."""

    @property
    def cell_count(self) -> int:
        return len(self.cells)

    @property
    def cell_ids(self) -> list[str]:
        return [cell.id for cell in self.cells]

    def table(self, name: str) -> pd.DataFrame:
        return self.tables[name]

    def model(self, row: int, seed: int, note: str) -> Model:
        run = self.find_run(self.cells[row].id, seed)
        return trained_model(self.cells[row], run, run_note(note, run), self.device)


def run_note(note: str, run: Runs) -> str:
    return f"{note} It diverged." if run["diverged"][0] else note
