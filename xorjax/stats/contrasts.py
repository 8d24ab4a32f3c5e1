"""The tables of `effects.csv` and `comparisons.csv`.

Each effect or comparison is a contrast: a weighted sum of one task's cells, which is taken seed by seed.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from xorjax.metrics import SOLVED
from xorjax.stats.design import ABSENT, Design, Measurements
from xorjax.stats.paired import COLUMNS, DECIDED, Floats, common_horizons, paired_tests, restricted_mean_test

NOT_COMPARABLE = "not_comparable"
NOT_ESTIMATED = "not_estimated"
"""The conclusion for a main effect where no two cells differ in that factor alone."""
UNSETTLED = "rests_on_tuning"
"""The column that marks what is clear at the chosen values of the tuned fields, but not at all of those in doubt."""
NEVER_SOLVED = "never_solved"
CENSORED = ("censored_runs", "baseline_censored_runs")
"""The columns that count the runs which had not solved by the horizon, on the side that is added and on the other."""
_TERM_COLUMNS = ("kind", "factor", "level", "reference", "factor_2", "level_2", "reference_2")
_LACKING = -1
"""Stands in the place of a unit, for a cell that lacks the metric."""

Integers = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Contrasts:
    """Each field has a row for each contrast."""

    names: dict[str, NDArray[Any]]
    """The columns of the table that say which contrast it is."""
    weights: sparse.csr_array
    """A column for each of the task's cells. The row is empty where the study lacks the cells for the contrast."""
    is_comparable: NDArray[np.bool_]
    """Whether the cells that it subtracts from each other measure the metric in the same unit."""


def comparisons(design: Design, task: str, units: Integers) -> Contrasts:
    """Subtracts from each cell its baseline. `units` numbers the unit of the metric in each of the task's cells."""
    pairs = np.array(design.pairs(task), np.int64).reshape(-1, 2)
    variants, baselines = (np.array([design.name(row) for row in side.tolist()], object) for side in pairs.T)
    cells = np.searchsorted(design.rows[task], pairs.T)[..., None]
    weights, is_comparable = _averaged(cells, [1, -1], units)
    return Contrasts({"cell": pairs[:, 0], "variant": variants, "baseline": baselines}, weights, is_comparable)


def effects(design: Design, task: str, units: Integers) -> Contrasts:
    """Gives the weights of the main effects and the pairwise interactions.

    A main effect is a level minus the reference. An interaction is how much that difference changes when a second
    factor goes from its reference to its level. Both are averaged over the settings of the other factors at which
    they exist.
    """
    rows, factors = design.rows[task], list(design.levels[task])
    levels = {f: list(dict.fromkeys([design.reference(task, f), *design.levels[task][f]])) for f in factors}
    places, index = design.places[task], {row: cell for cell, row in enumerate(rows)}
    cells = [index[places[key]] if key in places else _LACKING for key in itertools.product(*levels.values())]
    cube = np.array(cells).reshape(list(map(len, levels.values())))
    has = {factor: np.array(design.factors[factor])[rows] != ABSENT for factor in factors}

    names, parts = [], []
    for term in (term for order in (1, 2) for term in itertools.combinations(factors, order)):
        changes = [[(factor, level, levels[factor][0]) for level in levels[factor][1:]] for factor in term]
        for first, *second in itertools.product(*changes):
            names.append(("interaction", *first, *second[0]) if second else ("main", *first, None, None, None))
        corners, signs = _corners(cube, [factors.index(factor) for factor in term])
        has_term = np.all([has[factor] for factor in term], axis=0)
        parts.append(_averaged(corners, signs, np.where(has_term, units, _LACKING)))
    weights, is_comparable = zip(*parts, strict=True)
    named = dict(zip(_TERM_COLUMNS, np.array(names, object).T, strict=True))
    return Contrasts(named, sparse.csr_array(sparse.vstack(weights)), np.concatenate(is_comparable))


def _corners(cube: Integers, axes: Sequence[int]) -> tuple[Integers, list[int]]:
    """Gives the cells that a term adds and subtracts, as (corners, contrasts, other settings), and their signs."""
    sizes = [cube.shape[axis] for axis in axes]
    cube = np.moveaxis(cube, axes, range(len(axes))).reshape(*sizes, -1)
    shape = (*(size - 1 for size in sizes), cube.shape[-1])
    level, reference = slice(1, None), slice(0, 1)
    sides = list(itertools.product((level, reference), repeat=len(axes)))
    corners = [np.broadcast_to(cube[side], shape).reshape(-1, shape[-1]) for side in sides]
    return np.array(corners), [(-1) ** side.count(reference) for side in sides]


def _averaged(corners: Integers, signs: Sequence[int], units: Integers) -> tuple[sparse.csr_array, NDArray[np.bool_]]:
    """Averages each signed sum over the settings that have all its cells. Also says which sums have one unit."""
    corner_units = np.where(corners == _LACKING, _LACKING, units[corners])
    exists = (corner_units != _LACKING).all(0)
    is_mixed = (corner_units != corner_units[0]).any(0)
    contrast, setting = np.nonzero(exists)
    weights = np.outer(signs, 1 / exists.sum(1)[contrast])
    where = np.tile(contrast, len(signs)), corners[:, contrast, setting].ravel()
    matrix = sparse.csr_array((weights.ravel(), where), shape=(len(exists), len(units)))
    return matrix, ~(exists & is_mixed).any(1)


def effects_frame(design: Design, runs: Measurements) -> pd.DataFrame:
    """Tests the main effects and the pairwise interactions, for every task and metric."""
    return _frame(design, runs, effects, _TERM_COLUMNS)


def comparisons_frame(design: Design, runs: Measurements) -> pd.DataFrame:
    """Tests each cell minus its baseline, for every task and metric."""
    return _frame(design, runs, comparisons, ("cell", "variant", "baseline", "mean", "baseline_mean"))


def _frame(design: Design, runs: Measurements, build: Callable[..., Contrasts], names: Sequence[str]) -> pd.DataFrame:
    counts = CENSORED if any(map(runs.is_censored, runs.values)) else ()
    columns = ["task", "metric", *names, "effect", *COLUMNS, "diverged_runs", *([UNSETTLED] if runs.rivals else [])]
    parts = list(_test_sets(design, runs, build))
    frame = pd.DataFrame({name: np.concatenate([part[name] for part in parts] or [[]]) for name in [*columns, *counts]})
    types = dict.fromkeys(["seeds", "diverged_runs"], "int64") | dict.fromkeys(["seeds_needed", *counts], "Int64")
    return frame.astype(types)


def _test_sets(design: Design, runs: Measurements, build: Callable[..., Contrasts]) -> Iterator[dict[str, Any]]:
    """Gives the columns of each task and metric. The tests of one such set are corrected together."""
    for task, rows in design.rows.items():
        # Most metrics have the same units in the same cells, and so the same contrasts.
        built: dict[bytes, Contrasts] = {}
        for metric in runs.values if design.levels[task] else ():
            if runs.is_censored(metric) and not np.isfinite(runs.values[metric][rows]).any():
                continue
            units = np.where(runs.lacks(metric, rows), _LACKING, design.units_of(metric, rows))
            if units.tobytes() not in built:
                built[units.tobytes()] = build(design, task, units)
            columns = _tested(built[units.tobytes()], runs, metric, rows, units)
            count = len(columns["effect"])
            yield {"task": np.full(count, task, object), "metric": np.full(count, metric, object)} | columns


def _tested(
    contrasts: Contrasts, runs: Measurements, metric: str, rows: Sequence[int], units: Integers
) -> dict[str, Any]:
    """Gives the columns of the contrasts that exist, with their tests."""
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

    plus, minus = side(added, values), side(subtracted, values)
    differences = _difference(plus, minus)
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
        pluses, minuses = ([side(part, values) for values in ranked] for part in (added, subtracted))
        tests = test(rivals=(_difference(one, other) for one in pluses for other in minuses))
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
        NOT_ESTIMATED: is_main & (cells == 0) & (units != _LACKING).any(),
    }
    tests["conclusion"] = np.select(list(untested.values()), list(untested), tests["conclusion"])
    for column, part in zip(CENSORED, (added, subtracted), strict=True):
        tests[column] = np.where(is_censored, part.sign() @ (values.shape[1] - solved), np.nan)
    is_paired = np.isfinite(differences)
    with np.errstate(invalid="ignore"):
        tests["mean"], tests["baseline_mean"] = (x.sum(1, where=is_paired) / is_paired.sum(1) for x in (plus, minus))
    is_kept = (cells > 0) | untested[NOT_ESTIMATED]
    return {name: column[is_kept] for name, column in (contrasts.names | tests).items()}


def _positive_part(weights: sparse.csr_array) -> sparse.csr_array:
    """Keeps the positive weights. It stores no zeros, which would carry the NaN of a cell that has no part in a sum."""
    part = weights.maximum(0)
    part.eliminate_zeros()
    return part


def _difference(plus: Floats, minus: Floats) -> Floats:
    # Sums in different orders leave a residue, which a test would take for a small and steady effect.
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(plus - minus) < 1e-12 * (np.abs(plus) + np.abs(minus)), 0, plus - minus)
