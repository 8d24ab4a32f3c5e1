"""The parts of a Transformer that can be knocked out, and the taps that do it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from xorjax.models.transformer.config import Dimensions


class Part(NamedTuple):
    """One head of a sublayer, or the whole sublayer."""

    layer: str
    """Such as "decoder.0.self", "decoder.0.cross" or "decoder.0.ff"."""
    head: int | None = None

    @property
    def kind(self) -> str:
        if self.head is not None:
            return "head"
        return "feed_forward" if self.layer.endswith(".ff") else "attention"

    @property
    def activation(self) -> str:
        """Names the activation that a knock-out replaces."""
        return f"{self.layer}.{'output' if self.head is None else 'heads'}"

    @property
    def name(self) -> str:
        return self.activation + ("" if self.head is None else f"[{self.head}]")


def parts_of(sizes: Dimensions, has_feed_forward: bool) -> list[Part]:
    """Lists a model's parts in the order in which they run, each attention before its heads."""
    parts = []
    for stack, layers in sizes.stacks.items():
        attentions = ["self", "cross"] if (sizes.kind, stack) == ("encoder_decoder", "decoder") else ["self"]
        for index in range(layers):
            for attention in attentions:
                parts += [Part(f"{stack}.{index}.{attention}", head) for head in (None, *range(sizes.heads))]
            parts += [Part(f"{stack}.{index}.ff")] * has_feed_forward
    return parts


def zeros_for(parts: Sequence[Part], sizes: Dimensions) -> dict[str, Any]:
    """Gives each activation of these parts a stand-in of zeros. It has the shape that one token has there."""
    shapes = {part.activation: (sizes.d_model,) if part.head is None else (sizes.heads, sizes.d_v) for part in parts}
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


def taps_for(parts: Sequence[Part], is_out: Array, stand_ins: Mapping[str, Array]) -> dict[str, Callable[..., Array]]:
    """Gives the taps that put its stand-in in the place of each part that `is_out` marks."""
    activations = np.array([part.activation for part in parts])
    return {
        name: partial(_replaced, is_out[np.flatnonzero(activations == name)], stand_in)
        for name, stand_in in stand_ins.items()
    }


def _replaced(is_out: Array, stand_in: Array, x: Array) -> Array:
    """`x` is (batch, heads, tokens, d_v) with a flag for each head, or (batch, tokens, d_model) with one flag."""
    flags = is_out.reshape(1, *stand_in.shape[:-1], 1, 1)
    return jnp.where(flags, stand_in[None, ..., None, :], x)
