"""A plug-in of every kind, each with a parameter or an option."""

import flax.linen as nn
import jax
import jax.numpy as jnp


def tempered(scores, v, visible, param, dropout, heat=1.0):
    scores = scores * param("gain", len(v), init=heat)[:, None, None]
    return dropout(jax.nn.softmax(jnp.where(visible[None], scores, -1e30))) @ v


def table(x, at, param, max_length):
    return x + param("rows", (max_length, x.shape[1]), spread=0.5)[at]


def stretched(q, k, at, stretch=0.1):
    return q * (1 + stretch * at)[None, :, None], k


def dynamic_tanh(x, param, alpha=0.5):
    return jnp.tanh(x * param("alpha", init=alpha)) * param("gain", x.shape[1], init=1.0)[None]


def leaky_gate(x, gate, show, slope=0.1):
    show("alike", x @ x.T)
    return x * jax.nn.leaky_relu(gate, slope)


def leaky_sum(x, param, scan, keep=0.9):
    width = x.shape[1]
    written = x @ param("w", (width, width), spread=width**-0.5)
    return scan(lambda state, token: (keep * state + token,) * 2, jnp.zeros(width), written)


def shifted_sum(x, param, scan, share=1.0):
    return leaky_sum(x + share * jnp.pad(x[:-1], ((1, 0), (0, 0))), param, scan)


def running_mean(x, real, causal, layer, param, show):
    seen = real[None] & (jnp.tri(len(x), dtype=bool) | (not causal))
    weights = seen / seen.sum(1, keepdims=True).clip(1)
    show("weights", weights)
    return weights @ x * param("scales", (2, x.shape[1]), init=1.0)[layer % 2][None]


def both_ways(x, causal, scan):
    def step(state, token):
        return (0.5 * state + token,) * 2

    return sum(scan(step, jnp.zeros_like(x[0]), x, reverse=reverse) for reverse in {False, not causal})


class GatedSum(nn.Module):
    heads: int
    sharpness: float = 1.0

    @nn.compact
    def __call__(self, x, scan):
        gates = nn.sigmoid(self.sharpness * nn.Dense(self.heads, bias_init=nn.initializers.constant(2.0))(x))
        values = nn.LayerNorm()(x).reshape(len(x), self.heads, -1)
        start = self.param("start", nn.initializers.ones, values.shape[1:])
        sums = scan(lambda state, token: (token[0][:, None] * state + token[1],) * 2, start, (gates, values))
        return nn.Dense(x.shape[1], use_bias=False)(sums.reshape(x.shape))


def margin(logits, targets):
    return jnp.take_along_axis(logits, targets[:, None], 1)[:, 0] - logits.max(1)
