"""Times one cell of the XOR table on a CPU: in xorjax, in hand-written C, and in xorjax without LayerNorm.

Usage: python -m benchmarks.one_cell. Run nothing else meanwhile.
"""

import statistics
import tempfile
from pathlib import Path

from benchmarks.processes import CORES, HERE, side_by_side, sweep, timed
from benchmarks.ratios import median_and_range
from xorjax.engine.simd.kernel import this_cpu

ONE_CELL = ("scoring=featurewise", "d_k=4", "weights=true", "bias=true", "positional_encoding=true", "softmax=true")
ONE_CELL_RUNS = 65_536
ONE_CELL_ROUNDS = 9


def one_cell(layer_norm):
    settings = [word for setting in (*ONE_CELL, f"layer_norm={layer_norm}") for word in ("--set", setting)]
    timings, solved, *_ = sweep("--all", "--seeds", ONE_CELL_RUNS, *settings)
    return timings["runs"] / timings["train_seconds"], solved / timings["runs"]


def in_c():
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "xor_simd")
        flags = ("-O3", "-march=native", "-mprefer-vector-width=512", "-ffast-math", f"-DLANES={this_cpu().lanes}")
        timed("cc", *flags, HERE / "xor_simd.c", "-o", program, "-lm")
        runs = ONE_CELL_RUNS // CORES // 16 * 16
        outputs = side_by_side(CORES, program, runs)
    seconds, solved = zip(*(map(float, output.split()) for output in outputs), strict=True)
    return runs * CORES / max(seconds), sum(solved) / (runs * CORES)


def compare():
    ways = {
        "xorjax": lambda: one_cell("true"),
        "hand-written SIMD C": in_c,
        "xorjax without LayerNorm": lambda: one_cell("false"),
    }
    rounds = [[way() for way in ways.values()] for _ in range(ONE_CELL_ROUNDS)]
    ours = [results[0][0] for results in rounds]
    print(f"One cell (featurewise, d_k 4, every switch on), {ONE_CELL_RUNS:,} runs, median of {len(rounds)} rounds\n")
    print("| Way | Runs a second | xorjax's speed over it (range of the rounds) | Solved |\n" + "| --- " * 4 + "|")
    for name, results in zip(ways, zip(*rounds, strict=True), strict=True):
        speeds, solved = zip(*results, strict=True)
        ratios = [our / their for our, their in zip(ours, speeds, strict=True)]
        print(f"| {name} | {statistics.median(speeds):,.0f} | {median_and_range(ratios)} | {solved[0]:.1%} |")


if __name__ == "__main__":
    compare()
