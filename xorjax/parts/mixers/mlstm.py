"""The mLSTM. This file is written as a plug-in is, so a copy of it can start a mixer of your own."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import normal

from xorjax.recurrence import linear_recurrence

GATE_CAP = 15.0


def mlstm(x: Array, heads: int, d_k: int, d_v: int, layers: int, param: Any, scan: Any, tap: Any, show: Any) -> Array:
    """The mLSTM (Beck et al. 2024), in the layer of xLSTM 7B.

    With a sigmoid f and an exponential i, it keeps S <- f S + i k v^T and n <- f n + i k, and reads
    S^T q / max(|n . q|, 1). The result is normalised, gated and projected back.
    """
    tokens, d_model = x.shape
    small = normal((2 / (5 * d_model)) ** 0.5)

    def projected(name: str, width: int, init: Any) -> Array:
        return (x @ param(name, (d_model, heads * width), init)).reshape(tokens, heads, width).swapaxes(0, 1)

    def gate_logits(name: str, bias: Any) -> Array:
        logits = projected(name, 1, 0.0)[..., 0] + param(f"{name}_bias", heads, bias)[:, None]
        return GATE_CAP * jnp.tanh(logits / GATE_CAP)

    q, k, v = (tap(name, projected(name, width, small)) for name, width in (("q", d_k), ("k", d_k), ("v", d_v)))
    log_forget = jax.nn.log_sigmoid(gate_logits("forget_gate", lambda key, shape: jnp.linspace(3, 6, heads)))
    log_forget = tap("log_decay", log_forget[..., None])[..., 0]
    log_input = tap("log_beta", gate_logits("write_gate", -10.0))

    # S and n are kept divided by e^m, where m is the logarithm of the largest weight that a token has in them.
    m_before, m = jax.lax.stop_gradient(_running_maximum(scan, log_forget, log_input))
    log_decay, beta = (log_forget + (m_before - m))[..., None], jnp.exp(log_input - m)

    def mix(v: Array) -> Array:
        # One more value, which is always 1, collects n.
        with_ones = jnp.concatenate([v, jnp.ones_like(v[..., :1])], -1)
        sums = linear_recurrence(scan, q * d_k**-0.5, k, with_ones, log_decay, beta)
        return sums[..., :-1] / jnp.maximum(jnp.abs(sums[..., -1:]), jnp.exp(-m)[..., None])

    # Where each token's value marks that token, what a query reads is the weight of each.
    show("weights", lambda: mix(jnp.tile(jnp.eye(tokens)[None], (heads, 1, 1))))
    y = mix(v)
    y = (y - y.mean(-1, keepdims=True)) * jax.lax.rsqrt(y.var(-1, keepdims=True) + 1e-6)
    y *= param("gain", heads * d_v, init=1.0).reshape(heads, 1, d_v)
    y *= tap("read_gate", jax.nn.sigmoid(projected("read_gate", d_v, 0.0)))
    y = tap("heads", y).swapaxes(0, 1).reshape(tokens, -1)
    return y @ param("o", (heads * d_v, d_model), normal(2 / layers / d_model**0.5))


def _running_maximum(scan: Any, log_forget: Array, log_input: Array) -> tuple[Array, Array]:
    """Gives m before each token and after it, where m <- max(log f + m, log i) starts at 0."""

    def step(before: Array, gates: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        after = jnp.maximum(gates[0] + before, gates[1])
        return after, (before, after)

    def parallel(gates: tuple[Array, Array]) -> tuple[Array, Array]:
        forgotten = gates[0].cumsum(0)
        after = forgotten + jax.lax.cummax(gates[1] - forgotten).clip(0)
        return jnp.pad(after[:-1], ((1, 0), (0, 0))), after

    start = jnp.zeros(len(log_input), log_input.dtype)
    before, after = scan(step, start, (log_forget.T, log_input.T), parallel=parallel, name="maximum")
    return before.T, after.T
