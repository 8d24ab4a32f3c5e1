"""Keeps knock-outs in a folder's store, and gathers those of a study's runs for its tables and its report."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from xorjax.core.formatting import counted
from xorjax.report.data import KnockoutData, ReportData
from xorjax.report.knockout_view import KnockoutView
from xorjax.runner.results import Results
from xorjax.store.folder import KNOCKOUT_FILES, STORE
from xorjax.store.knockouts import append_knockouts, has_knockouts, read_knockouts, stored_runs

_MAX_NAMED = 8


def keep_knockouts(folder: Path, results: Results, found: KnockoutData) -> None:
    runs = stored_runs(folder / STORE, results._contents.cell_ids, results._seeds)
    append_knockouts(folder / STORE, runs, found.method, parts=found.parts, sets=found.sets)


def kept_knockouts(
    folder: Path, results: Results, cautions: Sequence[str], warn: Callable[[str], None]
) -> tuple[ReportData, dict[str, pd.DataFrame]]:
    """Gives a study's report data with the knock-outs of its runs, and their tables by file name."""
    data, store, seeds = results._report_data, folder / STORE, results._seeds
    stored = has_knockouts(store) and read_knockouts(store, stored_runs(store, results._contents.cell_ids, seeds), warn)
    if not stored:
        return data, {}
    parts, sets = stored
    everything = KnockoutView(data, KnockoutData("", _columns(parts), _columns(sets), []))
    tables = {
        name: labelled(results.cells, table)
        for name, table in zip(KNOCKOUT_FILES, (everything.parts, everything.sets), strict=True)
    }

    shown = _latest(parts, sets)
    if "ok" not in shown.sets["status"]:
        return with_knockouts(data, None), tables
    notes = [*cautions, *changed_scores(data, seeds, shown), *_missing_seeds(shown, len(seeds))]
    if len(shown.parts["cell"]) < len(parts):
        notes.append("These are by the latest method and metric. knockouts.csv has the earlier ones too.")
    return with_knockouts(data, dataclasses.replace(shown, cautions=notes)), tables


def with_knockouts(data: ReportData, found: KnockoutData | None) -> ReportData:
    return ReportData(dataclasses.replace(data.summary, knockouts=found), data.runs)


def labelled(cells: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    """Puts each cell's varied fields in front. One that has the name of a column gets an underscore after it."""
    labels = cells.iloc[table["cell"], : list(cells.columns).index("num_params")].reset_index(drop=True)
    return labels.rename(columns=lambda name: f"{name}_" if name in table else name).join(table)


def changed_scores(data: ReportData, seeds: Sequence[int], found: KnockoutData) -> list[str]:
    """Warns of whole models that no longer score what they did, as after a change to their code."""
    columns = {seed: column for column, seed in enumerate(seeds)}

    def has_changed(run: Any) -> bool:
        recorded = data.runs.values[run.metric][run.cell, columns[run.seed]]
        return not np.isclose(run.intact, recorded, rtol=1e-3, atol=1e-5, equal_nan=True)

    runs: Any = pd.DataFrame(found.sets).itertuples()
    changed = [run.cell for run in runs if run.status == "ok" and has_changed(run)]
    if not changed:
        return []
    where = f"In {counted(len(changed), 'run')} of {cells_text(sorted(set(changed)))}"
    return [f"{where}, the whole model does not score what runs.csv says. Effects are from the new score."]


def cells_text(rows: Sequence[int]) -> str:
    more = f" and {len(rows) - _MAX_NAMED:,} more" if len(rows) > _MAX_NAMED else ""
    return f"cell{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:_MAX_NAMED]))}{more}"


def _latest(parts: pd.DataFrame, sets: pd.DataFrame) -> KnockoutData:
    """Chooses what a report shows: the method that was used last, and under it each cell's last metric."""
    in_time = parts.sort_index(kind="stable")
    method = in_time["method"].iloc[-1]
    metrics = in_time[in_time["method"] == method].drop_duplicates("cell", keep="last")[["cell", "method", "metric"]]
    parts = parts.merge(metrics)
    sets = sets.merge(parts[["cell", "seed", "method"]].drop_duplicates())
    return KnockoutData(method, _columns(parts.drop(columns="method")), _columns(sets.drop(columns="method")), [])


def _missing_seeds(found: KnockoutData, seeds: int) -> list[str]:
    rows = [row for row, count in Counter(found.sets["cell"]).items() if count < seeds]
    if not rows:
        return []
    return [f"Some seeds of {cells_text(rows)} have not been knocked out. `xorjax knockout` does them all."]


def _columns(table: pd.DataFrame) -> dict[str, list[Any]]:
    return {str(name): column.tolist() for name, column in table.items()}
