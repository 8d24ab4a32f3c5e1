"""Intervals, tests and sample sizes for contrasts that are measured once for each seed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr, ndtri, stdtr, stdtrit

ALPHA = 0.05
POWER = 0.8
MIN_SEEDS = 3
"""With two seeds, runs that either learn or do not would show a false effect one time in eight."""
EXACT_SEEDS = 6
"""With fewer, even seeds that all agree have a chance above 5% of doing so by luck."""
COLUMNS = ("low", "high", "p_value", "p_adjusted", "conclusion", "seeds", "seeds_needed")

Floats = NDArray[np.float64]


def paired_tests(differences: Floats, flip: Floats | None = None, limit: Floats | None = None) -> dict[str, Any]:
    """The `effect` and `COLUMNS` of a family of contrasts, given as (contrasts, seeds). NaN is a seed without a value.

    For success rates, `flip` is how far one run's outcome moves each contrast, and `limit` how large it can be.
    """
    seeds = np.isfinite(differences).sum(1)
    with np.errstate(all="ignore"):
        effect = np.nansum(differences, 1) / seeds
        squares = np.nansum((differences - effect[:, None]) ** 2, 1)
        # Outcomes that happen to agree are not certain, so they get the spread of a flip in each direction.
        squares = np.where(squares <= seeds * (1e-12 * effect) ** 2, 0, squares) + (0 if flip is None else 2 * flip**2)
        spread = np.sqrt(squares / (seeds - 1))
        error = np.where(spread > 0, spread / np.sqrt(seeds), np.nan)
        margin = stdtrit(seeds - 1, 1 - ALPHA / 2) * error
        by_t = 2 * stdtr(seeds - 1, -np.abs(effect) / error)

    above, below = (differences > 0).sum(1), (differences < 0).sum(1)
    by_signs = np.minimum(1, 2 * bdtr(np.minimum(above, below), above + below, 0.5))
    # On the outcomes of two cells, the sign test is McNemar's exact test.
    is_exact = (spread == 0) | (False if flip is None else (flip == 1) & (limit == 1))
    is_testable = seeds >= MIN_SEEDS
    p_value = np.where(is_testable, np.where(is_exact, by_signs, by_t), np.nan)
    p_adjusted = holm(p_value)

    outcomes = [~is_testable, above + below == 0, ~(p_adjusted <= ALPHA), effect > 0]
    conclusion = np.select(outcomes, ["too_few_seeds", "tied", "undecided", "higher"], "lower")
    needed = np.maximum(seeds_needed(effect, spread, is_exact, ALPHA / max(is_testable.sum(), 1)), seeds + 1)
    bound = np.inf if limit is None else limit
    low, high = (np.where(is_testable, np.clip(effect + side * margin, -bound, bound), np.nan) for side in (-1, 1))
    results = low, high, p_value, p_adjusted, conclusion, seeds, np.where(conclusion == "undecided", needed, np.nan)
    return {"effect": effect} | dict(zip(COLUMNS, results, strict=True))


def holm(p_values: Floats) -> Floats:
    """Adjusted so that the chance of any false finding in the family is at most the level. NaN is no test."""
    order = np.argsort(p_values, kind="stable")[: np.isfinite(p_values).sum()]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.minimum(1, np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)))
    return adjusted


def seeds_needed(effect: Floats, spread: Floats, is_exact: NDArray[np.bool_], alpha: float) -> Floats:
    """How many seeds would detect each effect with the chance `POWER`, if it and its spread are as measured."""
    z = ndtri(1 - alpha / 2)
    with np.errstate(all="ignore"):
        # The normal approximation, and a term for having to estimate the spread.
        needed = ((z + ndtri(POWER)) * spread / effect) ** 2 + z**2 / 2
        needed = np.ceil(np.maximum(needed, is_exact * np.log2(2 / alpha)))
    return np.where(needed < 2**32, needed, np.nan)
