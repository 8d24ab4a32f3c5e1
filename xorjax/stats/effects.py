"""The tables of `effects.csv` and `comparisons.csv`. Every contrast is taken within a task, seed by seed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from xorjax.metrics.names import SOLVED
from xorjax.stats.censored import restricted_mean_test
from xorjax.stats.contrasts import LACKING, TERM_COLUMNS, Contrasts, Integers, comparisons, effects
from xorjax.stats.design import Design, Measurements
from xorjax.stats.paired import COLUMNS, DECIDED, Floats, paired_tests

NOT_COMPARABLE = "not_comparable"
NOT_ESTIMATED = "not_estimated"
"""The conclusion for a main effect where no two cells differ in that factor alone."""
UNSETTLED = "rests_on_tuning"
"""The column that marks what is clear at the chosen values of the tuned fields, but not at all of those in doubt."""
NEVER_SOLVED = "never_solved"
CENSORED = ("censored_runs", "baseline_censored_runs")
"""The columns that count the runs which had not solved by the horizon, on the side that is added and on the other."""
_MEANS = ("mean", "baseline_mean")

Columns = dict[str, Any]


def effects_frame(design: Design, runs: Measurements) -> pd.DataFrame:
    """The main effects and pairwise interactions, for every task and metric."""
    return _joined(_test_sets(design, runs, effects), TERM_COLUMNS, runs)


def comparisons_frame(design: Design, runs: Measurements) -> pd.DataFrame:
    """Each cell minus its baseline, for every task and metric."""
    return _joined(_test_sets(design, runs, comparisons), ("cell", "variant", "baseline", *_MEANS), runs)


def _test_sets(
    design: Design, runs: Measurements, build: Callable[[Design, str, Integers], Contrasts]
) -> Iterator[Columns]:
    """The rows of each task and metric. They are corrected together."""
    for task, rows in design.rows.items():
        # Most metrics have the same units in the same cells, and so the same contrasts.
        built: dict[bytes, Contrasts] = {}
        for metric in runs.values if design.levels[task] else ():
            if runs.is_censored(metric) and not np.isfinite(runs.values[metric][rows]).any():
                continue
            units = np.where(runs.lacks(metric, rows), LACKING, design.units_of(metric, rows))
            if units.tobytes() not in built:
                built[units.tobytes()] = build(design, task, units)
            columns = _tested(built[units.tobytes()], runs, metric, rows, units)
            count = len(columns["effect"])
            yield {"task": np.full(count, task, object), "metric": np.full(count, metric, object)} | columns


def _tested(contrasts: Contrasts, runs: Measurements, metric: str, rows: Sequence[int], units: Integers) -> Columns:
    """The contrasts that exist, with their tests."""
    is_censored = runs.is_censored(metric)
    horizons = common_horizons(runs, rows, units) if is_censored else np.full(len(rows), np.inf)
    weights, values = contrasts.weights, np.minimum(runs.scored(metric, rows), horizons[:, None])
    added, subtracted = _positive_part(weights), _positive_part(-weights)
    sizes, cells = added + subtracted, np.diff(weights.indptr)
    diverged = runs.diverged[rows].sum(1)
    solved = (runs.values[metric][rows] <= horizons[:, None]).sum(1)
    is_never_solved = is_censored & (cells > 0) & (sizes @ solved == 0)
    is_tested = (cells > 0) & contrasts.is_comparable & ~is_never_solved

    def side(part: sparse.csr_array, values: Floats) -> Floats:
        return np.where(is_tested[:, None], part @ values, np.nan)

    own, base = side(added, values), side(subtracted, values)
    differences = _difference(own, base)
    if is_censored:
        test = restricted_mean_test(differences, added @ horizons)
    else:
        order = added.sum(1).round().clip(1)
        # The weights of a contrast's cells add up to twice its order, which is 1, or 2 for an interaction.
        flip = 2 * order / cells.clip(1) if metric == SOLVED else None
        test = partial(paired_tests, differences, flip, order * runs.largest_difference(metric))
    if runs.rivals:
        # Each side takes its best value in doubt, its second best and so on. For two cells, that is every pair.
        ranked = np.minimum(runs.ranked(metric, rows), horizons[:, None])
        owns, bases = ([side(part, values) for values in ranked] for part in (added, subtracted))
        tests = test(rivals=(_difference(one, other) for one in owns for other in bases))
        is_clear_as_chosen = np.isin(test(rivals=())["conclusion"], DECIDED)
        tests[UNSETTLED] = is_clear_as_chosen & ~np.isin(tests["conclusion"], DECIDED)
    else:
        tests = test()

    tests["diverged_runs"] = sizes.sign() @ diverged
    is_void = is_tested & (tests["seeds"] == 0)
    is_main = contrasts.names.get("kind", "") == "main"
    untested = {
        NOT_COMPARABLE: ~contrasts.is_comparable,
        NEVER_SOLVED: is_never_solved,
        "diverged": is_void & (tests["diverged_runs"] > 0),
        "not_finite": is_void,
        NOT_ESTIMATED: is_main & (cells == 0) & (units != LACKING).any(),
    }
    tests["conclusion"] = np.select(list(untested.values()), list(untested), tests["conclusion"])
    for column, part in zip(CENSORED, (added, subtracted), strict=True):
        tests[column] = np.where(is_censored, part.sign() @ (values.shape[1] - solved), np.nan)
    is_paired = np.isfinite(differences)
    with np.errstate(invalid="ignore"):
        tests["mean"], tests["baseline_mean"] = (x.sum(1, where=is_paired) / is_paired.sum(1) for x in (own, base))
    is_kept = (cells > 0) | untested[NOT_ESTIMATED]
    return {name: column[is_kept] for name, column in (contrasts.names | tests).items()}


def common_horizons(runs: Measurements, rows: Sequence[int], units: Integers) -> Floats:
    """For each cell, the last step that all the cells of its unit were watched to. Any later step would be unfair."""
    last_steps = pd.Series(np.asarray(runs.last_steps, float)[rows])
    return last_steps.groupby(units).transform("min").to_numpy()


def _positive_part(weights: sparse.csr_array) -> sparse.csr_array:
    """Keeps the positive weights. It stores no zeros, which would carry the NaN of a cell that has no part in a sum."""
    part = weights.maximum(0)
    part.eliminate_zeros()
    return part


def _difference(own: Floats, base: Floats) -> Floats:
    # Sums in different orders leave a residue, which a test would take for a small and steady effect.
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(own - base) < 1e-12 * (np.abs(own) + np.abs(base)), 0, own - base)


def _joined(test_sets: Iterable[Columns], names: Sequence[str], runs: Measurements) -> pd.DataFrame:
    columns = ["task", "metric", *names, "effect", *COLUMNS, "diverged_runs", *([UNSETTLED] if runs.rivals else [])]
    counts = CENSORED if any(map(runs.is_censored, runs.values)) else ()
    parts = list(test_sets)
    frame = pd.DataFrame({name: np.concatenate([part[name] for part in parts] or [[]]) for name in [*columns, *counts]})
    return frame.astype(
        {"seeds": np.int64, "diverged_runs": np.int64} | dict.fromkeys(["seeds_needed", *counts], "Int64")
    )
