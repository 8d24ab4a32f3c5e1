"""The record of a run, which the engine writes, the store keeps and the analysis reads, and what `solved` means."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Runs = NDArray[np.void]
"""One cell's runs as a structured array: `seed`, `diverged`, `solved`, `score` (higher is better),
`metrics[name]`, `curves[name]`, the flat `params`, and on sequences the `answers` to the test."""

MAX_SEED = 2**32 - 1
CURVE_INTERVALS = 20
CURVE_POINTS = CURVE_INTERVALS + 1
STEP_LOSS = "step_loss"
"""The one curve with a point for every step, which only `fit` asks for."""
FINAL_STEP = "final_step"
"""The metric that says where a run ended, if it was to stop when solved."""
TIE_MARGIN = 1e-4
"""Logits this close are a tie. It is about 800 roundings of float32; docs/reference/proofs.md says why."""
HALF_PRECISION_TIE_MARGIN = 2**-5
"""This is four roundings of bfloat16."""


def make_runs(fields: Mapping[str, Any]) -> Runs:
    """Builds a structured array from arrays with the runs on their first axis, or dicts of such arrays."""
    columns = {name: make_runs(value) if isinstance(value, dict) else value for name, value in fields.items()}
    count = len(next(iter(columns.values())))
    runs = np.empty(count, [(name, column.dtype, column.shape[1:]) for name, column in columns.items()])
    for name, column in columns.items():
        runs[name] = column
    return runs


def columns_of(runs: Runs) -> dict[str, NDArray[Any]]:
    """Gives the fields of a structured array, as `make_runs` takes them."""
    return {name: runs[name] for name in runs.dtype.names or ()}


def merge_runs(parts: Sequence[Runs]) -> Runs:
    """Joins runs, keeping each seed once and in order."""
    runs = np.concatenate(parts)
    return runs[np.unique(runs["seed"], return_index=True)[1]]


def best_run(runs: Runs) -> Runs:
    """Gives the run with the highest finite score, as a copy of length 1. One that diverged comes last."""
    scores = np.where(np.isfinite(runs["score"]), runs["score"], -np.inf)
    return runs[np.lexsort((-scores, runs["diverged"]))[:1]]


def best_solved_run(runs: Runs) -> Runs:
    """Gives the best of the runs that solved the task, or of all if none did."""
    return best_run(runs[runs["solved"]] if runs["solved"].any() else runs)


def runs_to_keep(runs: Runs) -> Runs:
    """Gives the one or two runs that may be saved as a model."""
    return merge_runs([best_run(runs), best_solved_run(runs)])


def checkpoint_steps(steps: int) -> NDArray[np.int64]:
    """Lists the steps at which weights may be averaged or kept as the best, which are the usual points of a curve."""
    return np.append(np.arange(0, steps, -(-steps // CURVE_INTERVALS)), steps)


def curve_steps(steps: int, points: int = CURVE_POINTS, spacing: str = "linear") -> NDArray[np.int64]:
    """Lists the steps done at each point of a curve. The first point is the new model, and the last the trained one."""
    if (points, spacing) == (CURVE_POINTS, "linear"):
        return checkpoint_steps(steps)
    count = min(points - 1, steps)
    ranks = np.arange(1, count + 1)
    if spacing == "linear":
        return np.append(0, ranks * steps // count)
    # Early on, a constant ratio would put several points on one step. There each takes the next step.
    by_ratio = np.geomspace(steps, 1, count)[::-1].round().astype(np.int64)
    return np.append(0, np.maximum(by_ratio, ranks))


def least_lead(logits: Any, margin: float = TIE_MARGIN) -> Any:
    """Gives the amount by which each of these logits must exceed all others to be an answer, and not a tie."""
    return margin * (1 + abs(logits))


def meets(values: ArrayLike, threshold: float, sign: int) -> NDArray[np.bool_]:
    """Marks the finite values that are at least the threshold, or with a `sign` of -1 at most.

    A value may fall short by the last bits of its own type, so that a float32 share such as 495/500 meets 0.99.
    """
    values = np.asarray(values)
    return np.isfinite(values) & (sign * values.astype(np.float64) >= _least(threshold, sign, values.dtype))


def least_that_meets(threshold: float, sign: int) -> np.float32:
    """Gives the least float32 that `sign` times a value may be, if the value `meets` the threshold."""
    exact = _least(threshold, sign, np.dtype(np.float32))
    rounded = np.float32(exact)
    return rounded if float(rounded) >= exact else np.nextafter(rounded, np.float32(np.inf))


def _least(threshold: float, sign: int, dtype: np.dtype[Any]) -> float:
    return sign * threshold - 2 * float(np.finfo(dtype).eps) * abs(threshold)
