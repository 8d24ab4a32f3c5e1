"""The built-in alternatives to softmax attention. They are written as plug-ins are, so users can copy this file."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from xorjax.recurrence import Scan, linear_recurrence

Dropout = Callable[[Array], Array]
Param = Callable[..., Array]

LEAST_LOG_GATE = -5.0


def sigmoid(scores: Array, v: Array, visible: Array, dropout: Dropout) -> Array:
    """Sigmoid attention (Ramapuram et al. 2024): weighs each key by sigmoid(s - ln n), where the query sees n keys."""
    seen = visible.sum(-1).clip(1)[None, :, None]
    weights = jnp.where(visible[None], jax.nn.sigmoid(scores - jnp.log(seen)), 0)
    return dropout(weights) @ v


def relu(scores: Array, v: Array, visible: Array, dropout: Dropout) -> Array:
    """ReLU attention (Wortsman et al. 2023): weighs each key by max(0, s) / n, where the query sees n keys."""
    seen = visible.sum(-1).clip(1)[None, :, None]
    weights = jnp.where(visible[None], jax.nn.relu(scores) / seen, 0)
    return dropout(weights) @ v


def softpick(scores: Array, v: Array, visible: Array, dropout: Dropout) -> Array:
    """Softpick (Zuhri et al. 2025): weighs each key by max(0, e^s - 1) / (the sum of |e^s - 1| + 1e-8)."""
    # A hidden key scores 0, for which e^s - 1 is 0 too.
    scores = jnp.where(visible[None], scores, 0)
    # Both sides of the fraction are divided by e^top, so that neither overflows.
    top = jax.lax.stop_gradient(scores.max(-1, keepdims=True).clip(0))
    one = jnp.exp(-top)
    excess = jnp.where(visible[None], jnp.exp(scores - top) - one, 0)
    weights = jax.nn.relu(excess) / (jnp.abs(excess).sum(-1, keepdims=True) + 1e-8 * one)
    return dropout(weights) @ v


def differential(
    half_scores: Array,
    q: Array,
    v: Array,
    visible: Array,
    layer: int,
    sink: Array,
    dropout: Dropout,
    param: Param,
    show: Callable[[str, Array], None],
) -> Array:
    """Differential attention (Ye et al. 2024): subtracts a learnt multiple of one softmax from another."""
    first, second = (_softmax(scores, visible, sink) for scores in half_scores)
    # The paper draws these with a standard deviation of 0.1.
    a, b, c, d = (param(f"lambda_{name}", q.shape[2] // 2, spread=0.1 * 3**0.5) for name in "abcd")
    start = 0.8 - 0.6 * math.exp(-0.3 * layer)
    weights = first - (jnp.exp(a @ b) - jnp.exp(c @ d) + start) * second
    show("weights", weights)
    return _head_norm(dropout(weights) @ v, param) * (1 - start)


def linear(q: Array, k: Array, v: Array, real: Array, causal: bool, scan: Scan) -> Array:
    """Linear attention (Katharopoulos et al. 2020): weighs each key by phi(q) . phi(k) over the sum of those."""
    q, k = _phi(q), _phi(k) * real[None, :, None]
    # One more value, which is always 1, collects the sum of the weights.
    v = jnp.concatenate([v, jnp.ones_like(v[..., :1])], -1)
    sums = linear_recurrence(scan, q, k, v) if causal else q @ (k.mT @ v)
    return sums[..., :-1] / jnp.maximum(sums[..., -1:], 1e-12)


def gated_linear(x: Array, q: Array, k: Array, v: Array, causal: bool, param: Param, scan: Scan) -> Array:
    """Gated linear attention (Yang et al. 2024).

    It reads y_t = q_t S_t from S_t = diag(alpha_t) S_(t-1) + k_t^T v_t, with alpha_t = sigmoid(x_t W)^(1/16).
    """
    if not causal:
        raise ValueError("its state runs forward in time, so it needs kind = 'decoder'")
    (heads, tokens, d_k), d_model = q.shape, x.shape[1]
    w = param("decay", (d_model, heads * d_k), spread=(6 / (d_model + heads * d_k)) ** 0.5)
    log_gates = jnp.maximum(jax.nn.log_sigmoid(x @ w) / 16, LEAST_LOG_GATE)
    log_gates = log_gates.reshape(tokens, heads, d_k).swapaxes(0, 1)
    return _head_norm(linear_recurrence(scan, q, k, v, log_gates), param)


def _softmax(scores: Array, visible: Array, sink: Array) -> Array:
    """Normalises the visible scores together with each head's sink, which is -inf where the model has none."""
    scores = jnp.where(visible[None], scores, -1e30)
    top = jax.lax.stop_gradient(jnp.maximum(scores.max(-1, keepdims=True), sink[:, None, None]))
    powers = jnp.exp(scores - top)
    return powers / (powers.sum(-1, keepdims=True) + jnp.exp(sink[:, None, None] - top))


def _head_norm(mixed: Array, param: Param) -> Array:
    """Applies RMSNorm to each head's result. The heads share one gain."""
    normalised = mixed * jax.lax.rsqrt((mixed**2).mean(-1, keepdims=True) + 1e-5)
    return normalised * param("gain", mixed.shape[2], init=1.0)[None, None]


def _phi(x: Array) -> Array:
    """Computes elu(x) + 1 in such a way that it does not round to 0 for an x far below zero."""
    return jnp.where(x > 0, x + 1, jnp.exp(jnp.where(x > 0, 0, x)))
