"""What a sweep has made, as the process that ran it holds it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from xorjax.core.runs import Runs
from xorjax.report.data import ReportData
from xorjax.store.catalogue import Entry
from xorjax.trained.model import Model
from xorjax.trained.saved import stored_model


@dataclass(frozen=True, eq=False)
class Made:
    tables: dict[str, pd.DataFrame]
    models: dict[str, Model]
    report_data: ReportData
    screen: str
    entries: Sequence[str]
    """Each cell's line of the catalogue."""
    at_hand: Sequence[Mapping[str, Any]]
    """Each cell's code and data."""
    find_run: Callable[[str, int], Runs]
    """Gives a run by its cell's id and its seed."""

    @property
    def cell_count(self) -> int:
        return len(self.entries)

    @property
    def cell_ids(self) -> list[str]:
        return [Entry.from_line(line).id for line in self.entries]

    def table(self, name: str) -> pd.DataFrame:
        return self.tables[name]

    def model(self, row: int, seed: int, note: str) -> Model:
        entry = Entry.from_line(self.entries[row])
        return stored_model(entry, self.find_run(entry.id, seed), note, **self.at_hand[row])
