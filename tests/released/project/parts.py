"""A task, and a plug-in of every kind."""

import jax
import jax.numpy as jnp
import optax


def count_zeros(rng, length=6, symbols=2):
    tokens = [rng.randrange(symbols) for _ in range(length)]
    return tokens, min(tokens.count(0), 3)


def tempered(scores, v, visible, param, heat=1.0):
    scores = scores * param("gain", len(v), init=heat)[:, None, None]
    return jax.nn.softmax(jnp.where(visible[None], scores, -1e30)) @ v


def decay(q, param, rate=0.1):
    at = jnp.arange(q.shape[1])
    return -param("slope", init=rate) * jnp.abs(at[:, None] - at[None])


def table(x, at, param, max_length):
    return x + param("rows", (max_length, x.shape[1]), spread=0.5)[at]


def dynamic_tanh(x, param):
    return jnp.tanh(x * param("alpha", init=0.5))


def leaky(x, slope=0.1):
    return jax.nn.leaky_relu(x, slope)


def leaky_sum(x, param, scan, keep=0.9):
    written = x @ param("w", (x.shape[1], x.shape[1]), jax.nn.initializers.normal(0.3))
    return scan(lambda state, token: (keep * state + token,) * 2, jnp.zeros(x.shape[1]), written)


def momentum(learning_rate):
    return optax.sgd(30 * learning_rate, 0.9)


def confidence(logits):
    return jax.nn.softmax(logits).max(-1)
