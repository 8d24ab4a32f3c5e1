"""A logit bias as a Flax Linen module, for any model."""

from collections.abc import Callable, Mapping
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from xorjax.parts.biases import LOGIT_BIASES
from xorjax.parts.biases.contract import total
from xorjax.plugins.binding import with_options
from xorjax.plugins.checking import blaming
from xorjax.plugins.layer_probes import LayerInputs
from xorjax.plugins.linen import vmap_part


class LogitBias(nn.Module):
    """Gives the `bias` of `jax.nn.dot_product_attention`, from arrays in that function's layout.

    `function` is "ascender" or a bias function. `mask` must be the one that the attention uses, causality
    included: a bias that is computed without it and masked afterwards leaks.
    """

    function: str | Callable[..., Any] = "ascender"
    options: Mapping[str, Any] | None = None

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch tokens d_model"],
        query: Float[Array, "batch tokens heads d_k"],
        key: Float[Array, "batch tokens heads d_k"],
        value: Float[Array, "batch tokens heads d_v"],
        mask: Bool[Array, "#batch 1 #tokens tokens"] | None = None,
    ) -> Float[Array, "batch heads tokens tokens"]:
        chex.assert_rank([x, query, key, value], [3, 4, 4, 4])
        batch, tokens, _ = x.shape
        visible = jnp.broadcast_to(True if mask is None else mask, (batch, 1, tokens, tokens))[:, 0].astype(bool)
        inputs = LayerInputs(x, query.swapaxes(1, 2), key.swapaxes(1, 2), value.swapaxes(1, 2), visible)
        part = LOGIT_BIASES.find(self.function)
        with blaming(part):
            LOGIT_BIASES.check_signature(part)
        terms, _ = vmap_part(self, with_options(part, self.options or {}), {}, inputs._asdict())
        return jax.vmap(total)(terms, inputs.q)
