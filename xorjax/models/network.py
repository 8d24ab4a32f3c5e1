"""What scoring, decoding and predicting need of a model."""

import abc
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jax import Array

from xorjax.models.taps import Taps
from xorjax.tasks.asked import Asked

# With this many numbers a run, a kernel takes longer than its launch even when there is only one run.
_ACCELERATOR_BATCH = 2**22


def batch_elements(for_a_cache: int, platform: str) -> int:
    """How many numbers one batch of evaluation holds, given how many suit a CPU's cache."""
    return for_a_cache if platform == "cpu" else max(for_a_cache, _ACCELERATOR_BATCH)


@dataclass(frozen=True)
class Network(abc.ABC):
    """One run's model with its weights, ready to be called. Only an encoder-decoder reads `source`."""

    module: Any
    params: Any
    platform: str = field(default="cpu", kw_only=True)
    taps: Taps = field(default=Taps(), kw_only=True)
    """The user's. They see one example at a time, with all its positions."""

    @property
    @abc.abstractmethod
    def output_ids(self) -> range: ...

    @property
    def is_plain(self) -> bool:
        """Whether it calls no plug-in, and no built-in attention or bias that is written as one."""
        return False

    @property
    def ignores_padding(self) -> bool:
        return True

    @property
    def uses_half_precision(self) -> bool:
        """Whether it rounds to fewer bits than float32 has, even in evaluation."""
        return False

    @abc.abstractmethod
    def logits(self, source: Array, tokens: Array) -> Array:
        """Takes one example or a batch, and gives (*batch, tokens, outputs)."""

    def arguments(self, source: Any, tokens: Any) -> dict[str, Any]:
        """Names these arrays as the module's call does."""
        return {"tokens": tokens}

    def asked_logits(self, source: Array, tokens: Array, asked: Asked) -> Array:
        """Gives a batch's logits at the asked positions."""
        return asked.of(self.logits(source, tokens))

    def attentions(
        self, source: Array, tokens: Array, queries: int | None = None
    ) -> tuple[Array, dict[str, dict[str, Any]]]:
        """Gives one example's logits, and the arrays of each attention in the order in which they run.

        Those of a long example may stop after so many `queries`.
        """
        return self.logits(source, tokens), {}

    def start_decoding(self, source: Array, length: int) -> tuple[Any, Any]:
        """Gives the memory of one example's source, and an empty cache for that many positions."""
        return (), jnp.zeros(length, jnp.int32)

    def step(
        self, source: Array, memory: Any, length: int, cache: Any, token: Array, index: Array
    ) -> tuple[Array, Any]:
        """Gives the logits after one more token, and the cache with that token in it.

        The plainest cache is the tokens themselves, which are all read again.
        """
        tokens = cache.at[index].set(token)
        return self.logits(source, tokens)[index], tokens

    @abc.abstractmethod
    def examples_at_once(self, length: int, shows_attention: bool = False) -> int:
        """How many examples to evaluate side by side."""
