"""Times the XOR table and small Transformers on a GPU, TPU or CPU: in xorjax, in plain `jax.vmap` and in PyTorch.

Usage: python -m benchmarks.device [--device cpu|gpu|tpu] [--rounds N] [--only NAME...]. Run nothing else meanwhile.
"""

import argparse

from benchmarks.contest import COLUMNS, row, rows
from benchmarks.machine import find_devices, versions, why_no_torch
from benchmarks.transformer import Size, Transformer
from benchmarks.xor_table import XorTable

NAMES = ("xor", "width-8", "width-32", "width-128")
LEGEND = """\
Steps are counted over all the runs. The ratios are xorjax's speed over the peer's, with their range over the rounds.
xorjax's whole command includes the proofs, the checkpoints and the report, and a peer only trains.
A Transformer is (width, layers, heads, length, batch), then runs x steps. Its peers are timed for a few seconds.
All products are in full float32, and no compilation is cached. `jax.vmap` has an equal share of the runs on each
{unit}, through `shard_map`. PyTorch is eager, with a process a {unit}, fused Adam and the fastest of its set-ups."""


def contests(devices):
    """The contests under each name. An accelerator needs far more runs than a core to be busy."""
    if devices.platform == "cpu":
        seeds = [64]
        sizes = [
            Size(8, 1, 2, 8, 16, runs_per_device=32, steps=2000),
            Size(32, 2, 4, 32, 32, runs_per_device=16, steps=200),
            Size(32, 2, 4, 32, 32, runs_per_device=2, steps=400),
            Size(128, 4, 4, 64, 12, runs_per_device=1, steps=120),
        ]
    else:
        seeds = [64, 1024]
        sizes = [
            Size(8, 1, 2, 8, 16, runs_per_device=1024, steps=2000),
            Size(32, 2, 4, 32, 32, runs_per_device=128, steps=400),
            Size(128, 4, 4, 64, 12, runs_per_device=16, steps=400),
        ]
    for count in seeds:
        yield "xor", XorTable(devices, count)
    for size in sizes:
        yield f"width-{size.width}", Transformer(devices, size)


def compare(platform, rounds, names):
    devices = find_devices(platform)
    no_torch = why_no_torch(devices)
    print(f"## {devices}\n")
    print(f"{versions()}. Medians of {rounds} round{'s' * (rounds > 1)}.\n")
    print(LEGEND.format(unit=devices.unit), end="\n\n")
    print(row(*COLUMNS))
    print(row(*["---"] * len(COLUMNS)), flush=True)
    for name, contest in contests(devices):
        if name in names:
            print(*rows(contest, rounds, no_torch), sep="\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "gpu", "tpu"), help="default: the best that JAX finds")
    parser.add_argument("--rounds", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    compare(options.device, options.rounds, options.only)
