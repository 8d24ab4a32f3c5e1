"""A finished sweep, as `run` and `load` give it."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from xorjax.core.errors import InputError
from xorjax.core.formatting import listed
from xorjax.core.interrupts import plain_interrupts
from xorjax.core.platforms import computing_on
from xorjax.store.folder import seeds_of

if TYPE_CHECKING:
    import pandas as pd

    from xorjax.report.data import ReportData
    from xorjax.runner.knocking import Knockouts
    from xorjax.trained.model import Model


class Contents(Protocol):
    """What a sweep has made. It is in memory after `run`, and after `load` each piece is read when it is asked for."""

    @property
    def cell_count(self) -> int: ...

    @property
    def cell_ids(self) -> list[str]: ...

    @property
    def models(self) -> dict[str, "Model"]: ...

    @property
    def report_data(self) -> "ReportData": ...

    @property
    def screen(self) -> str: ...

    def table(self, name: str) -> "pd.DataFrame": ...

    def model(self, row: int, seed: int, note: str) -> "Model": ...


@dataclass(frozen=True, repr=False, eq=False)
class Results:
    """A finished sweep. Printing it gives its closing screen, and a notebook shows its findings."""

    manifest: dict[str, Any]
    out: Path | None
    _contents: Contents

    @property
    def runs(self) -> "pd.DataFrame":
        """A row for each cell and seed, as in `runs.csv`."""
        return self._contents.table("runs.csv")

    @property
    def cells(self) -> "pd.DataFrame":
        """A row for each cell, as in `cells.csv`."""
        return self._contents.table("cells.csv")

    @property
    def curves(self) -> "pd.DataFrame | None":
        """For Transformers, a row for each cell, seed and point of the learning curves, as in `curves.csv`."""
        return self._table_if_any("curves.csv")

    @property
    def effects(self) -> "pd.DataFrame":
        """Main effects and pairwise interactions, as in `effects.csv`."""
        return self._report_data.effects

    @property
    def comparisons(self) -> "pd.DataFrame":
        """Each variant against its baseline, as in `comparisons.csv`. Empty for a study without one."""
        return self._report_data.comparisons

    @property
    def tuning(self) -> "pd.DataFrame | None":
        """For a study that tunes, a row for each value that was tried, as in `tuning.csv`."""
        return self._table_if_any("tuning.csv")

    @property
    def predictions(self) -> "pd.DataFrame | None":
        """On the user's own data, the best model's answers to the test, as in `predictions.csv`."""
        return self._table_if_any("predictions.csv")

    @property
    def models(self) -> dict[str, "Model"]:
        """The successful minimal models and the best Transformers, by their names under `models/`."""
        return self._contents.models

    def model(self, cell: int, seed: int) -> "Model":
        """Gives the model of any run.

        Args:
            cell: Its row in `cells`, from 0.
            seed: One of the study's seeds.
        """
        count, seeds = self._contents.cell_count, self._seeds
        if not (_is_whole(cell) and 0 <= cell < count):
            raise InputError(f"cell = {cell!r}: should be a row of cells.csv, from 0 to {count - 1}")
        if not (_is_whole(seed) and int(seed) in seeds):
            known = f"0 to {len(seeds) - 1}" if isinstance(seeds, range) else listed(list(map(str, seeds)), 10)
            raise InputError(f"seed = {seed!r}: the study's seeds are {known}")
        note = f"It is seed {seed} of cell {cell} in the study {self.manifest['name']}."
        return self._contents.model(int(cell), int(seed), note)

    def knockout(
        self,
        cells: int | Sequence[int] | None = None,
        *,
        method: Literal["zero", "mean"] = "zero",
        metric: str | None = None,
        device: str | None = None,
        quiet: bool = False,
    ) -> "Knockouts":
        """Scores every seed's Transformer without each of its heads and layers, and finds the heads that it needs.

        If the sweep has a folder, they join the knock-outs that its tables and its report hold already.

        Args:
            cells: Rows of `cells`, from 0. By default, all.
            method: What takes a part's place: zeros, or its mean over the validation data.
            metric: A test metric of `runs`. By default, the task's own.
            device: "cpu", "gpu" or "tpu". By default, the best that is present.
            quiet: Whether to keep progress off standard error.

        Raises:
            InputError: If none of the cells can be done. Where only some cannot, the result says which and why.
        """
        from xorjax.runner.knocking import knock_out

        with plain_interrupts(), computing_on(device):
            return knock_out(self, cells, method, metric, device, quiet)

    @property
    def _seeds(self) -> Sequence[int]:
        return seeds_of(self.manifest)

    @property
    def _report_data(self) -> "ReportData":
        return self._contents.report_data

    def _table_if_any(self, name: str) -> "pd.DataFrame | None":
        return self._contents.table(name) if name in self.manifest["tables"] else None

    def __repr__(self) -> str:
        return self._contents.screen

    def _repr_html_(self) -> str:
        from xorjax.report.page import results_html

        return results_html(self._report_data)


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
