"""The LSTM. This file is written as a plug-in is, so a copy of it can start a mixer of your own."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import lecun_normal, orthogonal


def lstm(x: Array, param: Any, scan: Any) -> Array:
    """The LSTM (Hochreiter and Schmidhuber 1997), as Flax's `LSTMCell` of `d_model` features computes and starts it."""
    width = x.shape[1]
    from_input = param("in", (width, 4 * width), lecun_normal())
    from_hidden = param("hidden", (width, 4 * width), _orthogonal_for_each_gate)

    def step(state: dict[str, Array], token: Array) -> tuple[dict[str, Array], Array]:
        write, forget, value, read = jnp.split(token + state["hidden"] @ from_hidden, 4)
        cell = jax.nn.sigmoid(forget) * state["cell"] + jax.nn.sigmoid(write) * jnp.tanh(value)
        hidden = jax.nn.sigmoid(read) * jnp.tanh(cell)
        return {"cell": cell, "hidden": hidden}, hidden

    start = {"cell": jnp.zeros_like(x[0]), "hidden": jnp.zeros_like(x[0])}
    return scan(step, start, x @ from_input + param("bias", 4 * width)[None])


def _orthogonal_for_each_gate(key: Array, shape: tuple[int, ...]) -> Array:
    return jnp.concatenate([orthogonal()(key, (shape[0], shape[0])) for key in jax.random.split(key, 4)], 1)
