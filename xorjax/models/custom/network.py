"""One run of the user's own module with its weights, ready to be called."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from xorjax.models.custom.frameworks import submodule_tap
from xorjax.models.custom.module import FlatModule
from xorjax.models.network import Network, batch_elements
from xorjax.models.taps import LOGITS

CACHED_ELEMENTS = 2**20


@dataclass(frozen=True)
class CustomNetwork(Network):
    module: FlatModule
    outputs: range
    numbers: Any = ()
    keys: Any = None
    """In training, a key for each example's dropout."""

    @property
    def output_ids(self) -> range:
        return self.outputs

    @property
    def ignores_padding(self) -> bool:
        return self.module.sizes.meets_padding

    @property
    def uses_half_precision(self) -> bool:
        return self.module.uses_half_precision

    def logits(self, source: Array, tokens: Array) -> Array:
        length, longest = tokens.shape[-1], self.module.sizes.max_length
        # A module that works only at its study's lengths gets a new input padded as the study's were.
        is_padded = length < longest and self.ignores_padding and not self.module.accepts(length)

        def of_example(tokens: Array, key: Any) -> Array:
            tap = submodule_tap(self.taps) if self.taps else None
            tokens = jnp.pad(tokens, (0, longest - length)) if is_padded else tokens
            logits = self.module.call(self.params, dict(self.numbers), tokens, key, key is not None, tap)[0]
            return self.taps.through(LOGITS, logits[:length, self.outputs.start : self.outputs.stop])

        return (jax.vmap(of_example) if tokens.ndim == 2 else of_example)(jnp.asarray(tokens), self.keys)

    def examples_at_once(self, length: int, shows_attention: bool = False) -> int:
        return int(batch_elements(CACHED_ELEMENTS, self.platform) // (length * self.module.activations_of_a_token))
