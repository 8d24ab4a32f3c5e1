"""Times a training step with the last layer computed only where answers are asked for, and everywhere.

Usage: python -m benchmarks.asked_positions. Run nothing else meanwhile.
"""

from unittest import mock

import numpy as np

from benchmarks.ratios import median_and_range
from xorjax.engine.devices import find_hardware
from xorjax.engine.plan import Job
from xorjax.engine.running import CompiledProgram
from xorjax.runner.options import load_study
from xorjax.training.planning import make_plan

ROUNDS = 5
# The task, the kind, the width, the layers and the seeds.
CASES = [("first", "encoder", 8, 1, 32), ("listops", "decoder", 32, 2, 2), ("reverse", "decoder", 32, 2, 2)]


def compiled(task, kind, width, layers, seeds, steps):
    study = {
        "task": {"name": task, "length": 16, "test_size": 2},
        "model": {"kind": kind, "d_model": width, "layers": layers, "heads": 2},
        "train": {"steps": steps, "batch_size": 16},
    }
    (cell,), hardware = load_study(study, None).cells, find_hardware()
    (program,) = make_plan([Job(cell, np.arange(seeds, dtype=np.uint32))], hardware)
    return CompiledProgram(program, hardware)


if __name__ == "__main__":
    print("| Task, kind, width, layers, seeds | Backend | Gain (range of the rounds) |\n" + "| --- " * 3 + "|")
    for case in CASES:
        asked = compiled(*case, steps=10_000)
        # Another number of steps, or the code would be reused.
        with mock.patch("xorjax.models.architecture._LARGEST_SHARE", 0):
            everywhere = compiled(*case, steps=10_001)
        everywhere.wait()
        asked.wait()
        gains = [everywhere.step_seconds() / asked.step_seconds() for _ in range(ROUNDS)]
        gain = median_and_range(gains)
        print(f"| {', '.join(map(str, case))} | {asked.backends[0].description} | {gain} |", flush=True)
