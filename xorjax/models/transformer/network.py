"""One run's Transformer with its weights, ready to be called."""

from collections import ChainMap, OrderedDict
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jax import Array

from xorjax.models.network import Network, batch_elements
from xorjax.models.transformer.config import Dimensions
from xorjax.models.transformer.context import Context, Masks
from xorjax.models.transformer.module import Transformer
from xorjax.models.transformer.names import stored_order
from xorjax.parts.attention import TAKE_ONE_QUERY
from xorjax.parts.attention.blockwise import BLOCK, LONGEST_PLAIN
from xorjax.parts.attention.contract import SCORES
from xorjax.tasks.asked import Asked

_CHUNK = 64


@dataclass(frozen=True)
class TransformerNetwork(Network):
    """Every method is a call of the module's `apply`."""

    module: Transformer
    given_context: Context | None = None
    """By default the module's own config sets the masks."""

    @property
    def context(self) -> Context:
        context = self.given_context or Context(Masks.of(self.module.config))
        return context._replace(taps=replace(self.taps, in_a_batch=True)) if self.taps else context

    @property
    def is_plain(self) -> bool:
        return bool(self.module.sizes.parts.are_plain)

    @property
    def output_ids(self) -> range:
        return self.module.sizes.output_ids

    def logits(self, source: Array, tokens: Array) -> Array:
        if self.taps and tokens.ndim == 2:
            return jax.vmap(self.logits)(source, tokens)
        return jnp.asarray(self._apply({}, source, tokens, self.context, mutable=False))

    def asked_logits(self, source: Array, tokens: Array, asked: Asked) -> Array:
        if self.taps:
            return super().asked_logits(source, tokens, asked)
        return jnp.asarray(self._apply({}, source, tokens, self.context._replace(asked=asked), mutable=False))

    def attentions(
        self, source: Array, tokens: Array, queries: int | None = None
    ) -> tuple[Array, dict[str, dict[str, Any]]]:
        logits, state = self._apply({}, source, tokens, self.context._replace(shown=queries), mutable="intermediates")
        sown = flatten_dict(jax.tree.map(lambda array: array[0], state.get("intermediates", {})))
        found = {".".join(path[:-1]): dict(ChainMap(*shown)) for path, shown in sown.items() if path[-1] == "shown"}
        for (*path, key), calls in sown.items():
            if key == "maps":
                _attach(dict(ChainMap(*calls)), path, found)
        return logits, OrderedDict((name, found[name]) for name in sorted(found, key=stored_order))

    def start_decoding(self, source: Array, length: int) -> tuple[Any, Any]:
        if self.taps:
            return super().start_decoding(source, length)
        context = self.context._replace(position=jnp.int32(0), length=length)
        _, state = self._apply({}, source, jnp.ones(1, int), context, mutable=["memory", "cache"])
        return state.get("memory", {}), jax.tree.map(jnp.zeros_like, state.get("cache", {}))

    def step(
        self, source: Array, memory: Any, length: int, cache: Any, token: Array, index: Array
    ) -> tuple[Array, Any]:
        if self.taps:
            return super().step(source, memory, length, cache, token, index)
        context = self.context._replace(position=index, length=length)
        logits, state = self._apply({"memory": memory, "cache": cache}, source, token[None], context, mutable="cache")
        return logits[0], state.get("cache", {})

    def examples_at_once(self, length: int, shows_attention: bool = False) -> int:
        sizes = self.module.sizes
        scores = length if shows_attention or self.taps else scores_held(sizes, length)
        width = sizes.heads * scores + sizes.d_ff + len(sizes.output_ids)
        return batch_elements(cached_elements(sizes), self.platform) // (length * width)

    def arguments(self, source: Any, tokens: Any) -> dict[str, Any]:
        module, arguments = self.module, {"tokens": tokens}
        if count := len(module.value_positions):
            # The source holds the numbers. An encoder-decoder gives each the token of a column, and those come last.
            arguments["values"] = source
            source = np.broadcast_to(np.arange(-count, 0, dtype=np.int32) + module.vocabulary, source.shape)
        return arguments | ({"source": source} if module.config.kind == "encoder_decoder" else {})

    def _apply(self, state: dict[str, Any], source: Array, tokens: Array, context: Context, mutable: Any) -> Any:
        variables = {"params": self.params, **state}
        return self.module.apply(variables, **self.arguments(source, tokens), context=context, mutable=mutable)


def cached_elements(sizes: Dimensions) -> int:
    """The activations of a CPU's batch of evaluation: few enough for its cache, but enough to repay reading weights."""
    return max(2**18, 16 * sizes.d_model * (sizes.d_ff + len(sizes.output_ids)))


def scores_held(sizes: Dimensions, length: int) -> int:
    """How many scores a head holds at once, for each token. A plug-in that takes them gets all, however many."""
    attention = sizes.parts.attention
    takes_blocks = not sizes.parts.logit_bias and (not attention or attention.part.function in TAKE_ONE_QUERY)
    return BLOCK if takes_blocks and length > LONGEST_PLAIN else scores_computed(sizes, length)


def scores_computed(sizes: Dimensions, length: int) -> int:
    """For how many keys a query gets a number. An attention that reads no square array is taken to work in chunks."""
    attention = sizes.parts.attention
    is_linear = attention and sizes.kind != "encoder_decoder" and not attention.part.takes("visible", *SCORES)
    return min(length, _CHUNK) if is_linear else length


def _attach(maps: dict[str, Array], path: list[str], attentions: dict[str, dict[str, Any]]) -> None:
    """Puts the maps that a part shows beside its layer's self-attention, or the first one if it lies in no layer."""
    stack, layer = path[0], path[1] if path[1].isdigit() else "0"
    if attention := attentions.get(f"{stack}.{layer}.self"):
        place = "" if path[-1] in ("bias", "attention") else f" ({'.'.join(path)})"
        heads, queries, keys = attention["weights"].shape
        shown = {name + place: jnp.broadcast_to(x, (heads, keys, keys))[:, :queries] for name, x in maps.items()}
        attention.setdefault("maps", {}).update(shown)
