"""Tells which runs of 0.1.6 or earlier may owe a figure to a tie, which those releases could count as right."""

import math
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from xorjax.analyses.selection import at_hand, model_of_run
from xorjax.core.errors import InputError
from xorjax.core.runs import Runs, columns_of
from xorjax.core.solving import meets
from xorjax.metrics.names import direction
from xorjax.metrics.own_metrics import column_of
from xorjax.store.catalogue import Entry
from xorjax.study.train_config import DIRECTIONS
from xorjax.tasks.encoding import Dataset

if TYPE_CHECKING:
    from xorjax.study.sequence_cell import SequenceCell
    from xorjax.trained.sequences import SequenceModel

# A label that ties has a probability of at most about a half.
_LEAST_LOSS_OF_A_TIE = 0.99 * math.log(2)


def may_rest_on_ties(cell: "SequenceCell", runs: Runs) -> NDArray[np.bool_]:
    """Marks the runs that must be trained again."""
    metrics, task = runs["metrics"], cell.task
    is_misjudged: NDArray[np.bool_] = runs["solved"] & ~task.is_met_by(metrics[task.metric])
    if cell.data.numbers:
        return is_misjudged
    is_open = _has_room_for_a_tie(cell.data, columns_of(metrics))
    if cell.data.table_inputs:
        # Training drives the rows that a model cannot tell apart to a tie, which any point of the curves may have won.
        return np.logical_or(is_misjudged, is_open)

    steps = cell.solved_steps(runs)
    met_the_threshold = runs["solved"] | (steps is not None and np.isfinite(steps))
    for index in np.flatnonzero(is_open & met_the_threshold & ~runs["diverged"]):
        is_misjudged[index] |= _scores_differently(cell, runs[index])
    return is_misjudged


def figures_that_miss(model: "SequenceModel") -> dict[str, float] | None:
    """Measures a solved model again, and gives its metrics if they now miss the threshold.

    Without its data or its code nothing can be told, which is no reason not to open it.
    """
    metric, threshold = (model._task["settings"][key] for key in ("metric", "threshold"))
    own = {column_of(name): better for name, better in dict(model._description["train"].get("metrics", ())).items()}
    better = own.get(metric) or own.get(metric.rpartition("_at_")[0])
    sign = DIRECTIONS[better] if better else direction(metric)
    with suppress(InputError), warnings.catch_warnings(action="ignore"):
        if not model._scaling and _has_room_for_a_tie(model._dataset, model.metrics):
            today = model.metrics | model.evaluate()
            return None if meets(np.float32(today[metric]), threshold, sign) else today
    return None


def _has_room_for_a_tie(dataset: Dataset, metrics: Mapping[str, Any]) -> Any:
    """Whether the whole loss on some split that is not trained on is as high as that of one tie."""
    names = {split: f"nll_{split}" for split in dataset.splits} | {"test": "nll", "validation": "validation_nll"}
    totals = [metrics[name] * dataset.count_targets(split) for split, name in names.items() if split != "train"]
    return ~(np.max(totals, axis=0) < _LEAST_LOSS_OF_A_TIE)


def _scores_differently(cell: "SequenceCell", run: Any) -> bool:
    """Whether a run's weights get another score today, on test data or on validation data."""
    model = model_of_run(cell.family, Entry.of(cell), run, proved_minimal=False, note="", **at_hand(cell))
    today = model.evaluate()
    names = today.keys() & {cell.task.metric, f"validation_{cell.task.metric}"}
    return not all(math.isclose(today[name], model.metrics[name], rel_tol=1e-4) for name in names)
