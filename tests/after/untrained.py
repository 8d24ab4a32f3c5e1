"""Models with random weights, which take no training."""

import numpy as np

from xorjax.analyses.selection import at_hand, model_of_run
from xorjax.core.runs import make_runs
from xorjax.runner.request import task_study
from xorjax.store.catalogue import Entry

SIZES = {"layers": 2, "d_model": 8, "heads": 2, "d_ff": 8}
REVERSE = {"length": 3, "min_length": 1, "symbols": 5, "train_size": 60, "test_size": 8}


def untrained(task="reverse", model=(), **settings):
    config = (SIZES if isinstance(model["kind"], str) else {}) | model | (REVERSE if task == "reverse" else {})
    (cell,) = task_study(task, config | settings, {}).cells
    size, blank = sum(tensor.size for tensor in cell.tensors.values()), np.zeros(1)
    fields = {
        "seed": blank,
        "solved": blank,
        "metrics": dict.fromkeys(["loss", *cell.task.metrics, cell.chosen_by], blank),
        "curves": {"loss": np.zeros((1, len(cell.curve_steps)))},
        "params": np.random.default_rng(0).normal(0, 0.5, (1, size)).astype(np.float32),
    }
    run = make_runs(fields)[0]
    return model_of_run(cell.family, Entry.of(cell), run, note="", proved_minimal=False, **at_hand(cell))
