"""Statistics of the steps at which runs solved, where a run that never did is censored at the last step.

The summaries take one cell's steps, a value for each seed, with infinity for a run that never solved. All of a cell's
runs are watched equally long, so Kaplan and Meier's estimate is simply the share that has solved so far.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import bdtr

from xorjax.metrics.names import SOLVED_STEP
from xorjax.stats.design import Measurements
from xorjax.stats.paired import ALPHA, Floats, paired_tests

STEP_SEEDS = 5
"""With fewer, `restricted_mean_test` cannot reach 5%, however far apart the cells are."""


def restricted_mean_test(differences: Floats, limit: Floats) -> Callable[..., dict[str, Any]]:
    """Gives the t test of restricted means, with the added spread of a typical difference in each direction.

    Runs that solve early or never, and steps on a coarse grid, make a few seeds agree closely by luck. The plain test
    would take that for certainty. `limit` is how large each contrast can be.
    """
    return partial(paired_tests, differences, flip=np.sqrt((differences**2).mean(1)), limit=limit)


def common_horizons(runs: Measurements, rows: Sequence[int], units: NDArray[np.int64]) -> Floats:
    """Gives each cell the last step that all the cells of its unit were watched to. Any later one would be unfair."""
    last_steps = pd.Series(np.asarray(runs.last_steps, float)[rows])
    return last_steps.groupby(units).transform("min").to_numpy()


def steps_frame(runs: Measurements, rows: Sequence[int]) -> pd.DataFrame:
    """Sums up the steps of each of these cells that measures them, by its row. It is empty if no run has one."""
    if SOLVED_STEP not in runs.values or not runs.is_censored(SOLVED_STEP):
        return pd.DataFrame()
    rows = np.array(rows)[~runs.lacks(SOLVED_STEP, rows)].tolist()
    steps = runs.values[SOLVED_STEP][rows]
    if not np.isfinite(steps).any():
        return pd.DataFrame()
    low, high = zip(*map(median_interval, steps), strict=True)
    medians = {"median": list(map(median_step, steps)), "low": low, "high": high}
    means = {"mean": runs.means(SOLVED_STEP, rows), "last_step": np.asarray(runs.last_steps)[rows]}
    return pd.DataFrame({"unsolved": (~np.isfinite(steps)).sum(1), **medians, **means}, index=rows)


def share_solved(steps: Floats) -> tuple[Floats, Floats]:
    """Gives the Kaplan-Meier curve: each step at which a run solved, and the share that had solved by then."""
    points, counts = np.unique(steps[np.isfinite(steps)], return_counts=True)
    return points, counts.cumsum() / len(steps)


def median_step(steps: Floats) -> float:
    """Gives the first step by which half of the runs had solved. It is infinite if that was not reached."""
    return float(_ordered(steps)[(len(steps) - 1) // 2])


def median_interval(steps: Floats) -> tuple[float, float]:
    """Gives the exact 95% interval of the median, from order statistics. Below 6 seeds it is NaN."""
    seeds = len(steps)
    rank = np.count_nonzero(bdtr(np.arange(seeds), seeds, 0.5) <= ALPHA / 2)
    if not rank:
        return np.nan, np.nan
    ordered = _ordered(steps)
    return float(ordered[rank - 1]), float(ordered[-rank])


def _ordered(steps: Floats) -> Floats:
    return np.sort(np.where(np.isnan(steps), np.inf, steps))
