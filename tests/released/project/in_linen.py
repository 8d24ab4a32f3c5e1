"""A Linen module, with a variable that does not train."""

import flax.linen as nn
import jax.numpy as jnp


class Convolving(nn.Module):
    vocabulary: int
    width: int = 4
    scale: float = 1.0

    @nn.compact
    def __call__(self, tokens):
        x = nn.Conv(self.width, 4, padding="CAUSAL")(nn.Embed(self.vocabulary, self.width)(tokens))
        signs = self.variable("constants", "signs", lambda: jnp.arange(self.width) % 2 * 2 - 1)
        return nn.Dense(self.vocabulary)(self.scale * nn.tanh(x) * signs.value[None])
