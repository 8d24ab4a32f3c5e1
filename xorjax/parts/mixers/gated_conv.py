"""A gated convolution. This file is written as a plug-in is, so a copy of it can start a mixer of your own."""

from typing import Annotated, Any

from jax import Array
from jax.nn.initializers import normal
from pydantic import Field

from xorjax.recurrence import causal_conv


def gated_conv(x: Array, param: Any, scan: Any, tap: Any, taps: Annotated[int, Field(ge=1, le=64)] = 3) -> Array:
    """Zoology's BaseConv (Arora et al. 2023): the input, plus a projection of it times a causal convolution of it."""
    width = x.shape[1]
    gate = x @ param("read_gate", (width, width), normal(0.02)) + param("read_gate_bias", width)[None]
    convolved = causal_conv(scan, x, param("conv", (taps, width), spread=taps**-0.5))
    return x + tap("read_gate", gate) * (convolved + param("conv_bias", width, spread=taps**-0.5)[None])
