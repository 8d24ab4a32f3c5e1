"""Knock-outs from start to end: checks what was asked, has each family score its cells, and writes the results."""

import dataclasses
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from xorjax.core.errors import InputError
from xorjax.core.formatting import printable, sentences
from xorjax.core.progress import Progress
from xorjax.engine.devices import find_hardware
from xorjax.report.data import KnockoutData
from xorjax.report.knockout_view import METHODS, KnockoutView
from xorjax.runner.knockout_tables import (
    cells_text,
    changed_scores,
    keep_knockouts,
    kept_knockouts,
    labelled,
    with_knockouts,
)
from xorjax.runner.loading import load_results
from xorjax.runner.results import Results
from xorjax.runner.writing import stored_report_data, write_knockouts
from xorjax.store.folder import KNOCKOUT_FILES, STORE, claimed
from xorjax.store.knockouts import has_knockouts
from xorjax.store.legacy import has_truth_table
from xorjax.store.snapshot import check_snapshot

Row = Mapping[str, Any]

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
    results: Results, cells: Any, method: str, metric: str | None, device: str | None, quiet: bool
) -> Knockouts:
    if method not in METHODS:
        raise InputError(f"method {method!r}: choose from {', '.join(METHODS)}")
    progress, rows = Progress(quiet), _chosen_rows(cells, len(results.cells))
    found = _measured(results, rows, method, metric, device, progress)
    left_out = found.cautions
    found = dataclasses.replace(found, cautions=left_out + changed_scores(results._report_data, results._seeds, found))
    for caution in found.cautions:
        progress.warn(caution)

    view = KnockoutView(with_knockouts(results._report_data, found), found)
    parts, sets = (labelled(results.cells, table.assign(method=method)) for table in (view.parts, view.sets))
    knockouts = Knockouts(parts, sets, None, view)
    if results.out is None:
        return knockouts
    try:
        _add_to_folder(results.out, results, found, left_out, progress)
    except Exception as error:
        # The work is done by now, and must not be lost.
        progress.warn(f"{', '.join(KNOCKOUT_FILES)} and the report could not all be written to {results.out}: {error}")
        return knockouts
    return dataclasses.replace(knockouts, out=results.out)


def rescued(knockouts: Knockouts, quiet: bool) -> Knockouts:
    """Writes knock-outs that their own folder refused to a new temporary one."""
    folder, progress = Path(tempfile.mkdtemp(prefix="xorjax-knockouts-")), Progress(quiet)
    tables = dict(zip(KNOCKOUT_FILES, (knockouts.parts, knockouts.sets), strict=True))
    with claimed(folder, progress.warn):
        write_knockouts(folder, knockouts._view.data, {}, tables, progress)
    return dataclasses.replace(knockouts, out=folder)


def adopt_older_knockouts(folder: Path) -> None:
    """Stores the knock-outs of a claimed folder from 0.1.6, which has them only in its snapshot and its tables."""
    if (folder / KNOCKOUT_FILES[0]).exists() and not has_knockouts(folder / STORE):
        # Where this fails, or 0.1.6 is likely to have scored ties, their tables are set aside.
        with suppress(InputError):
            results = load_results(folder, None, ())
            if (found := results._report_data.summary.knockouts) and not has_truth_table(folder):
                keep_knockouts(folder, results, found)


def _add_to_folder(
    folder: Path, results: Results, found: KnockoutData, left_out: list[str], progress: Progress
) -> None:
    """Adds knock-outs to those in the folder of their sweep, if it still holds that sweep."""
    check_snapshot(folder)
    with claimed(folder, progress.warn):
        latest, model_views = stored_report_data(folder)
        if not latest.is_of_same_runs(results._report_data):
            raise InputError("another study has been swept into it since")
        adopt_older_knockouts(folder)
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
    results: Results, rows: list[int], method: str, metric: str | None, device: str | None, progress: Progress
) -> KnockoutData:
    """Scores these cells. Its cautions say why any were left out."""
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
    return KnockoutData(method, _columns(parts, _PART_COLUMNS), _columns(sets, _SET_COLUMNS), reasons)


def _by_family(results: Results, rows: list[int]) -> tuple[dict[Any, list[int]], dict[int, str]]:
    """Sorts cells by the `knock_out` of their family, and says why the others have none."""
    from xorjax.analyses.knockouts import tables

    by_family, left_out = defaultdict(list), {}
    for row in rows:
        try:
            family = results.model(row, results._seeds[0])._spec.family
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
