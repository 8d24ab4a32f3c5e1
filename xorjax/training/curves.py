"""What the learning curves are measured on, and what can be read from them."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xorjax.core.runs import Runs, columns_of
from xorjax.metrics.names import BITS, SOLVED_STEP
from xorjax.study.train_config import CURVE_EXAMPLES
from xorjax.tasks.encoding import Arrays, Dataset, spread_sample
from xorjax.tasks.files.settings import NUMBER_METRICS

if TYPE_CHECKING:
    from xorjax.study.sequence_cell import SequenceCell

WATCHED_SPLITS = ("train", "validation")


class Scores(NamedTuple):
    """The built-in metrics that have a curve."""

    validation: tuple[str, ...]
    """The first is a loss, which chooses checkpoints, tuned values and best models."""
    loss: str
    """What the curve `loss` shows of the training data."""
    train: str

    @property
    def curves(self) -> tuple[str, ...]:
        validation = (f"validation_{name}" for name in sorted(self.validation))
        return "loss", *validation, f"train_{self.train}", "weight_norm"

    @property
    def chosen_by(self) -> str:
        return f"validation_{self.validation[0]}"


def scores_of(dataset: Dataset) -> Scores:
    if dataset.numbers:
        return Scores(NUMBER_METRICS, "loss", "r2")
    return Scores(("nll", "accuracy", "exact_match"), "nll", "accuracy")


def sample_sizes(dataset: Dataset, wanted: int | str, keeps_best: bool) -> dict[str, int]:
    """Says on how many examples of each split a point is measured. Choosing a checkpoint takes all for validation."""
    whole = {name: dataset.count(name) for name in WATCHED_SPLITS}
    if wanted == CURVE_EXAMPLES:
        wanted = min(CURVE_EXAMPLES, *whole.values())
    sizes = whole if isinstance(wanted, str) else {name: min(wanted, count) for name, count in whole.items()}
    return sizes | ({"validation": whole["validation"]} if keeps_best else {})


def samples(dataset: Dataset, sizes: dict[str, int]) -> dict[str, Arrays]:
    """Takes the examples for the curves. A split that is read whole needs no copy, and is left out."""
    if sizes["train"] == sizes["validation"] <= CURVE_EXAMPLES:
        # Pads both samples to one shape, so that one compiled function evaluates both.
        both = zip(*(spread_sample(dataset, name, size) for name, size in sizes.items()), strict=True)
        return {"both": Arrays(*(_stacked(arrays) for arrays in both))}
    in_windows = {"train"} if dataset.window else set()
    sampled = [name for name, size in sizes.items() if size < dataset.count(name) or name in in_windows]
    return {name: spread_sample(dataset, name, sizes[name]) for name in sampled}


def _stacked(arrays: tuple[NDArray[np.int32], ...]) -> NDArray[np.int32]:
    width = max(array.shape[1] for array in arrays)
    return np.stack([np.pad(array, ((0, 0), (0, width - array.shape[1]))) for array in arrays])


def with_every_curve(curves: Runs, names: list[str]) -> dict[str, Any]:
    """Gives stored curves with NaN for those that an earlier release did not record."""
    unknown = np.full_like(curves["loss"], np.nan)
    return dict.fromkeys(names, unknown) | columns_of(curves)


def solved_steps(cell: "SequenceCell", runs: Runs) -> NDArray[np.float64] | None:
    """Gives each run's first point at which the task's metric met the threshold on validation data, or infinity."""
    if cell.task.threshold is None or SOLVED_STEP in cell.directions or cell.task.metric not in validated_metrics(cell):
        return None
    curve = on_validation(cell, runs["curves"])
    # Even a run that diverges has a first point, unless its curve was never recorded.
    if np.isnan(curve).all(1).any():
        return None
    # The answers of a model whose weights are NaN are still some token, which may be the right one.
    is_met = cell.task.is_met_by(curve) & np.isfinite(runs["curves"]["loss"])
    return np.where(is_met.any(1), cell.curve_steps[is_met.argmax(1)], np.inf)


def validated_metrics(cell: "SequenceCell") -> list[str]:
    """Lists the metrics that validation data gives. Nothing is decoded there, and it does not have the test lengths."""
    known = [name for name in (*cell.task.metrics, *cell.directions) if f"validation_{name}" in cell.curve_names]
    return [*known, *(name for name in ("perplexity", BITS) if name in cell.task.metrics)]


def on_validation(cell: Any, figures: Runs) -> NDArray[np.float32]:
    """Gives the task's metric on validation data, from runs' metrics or curves. It must be a validated one."""
    metric, nll = cell.task.metric, figures[cell.chosen_by]
    if metric == "perplexity":
        with np.errstate(over="ignore"):
            return np.exp(nll)
    if metric == BITS:
        data = cell.data
        return nll * np.float32(data.validation_tokens / data.origin.truths["validation"].characters / np.log(2))
    return figures[f"validation_{metric}"]
