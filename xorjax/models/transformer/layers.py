"""The Transformer's small Flax modules: what wraps every sublayer, the feed-forward layer, and norms."""

import abc
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
from jaxtyping import Array, Bool, Float

from xorjax.core.tensors import Tensor
from xorjax.models.transformer.config import TransformerConfig
from xorjax.models.transformer.context import Context, dropout, tapped
from xorjax.parts import choose, may_be_on, switch
from xorjax.parts.token_wise import NORMS
from xorjax.plugins.binding import Bound
from xorjax.plugins.layer_part import param_function
from xorjax.plugins.linen import PartModule, apply_part, param

States = Float[Array, "batch tokens d_model"]
PaddingMask = Bool[Array, "#batch tokens"]
"""It is true at real tokens, and false at padding."""


class Sublayer(nn.Module, abc.ABC):
    """Wraps a subclass's `body` in its norm, dropout and residual connection."""

    config: TransformerConfig

    @nn.compact
    def __call__(self, x: States, context: Context, *inputs: Any) -> States:
        masks, norm = context.masks, partial(Normalisation(self.config, name="norm"), context=context)
        y = self.body(switch(masks.norm.get("pre"), norm, x), context, *inputs)
        y = dropout(self, tapped(self, "output", y, context), masks.dropout, context)
        y = switch(masks.residual, lambda y: context.at_targets(x) + y, y)
        return tapped(self, "residual", switch(masks.norm.get("post"), norm, y), context)

    @abc.abstractmethod
    def body(self, x: States, context: Context, *inputs: Any, **named: Any) -> States:
        """Gives the sublayer's output, at the context's target positions only."""


class FeedForward(Sublayer):
    """Two projections with an activation between them. A gated activation gets a third."""

    def body(self, x: States, context: Context) -> States:
        config, activation = self.config, self.config.parts["activation"]
        trains = "feed_forward" not in config.frozen
        inputs = {"x": Dense(config.ff_size, trains, name="in")(x, context)}
        if activation.part.takes("gate"):
            inputs["gate"] = Dense(config.ff_size, trains, name="gate")(x, context)
        hidden = part_module(activation, "activation", context)(inputs)
        return Dense(config.d_model, trains, name="out")(tapped(self, "hidden", hidden, context), context)


class Dense(nn.Module):
    """Computes x w + b, where w starts Xavier-uniform."""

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

    config: TransformerConfig

    @nn.compact
    def __call__(self, x: States, context: Context) -> States:
        if plug_in := self.config.parts.get("norm_type"):
            return apply_part(self, plug_in, plug_in.select(context.numbers), {"x": x})
        get_param, rows = param_function(partial(param, self)), x.reshape(-1, x.shape[-1])
        return choose(context.masks.norm_type, lambda name, x: NORMS[name](x, get_param), rows).reshape(x.shape)


def part_module(bound: Bound, name: str, context: Context) -> Callable[..., Any]:
    """Makes a submodule of a part, with its traced options. It takes a dict of a batch's arrays, and shared values."""
    return partial(PartModule(bound, name=name), bound.select(context.numbers))
