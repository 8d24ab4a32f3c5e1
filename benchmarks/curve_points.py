"""Times a whole sweep of 20,000 steps, with its compiling and its report, at 21 and at 1,000 points of the curves.

Usage: python -m benchmarks.curve_points [ROUNDS]. Run nothing else meanwhile.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.ratios import median_and_range

STUDY = """
seeds = {seeds}
task = {{ name = "modular_addition", train_fraction = 0.5 }}
model = {{ kind = "decoder", layers = 1, d_model = {width}, heads = 2 }}
train = {{ steps = 20000, curve_points = {points} }}
"""
# The width and the seeds: one study for generated code, and one for XLA.
CASES = [(8, 16), (64, 2)]


def seconds(width, seeds, points):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "study.toml").write_text(STUDY.format(width=width, seeds=seeds, points=points))
        command = [sys.executable, "-m", "xorjax", "sweep", f"{folder}/study.toml", "--out", f"{folder}/out"]
        start = time.perf_counter()
        uncached = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        subprocess.run(command, env=uncached, check=True, capture_output=True)
        return time.perf_counter() - start


if __name__ == "__main__":
    rounds = int(sys.argv[1]) if sys.argv[1:] else 3
    print("| Width, seeds | Seconds with 21 points | Time with 1,000 (range of the rounds) |\n" + "| --- " * 3 + "|")
    for width, seeds in CASES:
        pairs = [(seconds(width, seeds, 21), seconds(width, seeds, 1000)) for _ in range(rounds)]
        ratios = median_and_range([close / usual for usual, close in pairs])
        print(f"| {width}, {seeds} | {min(usual for usual, _ in pairs):.1f} | {ratios} |", flush=True)
