"""Knock-outs from start to end: checks what was asked, has each family score its cells, and writes the results."""

import dataclasses
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from xorjax.core.errors import InputError
from xorjax.core.formatting import counted, printable, sentences
from xorjax.core.progress import Progress
from xorjax.engine.devices import find_hardware
from xorjax.report.data import KnockoutData, ReportData
from xorjax.report.knockout_view import METHODS, KnockoutView
from xorjax.runner.writing import stored_report_data, write_knockouts
from xorjax.store.folder import KNOCKOUT_FILES, STORE, claimed
from xorjax.store.knockouts import append_knockouts, has_knockouts, read_knockouts, stored_runs
from xorjax.store.legacy import has_older_knockouts
from xorjax.store.snapshot import check_snapshot

_MAX_NAMED = 8
Row = Mapping[str, Any]

_PART_COLUMNS = ["cell", "seed", "status", "part", "type", "layer", "head", "metric", "intact", "score", "effect"]
_PART_COLUMNS += ["validation_metric", "validation_effect", "rank", "in_set"]
_SET_COLUMNS = ["cell", "seed", "status", "size", "out_of", "kept", "metric", "intact", "score"]
_SET_COLUMNS += ["intact_solved", "solved"]
_NO_PARTS = (
    "knock-outs are for the built-in Transformers. To remove a part of another model, "
    "use results.model(cell=..., seed=...).intervene(...)"
)


class SweepRuns(NamedTuple):
    report_data: ReportData
    cells: pd.DataFrame
    seeds: Sequence[int]
    cell_ids: Callable[[], list[str]]
    model: Callable[[int, int], Any]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Knockouts:
    """What `Results.knockout` gives. Printing it gives the command's closing screen, and a notebook shows figures."""

    parts: pd.DataFrame
    """A row for each run and part, as in `knockouts.csv`."""
    sets: pd.DataFrame
    """A row for each run, with its small set of heads, as in `head_sets.csv`."""
    out: Path | None
    """The folder that they were written to, if any."""
    _view: KnockoutView

    def __repr__(self) -> str:
        written = f"\n\nWritten to {self.out}: {', '.join(KNOCKOUT_FILES)}, and the report" if self.out else ""
        return self._view.screen + printable(written)

    def _repr_html_(self) -> str:
        from xorjax.report.page import knockouts_html

        return knockouts_html(self._view)


def knock_out(
    results: SweepRuns, out: Path | None, cells: Any, method: str, metric: str | None, device: str | None, quiet: bool
) -> Knockouts:
    if method not in METHODS:
        raise InputError(f"method {method!r}: choose from {', '.join(METHODS)}")
    progress, rows = Progress(quiet), _chosen_rows(cells, len(results.cells))
    found = _measured(results, rows, method, metric, device, progress)
    left_out = found.cautions
    found = dataclasses.replace(found, cautions=left_out + changed_scores(results.report_data, results.seeds, found))
    for caution in found.cautions:
        progress.warn(caution)

    view = KnockoutView(with_knockouts(results.report_data, found), found)
    parts, sets = (labelled(results.cells, table.assign(method=method)) for table in (view.parts, view.sets))
    knockouts = Knockouts(parts, sets, None, view)
    if out is None:
        return knockouts
    try:
        _add_to_folder(out, results, found, left_out, progress)
    except Exception as error:
        # The work is done by now, and must not be lost.
        progress.warn(f"{', '.join(KNOCKOUT_FILES)} and the report could not all be written to {out}: {error}")
        return knockouts
    return dataclasses.replace(knockouts, out=out)


def rescued(knockouts: Knockouts, quiet: bool) -> Knockouts:
    """Writes knock-outs that their own folder refused to a new temporary one."""
    folder, progress = Path(tempfile.mkdtemp(prefix="xorjax-knockouts-")), Progress(quiet)
    tables = dict(zip(KNOCKOUT_FILES, (knockouts.parts, knockouts.sets), strict=True))
    with claimed(folder, progress.warn):
        write_knockouts(folder, knockouts._view.data, {}, tables, progress)
    return dataclasses.replace(knockouts, out=folder)


def adopt_older_knockouts(folder: Path, results: SweepRuns) -> None:
    if found := results.report_data.summary.knockouts:
        keep_knockouts(folder, results, found)


def _add_to_folder(
    folder: Path, results: SweepRuns, found: KnockoutData, left_out: list[str], progress: Progress
) -> None:
    """Adds knock-outs to those in the folder of their sweep, if it still holds that sweep."""
    check_snapshot(folder)
    with claimed(folder, progress.warn):
        latest, model_views = stored_report_data(folder)
        if not latest.is_of_same_runs(results.report_data):
            raise InputError("another study has been swept into it since")
        if has_older_knockouts(folder):
            adopt_older_knockouts(folder, results._replace(report_data=latest))
        keep_knockouts(folder, results, found)
        data, tables = kept_knockouts(folder, results, left_out, progress.warn)
        write_knockouts(folder, data, model_views, tables, progress)


def _chosen_rows(cells: Any, count: int) -> list[int]:
    if cells is None:
        return list(range(count))
    given = list(cells) if isinstance(cells, Iterable) and not isinstance(cells, str) else [cells]
    known = f"give rows of cells.csv, from 0 to {count - 1}"
    if not given:
        raise InputError(f"no cell was chosen: {known}")
    for row in given:
        if isinstance(row, bool) or not isinstance(row, int | np.integer) or not 0 <= row < count:
            raise InputError(f"there is no cell {row!r}: {known}")
    return sorted(set(map(int, given)))


def _measured(
    results: SweepRuns, rows: list[int], method: str, metric: str | None, device: str | None, progress: Progress
) -> KnockoutData:
    """Scores these cells. Its cautions say why any were left out."""
    hardware, seeds = find_hardware(device), list(results.seeds)
    by_family, left_out = _by_family(results, rows)
    parts: list[Row] = []
    sets: list[Row] = []
    for score, own_rows in by_family.items():
        models = {row: partial(results.model, row) for row in own_rows}
        own_parts, own_sets, refused = score(models, seeds, method, metric, hardware, progress)
        parts, sets, left_out = parts + own_parts, sets + own_sets, left_out | refused

    reasons = _reasons(left_out)
    if not any(row["status"] == "ok" for row in sets):
        reasons += ["Every run diverged."] * bool(sets)
        raise InputError(sentences("there is nothing to knock out.", *reasons))
    return KnockoutData(method, _columns(parts, _PART_COLUMNS), _columns(sets, _SET_COLUMNS), reasons)


def _by_family(results: SweepRuns, rows: list[int]) -> tuple[dict[Any, list[int]], dict[int, str]]:
    """Sorts cells by the `knock_out` of their family, and says why the others have none."""
    from xorjax.analyses.knockouts import tables

    by_family, left_out = defaultdict(list), {}
    for row in rows:
        try:
            family = results.model(row, results.seeds[0])._spec.family
        except InputError as error:
            left_out[row] = str(error)
            continue
        if family == "transformer":
            by_family[tables.knock_out].append(row)
        else:
            left_out[row] = _NO_PARTS
    return by_family, left_out


def _reasons(left_out: Mapping[int, str]) -> list[str]:
    """Writes a sentence for each reason to leave cells out."""
    by_reason = defaultdict(list)
    for row, reason in sorted(left_out.items()):
        by_reason[reason].append(row)
    return [f"Left out {cells_text(rows)}: {reason.rstrip('.')}." for reason, rows in by_reason.items()]


def _columns(rows: Sequence[Row], names: Sequence[str]) -> dict[str, list[Any]]:
    in_order = sorted(rows, key=lambda row: row["cell"])
    return {name: [row.get(name) for row in in_order] for name in names}


def keep_knockouts(folder: Path, results: SweepRuns, found: KnockoutData) -> None:
    runs = stored_runs(folder / STORE, results.cell_ids(), results.seeds)
    append_knockouts(folder / STORE, runs, found.method, parts=found.parts, sets=found.sets)


def kept_knockouts(
    folder: Path, results: SweepRuns, cautions: Sequence[str], warn: Callable[[str], None]
) -> tuple[ReportData, dict[str, pd.DataFrame]]:
    """Gives a study's report data with the knock-outs of its runs, and their tables by file name."""
    data, store, seeds = results.report_data, folder / STORE, results.seeds
    stored = has_knockouts(store) and read_knockouts(store, stored_runs(store, results.cell_ids(), seeds), warn)
    if not stored:
        return data, {}
    parts, sets = stored
    everything = KnockoutView(data, KnockoutData("", _lists(parts), _lists(sets), []))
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
    return KnockoutData(method, _lists(parts.drop(columns="method")), _lists(sets.drop(columns="method")), [])


def _missing_seeds(found: KnockoutData, seeds: int) -> list[str]:
    rows = [row for row, count in Counter(found.sets["cell"]).items() if count < seeds]
    if not rows:
        return []
    return [f"Some seeds of {cells_text(rows)} have not been knocked out. `xorjax knockout` does them all."]


def _lists(table: pd.DataFrame) -> dict[str, list[Any]]:
    return {str(name): column.tolist() for name, column in table.items()}
