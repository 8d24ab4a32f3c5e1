"""Measures time and memory against the length of the input: for one gradient, and for a whole command.

Usage: python -m benchmarks.long_inputs. Run nothing else meanwhile.
"""

import tempfile
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from benchmarks.attention import cells
from benchmarks.processes import sweep
from xorjax.parts.attention import blockwise

ROUNDS = 5
LENGTHS = (256, 512, 1024, 2048, 4096)
STUDY = """
seeds = 2
task = {{ name = "first", min_length = {length}, length = {length}, train_size = 16, test_size = 4 }}
model = {{ kind = "decoder", layers = 2, d_model = 64, norm = "pre" }}
train = {{ steps = 2, batch_size = 4, warmup = 1 }}
"""


def gradient(cell, length):
    """The gradient on one example, as one vector. Also its seconds, and its bytes of working memory."""
    rng = np.random.default_rng(0)
    params = {name: np.float32(rng.normal(t.centre, 0.1, t.shape)) for name, t in cell.tensors.items()}
    module = cell.architecture.network({}).module
    tokens = rng.integers(4, module.vocabulary, length)
    function = jax.grad(lambda params, tokens: (module.apply({"params": params}, tokens) ** 2).mean())
    compiled, times = jax.jit(function).lower(params, tokens).compile(), []
    for _ in range(ROUNDS + 1):
        start = time.perf_counter()
        grads = jax.block_until_ready(compiled(params, tokens))
        times.append(time.perf_counter() - start)
    return ravel_pytree(grads)[0], min(times), compiled.memory_analysis().temp_size_in_bytes


def print_row(name, entries):
    print(f"| {name} | {' | '.join(entries)} |", flush=True)


def print_gradients(name, cell):
    grads, seconds, sizes = zip(*(gradient(cell, length) for length in LENGTHS), strict=True)
    print_row(
        name, (f"{1000 * own:,.0f} ms, {size / 2**20:,.0f} MiB" for own, size in zip(seconds, sizes, strict=True))
    )
    return grads


def peak_mebibytes(length):
    with tempfile.TemporaryDirectory() as folder:
        # A mark follows the input.
        Path(folder, "study.toml").write_text(STUDY.format(length=length - 1))
        return sweep(Path(folder, "study.toml")).mebibytes


if __name__ == "__main__":
    # A child's peak counts from its parent's size, so these come first.
    peaks = list(map(peak_mebibytes, LENGTHS))
    print(f"The gradient on one example: 2 layers of width 64, least of {ROUNDS} rounds, and XLA's count of memory\n")
    print_row("Tokens", (f"{length:,}" for length in LENGTHS))
    print_row("---", ["---"] * len(LENGTHS))
    softmax, *linear = cells(["softmax", "linear", "gated_linear"], 16, 1, 1, d_model=64)
    ours = print_gradients("`softmax`", softmax)
    with mock.patch.object(blockwise, "LONGEST_PLAIN", max(LENGTHS)):
        plain = print_gradients("`softmax` with all scores at once", softmax)
    differences = (np.abs(a - b).max() / np.abs(b).max() for a, b in zip(ours, plain, strict=True))
    print_row("Largest difference of the two, over the largest entry", (f"{own:.0e}" for own in differences))
    for cell in linear:
        print_gradients(f"`{cell.model.attention}`", cell)
    print_row("A whole sweep with `softmax`: peak resident MiB", (f"{peak:,.0f}" for peak in peaks))
