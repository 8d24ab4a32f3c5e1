"""The Transformer's small Flax modules: projections, norms, the feed-forward layer and what wraps every sublayer."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from xorjax.core.tensors import Tensor
from xorjax.models.transformer.config import Dimensions
from xorjax.models.transformer.context import Context
from xorjax.parts import noise
from xorjax.parts.norms import NORMS
from xorjax.parts.switching import choose, may_be_on, switch
from xorjax.plugins.layer_part import param_function
from xorjax.plugins.linen import PartModule, apply_part, param

States = Float[Array, "batch tokens d_model"]
Real = Bool[Array, "#batch tokens"]
"""False at padding."""


class Sublayer(nn.Module):
    """Wraps a subclass's `body` in its norm, dropout and residual connection."""

    sizes: Dimensions

    @nn.compact
    def __call__(self, x: States, context: Context, *inputs: Any) -> States:
        masks, norm = context.masks, partial(Normalisation(self.sizes, name="norm"), context=context)
        y = self.body(switch(masks.norm.get("pre"), norm, x), context, *inputs)
        y = dropout(self, tapped(self, "output", y, context), masks.dropout, context)
        y = switch(masks.residual, lambda y: context.only_asked(x) + y, y)
        return tapped(self, "residual", switch(masks.norm.get("post"), norm, y), context)

    def body(self, *inputs: Any) -> States:
        raise NotImplementedError


class FeedForward(Sublayer):
    """Two projections with an activation between them. A gated activation gets a third."""

    def body(self, x: States, context: Context) -> States:
        sizes, activation = self.sizes, self.sizes.parts.activation
        trains = "feed_forward" not in sizes.frozen
        inputs = {"x": Dense(sizes.d_ff, trains, name="in")(x, context)}
        if activation.part.takes("gate"):
            inputs["gate"] = Dense(sizes.d_ff, trains, name="gate")(x, context)
        hidden = PartModule(activation, name="activation")(activation.select(context.numbers), inputs)
        return Dense(sizes.d_model, trains, name="out")(tapped(self, "hidden", hidden, context), context)


class Dense(nn.Module):
    """x w + b, where w starts Xavier-uniform."""

    features: int
    trains: bool = True
    has_offset: bool = True

    @nn.compact
    def __call__(self, x: Array, context: Context) -> Array:
        shape = (x.shape[-1], self.features)
        w = param(self, "w", Tensor(shape, spread=math.sqrt(6 / sum(shape)), trains=self.trains))
        # One matrix for the whole batch. With a batch axis, XLA transposes the inputs for every gradient of w.
        y = x.reshape(-1, shape[0]) @ w
        if self.has_offset and may_be_on(context.masks.bias):
            y += (context.masks.bias * param(self, "b", Tensor(shape[1:], trains=self.trains)))[None]
        return y.reshape(*x.shape[:-1], self.features)


class Normalisation(nn.Module):
    """Normalises each token's state."""

    sizes: Dimensions

    @nn.compact
    def __call__(self, x: States, context: Context) -> States:
        if plug_in := self.sizes.parts.norm_type:
            return apply_part(self, plug_in, plug_in.select(context.numbers), {"x": x})
        own_param, rows = param_function(partial(param, self)), x.reshape(-1, x.shape[-1])
        return choose(context.masks.norm_type, lambda name, x: NORMS[name](x, own_param), rows).reshape(x.shape)


class ShortConvolution(nn.Module):
    """Adds to each feature a weighted sum of its own last few values: a Canon layer (Allen-Zhu 2025)."""

    taps: int

    @nn.compact
    def __call__(self, x: States, real: Real, context: Context) -> States:
        w = param(self, "w", Tensor((self.taps, x.shape[-1]), spread=self.taps**-0.5))
        inputs = cached(self, "inputs", x, context) if context.is_decoding else x * real[..., None]
        length, padded = inputs.shape[1], jnp.pad(inputs, ((0, 0), (self.taps - 1, 0), (0, 0)))
        # Row j of `w` weighs the token j places back.
        sums = sum(w[back][None, None] * padded[:, self.taps - 1 - back :][:, :length] for back in range(self.taps))
        return x + (sums[:, context.position, None] if context.is_decoding else sums)  # type: ignore[index]


def positions_of(x: States, context: Context) -> tuple[Array, int]:
    """The positions of these states, and the length of their whole sequence."""
    if context.is_decoding:
        return context.position[None], context.length
    return jnp.arange(x.shape[1]), x.shape[1]


def dropout(
    module: nn.Module, x: Array, rate: Any, context: Context, *site: str, rows: noise.Rows | None = None
) -> Array:
    """Applies this module's dropout. Some rows, such as the asked ones, draw what they would among all the others."""
    if rows is None and context.asked and x.shape[-2] == context.asked.size:
        rows = noise.Rows(context.asked.positions, context.asked.length)
    return noise.dropout(x, rate, context.stream, full_name(module, context, *site), context.part, rows)


def tapped(module: nn.Module, name: str, x: Array, context: Context) -> Array:
    """Hands an activation of this module to whoever asked for it, and gives what comes back. Training asks for none."""
    tap = context.taps.get(full_name(module, context, name))
    return x if tap is None else tap(x)


def full_name(module: nn.Module, context: Context, *names: str) -> str:
    """Names a place in a module, as in "decoder.0.self.weights"."""
    return ".".join([*module.path[context.depth :], *names])


def once(module: nn.Module, name: str, context: Context, compute: Callable[[], Any]) -> Any:
    """Calls `compute`. In decoding it does so at the first step only, and keeps the result in "memory"."""
    return module.variable("memory", name, compute).value if context.is_decoding else compute()


def cached(module: nn.Module, name: str, new: Array, context: Context) -> Array:
    """Writes one token's array into the cache, and gives the arrays of all the positions."""
    cache = module.variable("cache", name, jnp.zeros, (*new.shape[:-2], context.length, new.shape[-1]), new.dtype)
    cache.value = jax.lax.dynamic_update_slice_in_dim(cache.value, new, context.position, -2)
    return cache.value
