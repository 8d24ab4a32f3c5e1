"""Measures each mixer against the length: the time and memory of a gradient, and the time to decode a token.

Usage: python -m benchmarks.mixers. Run nothing else meanwhile.
"""

import dataclasses
import time

import jax
import numpy as np

from benchmarks.long_inputs import LENGTHS, gradient, print_row
from xorjax.runner.options import load_study
from xorjax.tasks.encoding import FIRST_TOKEN
from xorjax.training.decoding import decode

ROUNDS = 9
ENDS = LENGTHS[0], LENGTHS[-1]


def leaky_sum(x, param, scan):
    written = x @ param("w", (x.shape[1], x.shape[1]), spread=x.shape[1] ** -0.5)
    return scan(lambda state, token: (0.9 * state + token,) * 2, np.zeros(x.shape[1], np.float32), written)


MIXERS = [
    "gated_deltanet",
    "deltaproduct",
    "kda",
    "gla",
    "mamba2",
    "mlstm",
    "lstm",
    "gated_conv",
    leaky_sum,
    "attention",
]


def seconds_a_token(cell):
    """Decodes to each of the two lengths, by turns. The prompt fills the sequence, so decoding cannot end early."""
    rng = np.random.default_rng(0)
    params = {name: np.float32(rng.normal(t.centre, 0.1, t.shape)) for name, t in cell.tensors.items()}
    network, params = cell.architecture.network({}), jax.device_put(params)
    decoded = jax.jit(lambda params, prompt: decode(dataclasses.replace(network, params=params), None, prompt, 1, 0))

    def seconds(length):
        start = time.perf_counter()
        decoded(params, np.full(length, FIRST_TOKEN, np.int32)).block_until_ready()
        return (time.perf_counter() - start) / length

    return np.min([list(map(seconds, ENDS)) for _ in range(ROUNDS + 1)], axis=0)


if __name__ == "__main__":
    model = {"kind": "decoder", "layers": 2, "d_model": 64, "norm": "pre", "positions": "none"}
    study = {"task": {"name": "copy", "train_size": 8, "test_size": 2}, "model": model, "grid": {"mixer": MIXERS}}
    growths = [f"{what}, {ENDS[1]:,} over {ENDS[0]}" for what in ("Time", "Memory")]
    titles = [*(f"{length:,} tokens" for length in LENGTHS[::2]), *growths, *(f"A token of {n:,}" for n in ENDS)]
    print_row("Mixer", titles)
    print_row("---", ["---"] * len(titles))
    for cell in load_study(study, None).cells:
        _, seconds, sizes = zip(*(gradient(cell, length) for length in LENGTHS[::2]), strict=True)
        each = [f"{1000 * own:,.0f} ms, {size / 2**20:,.0f} MiB" for own, size in zip(seconds, sizes, strict=True)]
        ratios = [f"{values[-1] / values[0]:.0f}x" for values in (seconds, sizes)]
        print_row(f"`{cell.model.mixer}`", [*each, *ratios, *(f"{1e6 * own:.0f} µs" for own in seconds_a_token(cell))])
