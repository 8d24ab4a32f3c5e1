"""Measures the seconds that 100,000 training examples of each built-in task take, from the settings to the arrays.

Usage: python -m benchmarks.data. Run nothing else meanwhile.
"""

import time

from xorjax.runner.options import load_study
from xorjax.tasks.generated import TASKS

EXAMPLES = 100_000
ROUNDS = 3
# By default these have too few different inputs. SCAN has no setting that gives it more.
LARGER = {name: {"length": 24} for name in ("parity", "first", "majority")} | {"modular_addition": {"modulus": 354}}


def measure(name):
    task = {"name": name, "train_size": EXAMPLES} | LARGER.get(name, {})
    start = time.process_time()
    (cell,) = load_study({"task": task, "model": {"kind": "decoder"}}, None).cells
    return time.process_time() - start, cell.data.dataset.count("train")


if __name__ == "__main__":
    print("| Task | Examples | Seconds |\n| --- | --- | --- |")
    for name in TASKS.built_in:
        seconds, count = min(measure(name) for _ in range(ROUNDS))
        print(f"| `{name}` | {count:,} | {seconds:.1f} |", flush=True)
