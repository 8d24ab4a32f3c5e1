"""One recurrent mixer whose parts are switches. DeltaNet, Gated DeltaNet, DeltaProduct, KDA and GLA are settings of it.

Where the cells of a group differ in a switch, it arrives as a traced flag, or as a `Choice` among its values.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from xorjax.core.config import TRACED
from xorjax.parts import as_choice, choose, may_be_on, switch
from xorjax.parts.token_wise import rms_norm
from xorjax.plugins.finding import Switch
from xorjax.recurrence import causal_conv, linear_recurrence

Param = Callable[..., Array]
_READ_GATES = {"silu": jax.nn.silu, "sigmoid": jax.nn.sigmoid}


def recurrent(
    x: Array,
    heads: int,
    d_k: int,
    d_v: int,
    param: Param,
    scan: Any,
    tap: Any,
    show: Any,
    decay: Annotated[Literal["none", "fixed", "scalar", "vector", "sigmoid"], TRACED] = "scalar",
    erase: Switch = True,
    write_gate: Switch = True,
    negative_eigenvalues: Switch = False,
    unit_keys: Switch = True,
    read_gate: Annotated[Literal["none", "silu", "sigmoid"], TRACED] = "silu",
    qkv_conv: Annotated[int, TRACED, Field(ge=0, le=64)] = 4,
    reflections: Annotated[int, Field(ge=1, le=16)] = 1,
) -> Array:
    """Gated DeltaNet (Yang et al. 2025), of which each part can be taken out or changed.

    Each head's state decays, S <- diag(alpha) S, and is written to, S <- S + beta k (v - erase S^T k)^T. Its result
    S^T q / sqrt(d_k) is normalised, gated and projected back.
    """
    writes = (reflections,) if reflections > 1 else ()

    def convolved(name: str, *shape: int) -> Array:
        y = _projected(x, param, name, heads * math.prod(shape))
        return _in_heads(jax.nn.silu(_short_convolution(y, param, scan, name, qkv_conv)), heads, *shape)

    q = tap("q", switch(unit_keys, _unit_length, convolved("q", d_k)))
    k = tap("k", switch(unit_keys, _unit_length, convolved("k", *writes, d_k)))
    v = tap("v", convolved("v", *writes, d_v))

    log_decay = _log_decay(x, param, heads, d_k, decay)
    log_decay = None if log_decay is None else tap("log_decay", log_decay)

    def write_strength(x: Array) -> Array:
        return jax.nn.sigmoid(_in_heads(_projected(x, param, "write_gate", heads * reflections), heads, *writes))

    beta = switch(write_gate, write_strength, x, otherwise=jnp.ones(v.shape[:-1], x.dtype))
    beta = tap("beta", switch(negative_eigenvalues & erase, lambda beta: 2 * beta, beta))

    mix = partial(linear_recurrence, scan, q * d_k**-0.5, k, log_decay=log_decay, beta=beta, erase=erase)
    # Where each token's value marks that token, what a query reads is the weight of each.
    marks = (1, len(x), *[1] * len(writes), len(x))
    show("weights", lambda: mix(jnp.eye(len(x)).reshape(marks) * jnp.ones_like(v[..., :1])))
    y = rms_norm(mix(v)) * param("gain", d_v, init=1.0)[None, None]

    if as_choice(read_gate).keys() != {"none"}:
        gate = _in_heads(_projected(x, param, "read_gate", heads * d_v), heads, d_v)
        y *= tap(
            "read_gate", choose(as_choice(read_gate), lambda name, z: _READ_GATES.get(name, jnp.ones_like)(z), gate)
        )
    return _projected(tap("heads", y).swapaxes(0, 1).reshape(len(x), -1), param, "o", x.shape[1])


def _projected(x: Array, param: Param, name: str, width: int) -> Array:
    """Applies a matrix that starts as PyTorch's linear layers do."""
    return x @ param(name, (x.shape[1], width), spread=x.shape[1] ** -0.5)


def _in_heads(y: Array, heads: int, *shape: int) -> Array:
    return y.reshape(len(y), heads, *shape).swapaxes(0, 1)


def _unit_length(x: Array) -> Array:
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)


def _short_convolution(y: Array, param: Param, scan: Any, name: str, qkv_conv: Any) -> Array:
    """Convolves with the most taps that any cell has. The filter of a cell with fewer ends in zeros."""
    choice = as_choice(qkv_conv)
    if not (taps := max(map(int, choice))):
        return y
    weights = param(f"{name}_conv", (taps, y.shape[1]), spread=taps**-0.5)
    if may_be_on(is_off := choice.get("0", False)):
        weights = jnp.where(is_off, np.eye(taps, 1, dtype=np.float32), weights)
    return causal_conv(scan, y, weights, f"{name}_conv_state")


def _log_decay(x: Array, param: Param, heads: int, d_k: int, decay: Any) -> Array | None:
    """Gives the logarithm of alpha, for each head and token, and for each feature of the keys if those differ."""
    choice = as_choice(decay)
    if choice.keys() == {"none"}:
        return None

    def log_decay(name: str, x: Array) -> Array:
        width = d_k if name in ("vector", "sigmoid") else 1
        if name in ("none", "fixed"):
            lost = 2.0 ** (-5 - np.arange(heads)) if name == "fixed" else np.zeros(heads)
            return jnp.broadcast_to(np.log1p(-lost).astype(x.dtype)[:, None, None], (heads, len(x), 1))
        logits = _in_heads(_projected(x, param, f"{name}_decay", heads * width), heads, width)
        if name == "sigmoid":
            return jax.nn.log_sigmoid(logits) / 16
        rate = jnp.exp(param("A_log", heads, init=_log_of_rate, decays=False))
        offset = param(f"{name}_dt_bias", heads * width, init=_offset_of_step, decays=False)
        return -rate[:, None, None] * jax.nn.softplus(logits + offset.reshape(heads, 1, width))

    result = jnp.zeros((heads, len(x), 1), x.dtype)
    for name, is_chosen in choice.items():
        result = switch(is_chosen, partial(log_decay, name), x, otherwise=result)
    return result


def _log_of_rate(key: Array, shape: tuple[int, ...]) -> Array:
    """Draws a rate that is uniform up to 16, and above 0."""
    return jnp.log(16 * (1 - jax.random.uniform(key, shape)))


def _offset_of_step(key: Array, shape: tuple[int, ...]) -> Array:
    """Draws an offset whose softplus is log-uniform from 0.001 to 0.1."""
    return jnp.log(jnp.expm1(0.001 * 100 ** jax.random.uniform(key, shape)))


NAMED_FORMS = {
    "deltanet": partial(recurrent, decay="none", read_gate="none"),
    "gated_deltanet": partial(recurrent),
    "deltaproduct": partial(recurrent, decay="none", read_gate="none", reflections=2),
    "kda": partial(recurrent, decay="vector", read_gate="sigmoid"),
    "gla": partial(recurrent, decay="sigmoid", erase=False, write_gate=False, unit_keys=False),
}
"""The published models, which differ from `recurrent` only in the defaults of its options."""
