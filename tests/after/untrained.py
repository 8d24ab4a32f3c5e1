"""Models with random weights, which take no training."""

import numpy as np

from tests.helpers import model_with
from xorjax.core.tensors import unflatten
from xorjax.runner.options import task_study

SIZES = {"layers": 2, "d_model": 8, "heads": 2, "d_ff": 8}
REVERSE = {"length": 3, "min_length": 1, "symbols": 5, "train_size": 60, "test_size": 8}


def untrained(task="reverse", model=(), **settings):
    config = (SIZES if isinstance(model["kind"], str) else {}) | model | (REVERSE if task == "reverse" else {})
    (cell,) = task_study(task, config | settings, {}).cells
    flat = np.random.default_rng(0).normal(0, 0.5, sum(tensor.size for tensor in cell.tensors.values()))
    return model_with(cell, unflatten(cell.tensors, flat))
