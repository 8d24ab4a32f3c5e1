"""What a sweep returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False, eq=False)
class Results:
    """A finished sweep. Printing it gives the command's closing screen."""

    runs: "pd.DataFrame"
    """A row for each cell and seed, as in `runs.csv`."""
    cells: "pd.DataFrame"
    """A row for each cell, as in `cells.csv`."""
    curves: "pd.DataFrame | None"
    """For Transformers, a row for each cell, seed and point of the learning curves, as in `curves.csv`."""
    models: dict[str, Any]
    """The successful minimal models, by their names under `models/`."""
    manifest: dict[str, Any]
    out: Path | None
    _screen: str

    def __repr__(self) -> str:
        return self._screen
