"""The shape of a benchmark's model and batch, and the useful work in one step of its training."""

from typing import NamedTuple

# The taps of a recurrent mixer's convolution.
TAPS = 4
# Mamba-2 has xorjax's defaults: it works at twice the model's width, with keys of 16 features.
MAMBA_EXPANSION = 2
MAMBA_KEY_SIZE = 16

FORMULA = """\
The useful operations of a step are 6 x its multiplications in the forward pass. For each token and layer, those are
one for each parameter of a matrix, 2 x length x width for attention's two products in full, and one for each number of
a recurrence's state each time that it is written, read or erased. For each asked position, they are width x outputs."""


class Shape(NamedTuple):
    width: int
    layers: int
    heads: int
    length: int
    batch: int
    mixer: str = "attention"
    feed_forward: bool = True
    symbols: int = 32
    pairs: int = 0
    """The pairs of a key and a value, if the task is MQAR. Otherwise every position has a target."""

    @property
    def sizes(self):
        return self.width, self.layers, self.heads, self.length, self.batch

    @property
    def asked(self):
        """The number of positions that have a target in each example."""
        return self.pairs or self.length

    @property
    def outputs(self):
        """The number of symbols that get a logit. In MQAR, only the values do."""
        return self.symbols // 2 if self.pairs else self.symbols

    @property
    def mamba_head_size(self):
        return MAMBA_EXPANSION * self.width // self.heads

    @property
    def operations(self):
        """The useful floating-point operations of one run's step, as `FORMULA` counts them."""
        feed_forward = 8 * self.width**2 if self.feed_forward else 0
        in_layers = self.length * self.layers * (self._mixer_multiplications() + feed_forward)
        in_logits = self.asked * self.width * self.outputs
        return 6 * self.batch * (in_layers + in_logits)

    def _mixer_multiplications(self):
        """Counts what one mixer does for one token: first its matrices, and then the mixing itself."""
        width, heads = self.width, self.heads
        if self.mixer == "attention":
            return 4 * width**2 + 2 * self.length * width
        if self.mixer == "gated_deltanet":
            state = width * (width // heads)
            return 5 * width**2 + 2 * width * heads + 3 * state
        inner = MAMBA_EXPANSION * width
        state = inner * MAMBA_KEY_SIZE
        return width * (3 * inner + 2 * MAMBA_KEY_SIZE + heads) + 2 * state
