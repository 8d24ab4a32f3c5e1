"""Times the XOR table and small Transformers on a GPU, TPU or CPU: in xorjax, in plain `jax.vmap` and in PyTorch.

Usage: python -m benchmarks.device [--device cpu|gpu|tpu] [--rounds N] [--only NAME...] [--no-torch-compile]. Run
nothing else meanwhile.
"""

import argparse

from benchmarks.best_product import best_products
from benchmarks.contest import COLUMNS, row, rows
from benchmarks.decoder import DecoderTraining
from benchmarks.machine import find_devices, versions, why_no_torch
from benchmarks.shapes import FORMULA, Shape
from benchmarks.transformer import Size, Transformer
from benchmarks.xor_table import XorTable

# Each decoder's shape, and the steps that each of its runs trains. They take about 6 s at twice PyTorch's speed.
DECODERS = {
    "mqar": (Shape(64, 2, 1, 64, 512, feed_forward=False, symbols=8192, pairs=4), 50),
    "softmax-16": (Shape(16, 2, 2, 64, 64), 600),
    "softmax-64": (Shape(64, 2, 4, 64, 64), 180),
    "softmax-128": (Shape(128, 4, 4, 64, 12), 170),
    "deltanet-16": (Shape(16, 2, 2, 64, 64, "gated_deltanet"), 270),
    "deltanet-32": (Shape(32, 2, 2, 128, 64, "gated_deltanet"), 100),
    "deltanet-64": (Shape(64, 2, 4, 128, 64, "gated_deltanet"), 44),
    "mamba2": (Shape(16, 2, 2, 256, 256, "mamba2", feed_forward=False, symbols=8192, pairs=16), 26),
}
NAMES = ("xor", "width-8", "width-32", "width-128", *DECODERS)
LEGEND = """\
Steps are counted over all the runs. The ratios are xorjax's speed over the peer's, with their range over the rounds.
xorjax's whole command includes the proofs, the checkpoints and the report, and a peer only trains.
A Transformer is (width, layers, heads, length, batch), then runs x steps. Its peers are timed for a few seconds.
All products are in full float32, and compile times are without a cache. `jax.vmap` has an equal share of the runs on
each {unit}, through `shard_map`. PyTorch has a process a {unit}, fused Adam and the fastest of its set-ups. It is eager
unless its notes say otherwise."""


def contests(devices, may_compile):
    """The contests under each name. An accelerator needs far more runs than a core to be busy."""
    if devices.platform == "cpu":
        seeds = [64]
        sizes = [
            Size(8, 1, 2, 8, 16, runs_per_device=32, steps=2000),
            Size(32, 2, 4, 32, 32, runs_per_device=16, steps=200),
            Size(32, 2, 4, 32, 32, runs_per_device=2, steps=400),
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
    if devices.platform == "cpu":
        for name, (shape, steps) in DECODERS.items():
            yield name, DecoderTraining(name, devices, shape, steps, may_compile)


def measure_cores(devices):
    """Prints what one core can do, and gives the operations a second of all the cores at that speed."""
    speeds = best_products()
    each = ", ".join(f"{speed / 1e9:.0f} in {library}" for library, speed in speeds.items())
    print(f"A large float32 product on one core, in GFLOP/s: {each}.")
    print('"Of the best product" is the useful operations a second on each core, as a share of the best of those.')
    print(FORMULA, end="\n\n")
    return devices.count * max(speeds.values())


def compare(platform, rounds, names, may_compile):
    devices = find_devices(platform)
    chosen = [(name, contest) for name, contest in contests(devices, may_compile) if not names or name in names]
    if missing := set(names) - {name for name, _ in chosen}:
        raise SystemExit(f"A {devices.platform.upper()} has no row for {', '.join(sorted(missing))}.")
    no_torch = why_no_torch(devices)
    print(f"## {devices}\n")
    print(f"{versions()}. Medians of {rounds} round{'s' * (rounds > 1)}.\n")
    print(LEGEND.format(unit=devices.unit), end="\n\n")
    most_operations = measure_cores(devices) if devices.platform == "cpu" else None
    print(row(*COLUMNS))
    print(row(*["---"] * len(COLUMNS)), flush=True)
    for _, contest in chosen:
        print(*rows(contest, rounds, no_torch, most_operations), sep="\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "gpu", "tpu"), help="default: the best that JAX finds")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=(), help="default: all that the device has")
    parser.add_argument("--no-torch-compile", action="store_true", help="keep PyTorch eager, for a quick run")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    compare(options.device, options.rounds, options.only, may_compile=not options.no_torch_compile)
