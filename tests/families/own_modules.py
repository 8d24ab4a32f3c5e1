"""Flax modules as a user would write them."""

import flax.linen as nn
import jax.numpy as jnp
from flax import nnx


class Attending(nn.Module):
    vocabulary: int
    max_length: int
    layout: str = "decoder"
    widths: tuple[int, ...] = (8, 8)
    scale: float = 1.0
    minds_padding: bool = True

    @nn.compact
    def __call__(self, tokens, deterministic):
        x = (
            nn.Embed(self.vocabulary, 8)(tokens)
            + self.param("at", nn.initializers.normal(), (self.max_length, 8))[: len(tokens)]
        )
        mask = (
            jnp.tri(len(tokens), dtype=bool) if self.layout == "decoder" else (tokens != 0) | (not self.minds_padding)
        )
        x += self.scale * nn.SelfAttention(2)(nn.LayerNorm()(x), mask=jnp.broadcast_to(mask, (2, len(x), len(x))))
        for width in self.widths:
            x = nn.Dropout(0.1)(nn.tanh(nn.Dense(width)(x)), deterministic)
        signs = self.variable("constants", "signs", lambda: jnp.arange(self.widths[-1]) % 2 * 2 - 1)
        return nn.Dense(self.vocabulary)(x * signs.value[None])


class Summing(nnx.Module):
    def __init__(self, vocabulary: int, rngs: nnx.Rngs, width: int = 8, dropout: float = 0.1, batch_norm: bool = False):
        self.embed = nnx.Embed(vocabulary, width, rngs=rngs)
        self.norm = (nnx.BatchNorm if batch_norm else nnx.LayerNorm)(width, rngs=rngs)
        self.drop = nnx.Dropout(dropout, rngs=rngs)
        self.hidden = nnx.Linear(width, width, rngs=rngs)
        self.out = nnx.Linear(width, vocabulary, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens)
        return self.out(x + self.drop(nnx.tanh(self.hidden(self.norm(x.cumsum(0))))))
