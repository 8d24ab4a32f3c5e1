"""A decoder of one layer, one head and width 2, whose matrices can be shrunk or tied one by one."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

SPECIAL_IDS = 4
"""xorjax keeps the first ids for itself. The task's tokens follow in order."""
SHAPES = {"full": (2, 2), "diagonal": (2,), "scalar": ()}


class Adder(nn.Module):
    """Self-attention with RoPE and QK-norm, and then a tanh feed-forward layer. It has no biases and no other norm.

    The first five fields are the forms of its matrices: one of `SHAPES`, "identity", or "tied" to reuse the matrix
    of `values`.
    """

    vocabulary: int
    keys: str = "full"
    values: str = "full"
    up: str = "full"
    down: str = "full"
    output: str = "full"
    period: int = 11
    """RoPE makes one turn in this many positions."""
    first_query: int = 0
    """Earlier positions get logits of zero. Training is cheaper without those of the prompt."""

    @nn.compact
    def __call__(self, tokens):
        (middle, offsets), matrices = self.circular_embedding(), self.matrices()
        embedding = middle[None] + offsets
        x = embedding[jnp.maximum(tokens - SPECIAL_IDS, 0)]

        attended = self.attention_weights(times(x, matrices["keys"])) @ x
        x = x[self.first_query :] + times(attended, matrices["values"])
        x += times(jnp.tanh(times(x, matrices["up"])), matrices["down"])

        # The middle of the arc would add the same to every logit, and so much that float32 would lose the rest.
        logits = times(x, matrices["output"]) @ offsets.T
        return jnp.pad(logits, ((len(tokens) - len(logits), 0), (SPECIAL_IDS, 0)))

    def circular_embedding(self):
        """Spaces the tokens evenly along an arc of a circle, whose length and radius are learnt.

        It gives the middle of the arc, and each token's offset from there.
        """
        radius = self.weight("radius")
        angles = self.weight("arc") / radius * np.linspace(-0.5, 0.5, self.vocabulary - SPECIAL_IDS)
        cos_minus_one = -2 * jnp.sin(angles / 2) ** 2
        return radius * jnp.array([1.0, 0.0]), radius * jnp.stack([cos_minus_one, jnp.sin(angles)], axis=-1)

    def attention_weights(self, keys):
        """A token's query is its key, turned and stretched by two parameters."""
        angles = 2 * np.pi * np.arange(len(keys)) / self.period
        keys = turned(unit(keys), np.cos(angles), np.sin(angles))
        queries = turned(keys[self.first_query :], *self.weight("query", (2,)))
        is_visible = np.tri(len(keys), dtype=bool)[self.first_query :]
        return nn.softmax(jnp.where(is_visible, queries @ keys.T, -jnp.inf))

    def matrices(self):
        forms = {name: getattr(self, name) for name in ("keys", "values", "up", "down", "output")}
        own = {name: self.weight(name, SHAPES[form]) for name, form in forms.items() if form in SHAPES}
        borrowed = {"identity": jnp.ones(()), "tied": own["values"]}
        return {name: own[name] if form in SHAPES else borrowed[form] for name, form in forms.items()}

    def weight(self, name, shape=()):
        """Every parameter starts as a draw from the standard normal distribution."""
        return self.param(name, nn.initializers.normal(1.0), shape)


def times(x, matrix):
    """Multiplies by a matrix, which may be given as its diagonal or as a multiple of the identity."""
    return x @ matrix if matrix.ndim == 2 else x * jnp.broadcast_to(matrix, x.shape)


def turned(x, cos, sin):
    return jnp.stack([x[..., 0] * cos - x[..., 1] * sin, x[..., 0] * sin + x[..., 1] * cos], axis=-1)


def unit(x):
    return x / jnp.sqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6)
