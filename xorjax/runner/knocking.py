"""Knock-outs from start to end: checks what was asked, has each family score its cells, and writes the results."""

import dataclasses
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from xorjax.core.errors import InputError
from xorjax.core.formatting import counted, printable, sentences
from xorjax.core.progress import Progress
from xorjax.engine.devices import find_hardware
from xorjax.families import family_of
from xorjax.report.data import KnockoutData, ReportData
from xorjax.report.knockout_view import METHODS, KnockoutView
from xorjax.runner.writing import KNOCKOUT_FILES, add_knockouts, write_knockouts
from xorjax.store.folder import claimed

if TYPE_CHECKING:
    from xorjax.runner.results import Results

Row = Mapping[str, Any]

_MAX_NAMED = 8
_PART_COLUMNS = ["cell", "seed", "status", "part", "type", "layer", "head", "metric", "intact", "score", "effect"]
_PART_COLUMNS += ["validation_metric", "validation_effect", "rank", "in_set"]
_SET_COLUMNS = ["cell", "seed", "status", "size", "out_of", "kept", "metric", "intact", "score"]
_SET_COLUMNS += ["intact_solved", "solved"]
_NO_PARTS = (
    "knock-outs are for the built-in Transformers. To remove a part of another model, "
    "use results.model(cell=..., seed=...).intervene(...)"
)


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
    results: "Results", cells: Any, method: str, metric: str | None, device: str | None, quiet: bool
) -> Knockouts:
    if method not in METHODS:
        raise InputError(f"method {method!r}: choose from {', '.join(METHODS)}")
    progress, rows = Progress(quiet), _chosen_rows(cells, len(results.cells))
    found = _measured(results, rows, method, metric, device, progress)
    for caution in found.cautions:
        progress.warn(caution)

    data = results._report_data
    view = KnockoutView(ReportData(dataclasses.replace(data.summary, knockouts=found), data.runs), found)
    parts, sets = (_labelled(results.cells, table.assign(method=method)) for table in (view.parts, view.sets))
    knockouts = Knockouts(parts, sets, None, view)
    if results.out is None:
        return knockouts
    try:
        add_knockouts(results.out, view.data, [parts, sets], progress)
    except Exception as error:
        # The work is done by now, and must not be lost.
        progress.warn(f"{', '.join(KNOCKOUT_FILES)} and the report could not all be written to {results.out}: {error}")
        return knockouts
    return dataclasses.replace(knockouts, out=results.out)


def rescued(knockouts: Knockouts, quiet: bool) -> Knockouts:
    """Writes knock-outs that their own folder refused to a new temporary one."""
    folder, progress = Path(tempfile.mkdtemp(prefix="xorjax-knockouts-")), Progress(quiet)
    with claimed(folder, progress.warn):
        write_knockouts(folder, knockouts._view.data, {}, [knockouts.parts, knockouts.sets], progress)
    return dataclasses.replace(knockouts, out=folder)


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
    results: "Results", rows: list[int], method: str, metric: str | None, device: str | None, progress: Progress
) -> KnockoutData:
    hardware, seeds = find_hardware(device), list(results._seeds)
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
    cautions = reasons + _changed_scores(results._report_data, seeds, sets)
    return KnockoutData(method, _columns(parts, _PART_COLUMNS), _columns(sets, _SET_COLUMNS), cautions)


def _by_family(results: "Results", rows: list[int]) -> tuple[dict[Any, list[int]], dict[int, str]]:
    """Sorts cells by the `knock_out` of their family, and says why the others have none."""
    by_family, left_out = defaultdict(list), {}
    for row in rows:
        try:
            family = family_of(results.model(row, results._seeds[0])._description)
        except InputError as error:
            left_out[row] = str(error)
            continue
        if family.knock_out:
            by_family[family.knock_out].append(row)
        else:
            left_out[row] = _NO_PARTS
    return by_family, left_out


def _reasons(left_out: Mapping[int, str]) -> list[str]:
    """Writes a sentence for each reason to leave cells out."""
    by_reason = defaultdict(list)
    for row, reason in sorted(left_out.items()):
        by_reason[reason].append(row)
    return [f"Left out {_cells_text(rows)}: {reason.rstrip('.')}." for reason, rows in by_reason.items()]


def _cells_text(rows: Sequence[int]) -> str:
    more = f" and {len(rows) - _MAX_NAMED:,} more" if len(rows) > _MAX_NAMED else ""
    return f"cell{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:_MAX_NAMED]))}{more}"


def _changed_scores(data: ReportData, seeds: Sequence[int], sets: Sequence[Row]) -> list[str]:
    """Warns of whole models that no longer score what they did, as after a change to their code."""
    columns = {seed: column for column, seed in enumerate(seeds)}

    def has_changed(run: Row) -> bool:
        recorded = data.runs.values[run["metric"]][run["cell"], columns[run["seed"]]]
        return not np.isclose(run["intact"], recorded, rtol=1e-3, atol=1e-5, equal_nan=True)

    changed = [run["cell"] for run in sets if run["status"] == "ok" and has_changed(run)]
    if not changed:
        return []
    where = f"In {counted(len(changed), 'run')} of {_cells_text(sorted(set(changed)))}"
    return [f"{where}, the whole model does not score what runs.csv says. Effects are from the new score."]


def _columns(rows: Sequence[Row], names: Sequence[str]) -> dict[str, list[Any]]:
    in_order = sorted(rows, key=lambda row: row["cell"])
    return {name: [row.get(name) for row in in_order] for name in names}


def _labelled(cells: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    """Puts each cell's varied fields in front. One that has the name of a column gets an underscore after it."""
    labels = cells.iloc[table["cell"], : list(cells.columns).index("num_params")].reset_index(drop=True)
    return labels.rename(columns=lambda name: f"{name}_" if name in table else name).join(table)
