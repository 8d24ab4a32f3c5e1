"""Times a training step with ASCender's terms against the plain model's.

Usage: python -m benchmarks.ascender_step. Run nothing else meanwhile.
"""

import statistics

from xorjax.engine.devices import find_hardware
from xorjax.engine.running import step_seconds_alone
from xorjax.runner.options import load_study
from xorjax.training.cost import step_flops
from xorjax.training.planning import make_group

ROUNDS = 5
STUDY = {
    "task": {"name": "reverse", "length": 64, "train_size": 1000, "test_size": 8},
    "model": {"kind": "encoder", "d_model": 32, "layers": 2, "heads": 4, "d_ff": 128, "logit_bias": "ascender"},
    "train": {"batch_size": 16},
    "case": [{"name": "plain", "logit_bias": "none"}, {"name": "all three terms, k-NN"}],
}

if __name__ == "__main__":
    hardware, variants = find_hardware(), load_study(STUDY, None).variants
    groups = [(make_group([variant.cell], hardware.platform), variant.cell) for variant in variants]
    rounds = [[step_seconds_alone(*group, hardware) for group in groups] for _ in range(ROUNDS)]
    print(f"One run on each of {hardware.description}, median of {ROUNDS} rounds\n")
    print("| Model | Step, ms | Against plain (each round) | MFLOP |\n" + "| --- " * 4 + "|")
    for i, variant in enumerate(variants):
        seconds, ratios = statistics.median(times[i] for times in rounds), [times[i] / times[0] for times in rounds]
        each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        flops = step_flops(make_group([variant.cell]), variant.cell)
        cells = f"{1000 * seconds:.1f} | {statistics.median(ratios):.2f}x ({each}) | {flops / 1e6:.0f}"
        print(f"| {variant.labels['case']} | {cells} |")
