"""Times a training step with ASCender's terms against the plain model's.

Usage: python -m benchmarks.ascender_step. Run nothing else meanwhile.
"""

import statistics

from xorjax.analyses.tables import step_flops
from xorjax.engine.devices import find_hardware
from xorjax.engine.step_cost import step_seconds
from xorjax.runner.options import load_study

ROUNDS = 5
STUDY = {
    "task": {"name": "reverse", "length": 64, "train_size": 1000, "test_size": 8},
    "model": {"kind": "encoder", "d_model": 32, "layers": 2, "heads": 4, "d_ff": 128, "logit_bias": "ascender"},
    "train": {"batch_size": 16},
    "case": [{"name": "plain", "logit_bias": "none"}, {"name": "all three terms, k-NN"}],
}

if __name__ == "__main__":
    hardware, variants = find_hardware(), load_study(STUDY, None).variants
    rounds = [[step_seconds(variant.cell, hardware) for variant in variants] for _ in range(ROUNDS)]
    print(f"One run on each of {hardware.description}, median of {ROUNDS} rounds\n")
    print("| Model | Step, ms | Against plain (each round) | MFLOP |\n" + "| --- " * 4 + "|")
    for i, variant in enumerate(variants):
        seconds, ratios = statistics.median(times[i] for times in rounds), [times[i] / times[0] for times in rounds]
        each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        cells = (
            f"{1000 * seconds:.1f} | {statistics.median(ratios):.2f}x ({each}) | {step_flops(variant.cell) / 1e6:.0f}"
        )
        print(f"| {variant.labels['case']} | {cells} |")
