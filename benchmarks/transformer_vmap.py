"""The benchmark's encoder as a competent Flax and Optax user writes it: jit(vmap(scan of steps)).

Usage: python -m benchmarks.transformer_vmap PLATFORM WIDTH LAYERS HEADS LENGTH BATCH RUNS STEPS SECONDS. Each call
trains STEPS steps. Prints the seconds of compiling and the steps a second over all the runs, as JSON.
"""

import json
import sys
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.jax_peer import compiled, keys_over, set_up
from benchmarks.transformer import SYMBOLS

ADAM = optax.adam(1e-3)


def sinusoids(length, width):
    angles = np.outer(np.arange(length), 10_000 ** (-np.arange(0, width, 2) / width))
    return np.stack([np.sin(angles), np.cos(angles)], -1).reshape(length, width).astype(np.float32)


class Encoder(nn.Module):
    width: int
    layers: int
    heads: int

    @nn.compact
    def __call__(self, tokens):
        batch, length = tokens.shape
        embedding = nn.Embed(SYMBOLS, self.width)
        x = embedding(tokens) * self.width**0.5 + sinusoids(length, self.width)
        for _ in range(self.layers):
            qkv = nn.Dense(3 * self.width)(x).reshape(batch, length, 3, self.heads, -1)
            mixed = nn.dot_product_attention(*jnp.unstack(qkv, axis=2))
            x = nn.LayerNorm()(x + nn.Dense(self.width)(mixed.reshape(x.shape)))
            hidden = nn.relu(nn.Dense(4 * self.width)(x))
            x = nn.LayerNorm()(x + nn.Dense(self.width)(hidden))
        return embedding.attend(x)


def training(model, length, batch, steps):
    """Two functions of one run: one makes its state from a key, and the other trains that state for `steps` steps."""
    data = jnp.asarray(np.random.default_rng(0).integers(SYMBOLS, size=(20_000, length), dtype=np.int32))

    def start(key):
        key, for_weights = jax.random.split(key)
        params = model.init(for_weights, data[:batch])
        return params, ADAM.init(params), key

    def loss(params, tokens):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, tokens), tokens[:, ::-1]).mean()

    def step(state, _):
        params, moments, key = state
        key, for_batch = jax.random.split(key)
        tokens = data[jax.random.randint(for_batch, (batch,), 0, len(data))]
        updates, moments = ADAM.update(jax.grad(loss)(params, tokens), moments)
        return (optax.apply_updates(params, updates), moments, key), None

    def advance(state):
        return jax.lax.scan(step, state, length=steps)[0]

    return start, advance


def main(platform, width, layers, heads, length, batch, runs, steps, seconds):
    mesh = set_up(platform)
    keys = keys_over(mesh, runs)
    start, advance = training(Encoder(width, layers, heads), length, batch, steps)

    began = time.perf_counter()
    state = compiled(jax.vmap(start), mesh, keys)(keys)
    advance_all = compiled(jax.vmap(advance), mesh, state, is_donated=True)
    compiling = time.perf_counter() - began

    state = jax.block_until_ready(advance_all(state))
    began, calls = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        state = jax.block_until_ready(advance_all(state))
        calls += 1
    print(json.dumps([compiling, calls * steps * runs / (time.perf_counter() - began)]))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
