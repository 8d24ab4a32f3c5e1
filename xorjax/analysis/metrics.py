"""What is known of a metric from its name, and what a run that diverged scores on it."""

import numpy as np
from numpy.typing import NDArray

from xorjax.study.transformer_cell import LOWER_IS_BETTER

SOLVED = "solved"
# The last words of a name decide, as in `validation_nll` and `macro_f1`.
_HIGHER_IS_BETTER = (SOLVED, "accuracy", "exact_match", "f1", "bleu", "min_probability")
_LOWER_IS_BETTER = (*LOWER_IS_BETTER, "loss", "ece", "brier")


def direction(metric: str) -> int:
    """1 where higher is better, -1 where lower is, and 0 for a metric that only describes, such as an entropy."""
    name = "_" + metric.partition("_at_")[0]
    higher, lower = (any(name.endswith(f"_{end}") for end in ends) for ends in (_HIGHER_IS_BETTER, _LOWER_IS_BETTER))
    return higher - lower


def scored(metric: str, values: NDArray[np.float64], diverged: NDArray[np.bool_]) -> NDArray[np.float64]:
    """One task's values, of shape (cells, seeds), with the worst score for each run that has no finite one.

    Leaving such runs out would flatter the cells that diverge. The worst is 0 where higher is better, and the task's
    highest finite value where lower is. NaN remains where there is no worst, and in cells that lack the metric.
    """
    is_finite, sign = np.isfinite(values), direction(metric)
    worst = 0.0 if sign > 0 else values[is_finite].max() if sign and is_finite.any() else np.nan
    return np.where(is_finite, values, np.where(is_lacking(values, diverged)[:, None], np.nan, worst))


def is_lacking(values: NDArray[np.float64], diverged: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Which cells do not measure a metric: they have no value of it, though some run finished."""
    return np.asarray(np.isnan(values).all(1) & ~diverged.all(1))
