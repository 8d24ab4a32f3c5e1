"""An NNX module, with a stream of random numbers."""

from flax import nnx


class Summing(nnx.Module):
    def __init__(self, vocabulary: int, rngs: nnx.Rngs, width: int = 4):
        self.embed = nnx.Embed(vocabulary, width, rngs=rngs)
        self.drop = nnx.Dropout(0.1, rngs=rngs)
        self.out = nnx.Linear(width, vocabulary, rngs=rngs)

    def __call__(self, tokens):
        return self.out(self.drop(self.embed(tokens).cumsum(0)))
