"""What the learning curves are measured on, and what can be read from them."""

import numpy as np
from numpy.typing import NDArray

from xorjax.study.train_config import CURVE_EXAMPLES
from xorjax.tasks.encoding import Arrays, Dataset, spread_sample

WATCHED_SPLITS = ("train", "validation")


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
