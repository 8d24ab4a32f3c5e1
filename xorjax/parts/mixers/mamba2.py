"""Mamba-2. This file is written as a plug-in is, so a copy of it can start a mixer of your own."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import Field

from xorjax.recurrence import causal_conv, linear_recurrence

Size = Annotated[int, Field(ge=1, le=65_536)]
TAPS = 4


def mamba2(
    x: Array,
    layers: int,
    param: Any,
    scan: Any,
    tap: Any,
    show: Any,
    d_state: Size = 16,
    head_size: Size | None = None,
    expand: Size = 2,
) -> Array:
    """Mamba-2 (Dao and Gu 2024): S <- exp(-A dt) S + dt B v^T and y = S^T C + D v, where the heads share B and C."""
    tokens, d_model = x.shape
    width = expand * d_model
    head_size = head_size or max(size for size in range(1, 17) if width % size == 0)
    if width % head_size:
        raise ValueError(f"head_size = {head_size} does not divide expand x d_model = {width}")
    heads, conv_width = width // head_size, width + 2 * d_state

    def in_heads(y: Array) -> Array:
        return y.reshape(tokens, heads, -1).swapaxes(0, 1)

    def joined(y: Array) -> Array:
        return y.swapaxes(0, 1).reshape(tokens, width)

    projected = x @ param("in", (d_model, width + conv_width + heads), spread=d_model**-0.5)
    z, to_convolve, dt = jnp.split(projected, [width, width + conv_width], 1)
    convolved = causal_conv(scan, to_convolve, param("conv", (TAPS, conv_width), spread=TAPS**-0.5))
    convolved = jax.nn.silu(convolved + param("conv_bias", conv_width, spread=TAPS**-0.5)[None])
    v, b, c = jnp.split(convolved, [width, width + d_state], 1)
    q, k, v = tap("q", c[None]), tap("k", b[None]), tap("v", in_heads(v))

    dt = jax.nn.softplus(dt.T + param("dt_bias", heads, init=_offset_of_step, decays=False)[:, None])
    rate = jnp.exp(param("A_log", heads, init=_log_of_rate, decays=False))
    log_decay, beta = tap("log_decay", -(rate[:, None] * dt)[..., None]), tap("beta", dt)
    skip = param("D", heads, init=1.0, decays=False)[:, None, None]

    def mix(v: Array) -> Array:
        return linear_recurrence(scan, q, k, v, log_decay, beta) + skip * v

    # Where each token's value marks that token, what a query reads is the weight of each.
    show("weights", lambda: mix(jnp.tile(jnp.eye(tokens)[None], (heads, 1, 1))))
    y = joined(mix(v) * tap("read_gate", jax.nn.silu(in_heads(z))))
    y *= jax.lax.rsqrt((y * y).mean(1, keepdims=True) + 1e-5) * param("gain", width, init=1.0)[None]
    return joined(tap("heads", in_heads(y))) @ param("o", (width, d_model), spread=(width * layers) ** -0.5)


def _log_of_rate(key: Array, shape: tuple[int, ...]) -> Array:
    """Draws a rate that is uniform from 1 to 16."""
    return jnp.log(1 + 15 * jax.random.uniform(key, shape))


def _offset_of_step(key: Array, shape: tuple[int, ...]) -> Array:
    """Draws an offset whose softplus is log-uniform from 0.001 to 0.1."""
    return jnp.log(jnp.expm1(0.001 * 100 ** jax.random.uniform(key, shape)))
