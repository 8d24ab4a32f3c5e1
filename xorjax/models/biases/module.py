"""A logit bias as a Flax Linen module, for use in any model."""

from collections.abc import Callable, Mapping
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from xorjax.errors import InputError, suggestion
from xorjax.models.biases.options import validated_options
from xorjax.models.biases.plug_in import Bias, Inputs, total
from xorjax.models.biases.probing import declared_tensors
from xorjax.models.biases.registry import BIASES
from xorjax.models.transformer_module import declared_param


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
        if isinstance(self.function, str) and self.function not in BIASES:
            raise InputError(f"unknown logit bias {self.function!r}. {suggestion(self.function, BIASES)}")
        function = BIASES[self.function] if isinstance(self.function, str) else self.function
        bias = Bias("bias", "", function, tuple(validated_options(function, self.options or {}).items()))
        batch, tokens, _ = x.shape
        visible = jnp.broadcast_to(True if mask is None else mask, (batch, 1, tokens, tokens))[:, 0].astype(bool)
        inputs = Inputs(x, query.swapaxes(1, 2), key.swapaxes(1, 2), value.swapaxes(1, 2), visible)
        one = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape[1:], array.dtype), inputs)
        params = {name: declared_param(self, name, t) for name, t in declared_tensors(bias, {}, one).items()}
        return jax.vmap(lambda inputs: total(bias.terms(inputs, {}, lambda name, _: params[name]), inputs.q))(inputs)
