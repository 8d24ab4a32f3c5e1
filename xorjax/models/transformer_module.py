"""The Transformer as a Flax Linen module."""

from functools import partial

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from xorjax.models.transformer import Network
from xorjax.models.transformer_config import Tensor, TransformerConfig


class Transformer(nn.Module):
    """Token ids of one example in, logits over the vocabulary at each position out. Id 0 is padding.

    `max_length` is the number of learned positions. With `train`, dropout draws from the "dropout" key.
    Frozen parts are parameters like the others, whose gradient is zero.
    """

    config: TransformerConfig
    vocabulary: int
    max_length: int = 512

    @nn.compact
    def __call__(
        self, tokens: Int[ArrayLike, " tokens"], source: Int[ArrayLike, " source"] | None = None, train: bool = False
    ) -> Float[Array, "tokens vocabulary"]:
        if (source is None) == (self.config.kind == "encoder_decoder"):
            raise ValueError("`source` is needed by kind 'encoder_decoder', and by no other")
        tokens, source = jnp.asarray(tokens), jnp.zeros(0, int) if source is None else jnp.asarray(source)
        chex.assert_rank([tokens, source], 1)
        if self.config.positions == "learned" and max(len(tokens), len(source)) > self.max_length:
            raise ValueError(f"expected at most {self.max_length} tokens, got {max(len(tokens), len(source))}")
        sizes = self.config.architecture(self.vocabulary, self.max_length)
        params = {name: declared_param(self, name, tensor) for name, tensor in self.config.tensors(sizes).items()}
        stream = jax.random.bits(self.make_rng("dropout"), dtype=jnp.uint32) if train else None
        return Network(sizes, self.config.flags, params, stream=stream).logits(source, tokens)


def declared_param(module: nn.Module, name: str, tensor: Tensor) -> Array:
    value = module.param(name, partial(_draw, tensor))
    return value if tensor.trains else jax.lax.stop_gradient(value)


def _draw(tensor: Tensor, key: Array) -> Array:
    return tensor.centre + tensor.spread * jax.random.uniform(key, tensor.shape, minval=-1, maxval=1)
