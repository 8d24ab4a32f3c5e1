"""The tables of `effects.csv` and `comparisons.csv`. Every contrast is taken within a task, seed by seed."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xorjax.analysis.design import Design, Measurements
from xorjax.analysis.metrics import SOLVED, direction
from xorjax.analysis.paired import COLUMNS, Floats, paired_tests

_TERMS = ("kind", "factor", "level", "reference", "factor_2", "level_2", "reference_2")
_PAIRS = ("cell", "variant", "baseline", "mean", "baseline_mean")

Columns = dict[str, Any]


def effects_frame(design: Design, runs: Measurements) -> pd.DataFrame:
    """A main effect is a level minus the reference, averaged over all the other factors. An interaction is how much
    that difference changes when a second factor goes from its reference to its level."""
    return _joined((family for task in design.rows for family in _effects(design, runs, task)), _TERMS)


def comparisons_frame(design: Design, runs: Measurements) -> pd.DataFrame:
    """Each cell minus its baseline."""
    return _joined((family for task in design.rows for family in _comparisons(design, runs, task)), _PAIRS)


def _effects(design: Design, runs: Measurements, task: str) -> Iterator[Columns]:
    rows, factors = design.rows[task], list(design.levels[task])
    if not factors:
        return
    levels = [list(dict.fromkeys([design.reference(task, f), *design.levels[task][f]])) for f in factors]
    shape = tuple(map(len, levels))
    places = [{level: place for place, level in enumerate(own)} for own in levels]
    where = tuple([place[design.factors[f][row]] for row in rows] for f, place in zip(factors, places, strict=True))
    terms = [axes for order in (1, 2) for axes in itertools.combinations(range(len(factors)), order)]

    def contrasts(values: NDArray[Any], sign: int) -> Floats:
        cube = np.full((*shape, values.shape[1]), np.nan)
        cube[where] = values
        return np.concatenate([_contrast(cube, axes, sign) for axes in terms])

    names, sizes = [], []
    for axes in terms:
        for chosen in itertools.product(
            *([(factors[a], level, levels[a][0]) for level in levels[a][1:]] for a in axes)
        ):
            names.append(
                ("main", *chosen[0], None, None, None) if len(axes) == 1 else ("interaction", *sum(chosen, ()))
            )
            sizes.append((math.prod(shape[a] for a in axes) / math.prod(shape), len(axes)))
    flip, limit = np.array(sizes).T
    diverged = np.nan_to_num(contrasts(runs.diverged[rows].sum(1, keepdims=True), 1)[:, 0] / flip).round()
    named = dict(zip(_TERMS, np.array(names, object).T, strict=True)) | {"diverged_runs": diverged}
    for metric in runs.values:
        values = runs.scored(metric, rows)
        differences = contrasts(values, -1)
        # Sums in different orders leave a residue, which a test would take for a small and steady effect.
        differences[np.abs(differences) <= 1e-12 * contrasts(np.abs(values), 1)] = 0
        yield _family(task, metric, named, differences, flip, limit)


def _contrast(cube: Floats, axes: Sequence[int], sign: int) -> Floats:
    """The mean over the other factors; then along each axis, every level plus `sign` times the first."""
    edges = [-1, *axes, cube.ndim - 1]
    # Neighbouring axes are merged first, since NumPy is slow to reduce many short ones.
    merged = [n for a, b in itertools.pairwise(edges) for n in (math.prod(cube.shape[a + 1 : b]), cube.shape[b])]
    means = cube.reshape(merged).mean(tuple(range(0, len(merged), 2)))
    for axis in range(len(axes)):
        first, others = np.split(means, [1], axis)
        means = others + sign * first
    return means.reshape(-1, cube.shape[-1])


def _comparisons(design: Design, runs: Measurements, task: str) -> Iterator[Columns]:
    rows, pairs = design.rows[task], np.array(design.pairs(task))
    if not len(pairs):
        return
    variants, baselines = (np.array([design.name(row) for row in side.tolist()], object) for side in pairs.T)
    diverged = runs.diverged[rows].sum(1)
    own, base = np.searchsorted(rows, pairs.T)
    named = {"cell": pairs[:, 0], "variant": variants, "baseline": baselines}
    named |= {"diverged_runs": diverged[own] + diverged[base]}
    for metric in runs.values:
        values = runs.scored(metric, rows)
        differences, ones = values[own] - values[base], np.ones(len(pairs))
        is_paired = np.isfinite(differences)
        with np.errstate(invalid="ignore"):
            mean, baseline_mean = (values[side].sum(1, where=is_paired) / is_paired.sum(1) for side in (own, base))
        yield _family(task, metric, named | {"mean": mean, "baseline_mean": baseline_mean}, differences, ones, ones)


def _family(task: str, metric: str, named: Columns, differences: Floats, flip: Floats, limit: Floats) -> Columns:
    """Contrasts that are corrected together, less those whose cells lack the metric."""
    # A loss has no worst value. Once a whole side's worth of runs has only a stand-in, so would the result.
    is_void = (named["diverged_runs"] * flip > differences.shape[1] - 1e-6) & (direction(metric) <= 0)
    differences = np.where(is_void[:, None], np.nan, differences)
    tests = paired_tests(differences, flip, limit) if metric == SOLVED else paired_tests(differences)
    tests["conclusion"] = np.where(is_void, "diverged", tests["conclusion"])
    named = named | {name: np.where(is_void, np.nan, named[name]) for name in named.keys() & {"mean", "baseline_mean"}}
    kept = (tests["seeds"] > 0) | ((named["diverged_runs"] > 0) & (metric != SOLVED))
    shared = {"task": np.full(len(kept), task, object), "metric": np.full(len(kept), metric, object)}
    return {name: column[kept] for name, column in (shared | named | tests).items()}


def _joined(families: Iterable[Columns], names: Sequence[str]) -> pd.DataFrame:
    columns, parts = ["task", "metric", *names, "effect", *COLUMNS, "diverged_runs"], list(families)
    frame = pd.DataFrame({name: np.concatenate([part[name] for part in parts] or [[]]) for name in columns})
    return frame.astype({"seeds": np.int64, "seeds_needed": "Int64", "diverged_runs": np.int64})
