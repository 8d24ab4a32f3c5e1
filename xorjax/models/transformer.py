"""The Transformer: one run's network on a batch of examples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from xorjax.models import noise, positions
from xorjax.models.attention import attention_weights
from xorjax.models.layers import product, relu, to_unit_rms
from xorjax.models.switching import may_be_on, switch
from xorjax.models.transformer_config import Architecture, Flags
from xorjax.tasks.encoding import PAD

Tokens = Int[Array, "batch tokens"]
States = Float[Array, "batch*tokens d_model"]
"""One matrix for the whole batch. With a batch axis, XLA transposes the activations for every weight gradient."""
Heads = Float[Array, "batch heads tokens width"]
Cache = dict[str, tuple[Heads, Heads]]
"""Keys and values, by the name of their attention."""


@dataclass(frozen=True)
class Network:
    """One run's weights and switches. A bias or offset that is not in `params` is left out."""

    sizes: Architecture
    flags: Flags
    params: Mapping[str, Array]
    stream: Array | None = None
    """Dropout's random stream, or None for no dropout."""
    part: Any = 0
    """Which part of a batch this is, where devices share one."""
    is_padded: bool = True
    """False promises that no token is PAD, which saves the masks."""
    trace: dict[str, dict[str, Any]] | None = None
    """If given, each attention leaves its q, k, v and weights here, under its name."""

    def logits(self, source: Int[Array, "*batch source"], tokens: Int[Array, "*batch tokens"]) -> Array:
        """Of shape (*batch, tokens, outputs). Only an encoder-decoder reads `source`."""
        shape, source, tokens = tokens.shape, jnp.atleast_2d(source), jnp.atleast_2d(tokens)
        if self.sizes.kind == "encoder":
            return self._read_out(self._encode(tokens)).reshape(*shape, -1)
        at = jnp.arange(tokens.shape[1])
        visible = (at[:, None] >= at[None])[None] & self._is_real(tokens)
        states = self._stack("decoder", tokens, at, visible, self.memory(source), self._is_real(source))
        return self._read_out(states).reshape(*shape, -1)

    def memory(self, source: Int[Array, "*batch source"]) -> Cache:
        """The keys and values that cross attention reads."""
        if self.sizes.kind != "encoder_decoder":
            return {}
        encoded, length = self._encode(jnp.atleast_2d(source)), source.shape[-1]
        names = (f"decoder.{layer}.cross" for layer in range(self.sizes.decoder_layers))
        return {
            name: (self._heads(f"{name}.k", encoded, length), self._heads(f"{name}.v", encoded, length))
            for name in names
        }

    def empty_cache(self, length: int) -> Cache:
        sizes, dtype = self.sizes, self.params["embedding"].dtype
        k, v = (jnp.zeros((1, sizes.heads, length, width), dtype) for width in (sizes.d_k, sizes.d_v))
        return {f"decoder.{layer}.self": (k, v) for layer in range(sizes.decoder_layers)}

    def step(
        self, source: Array, memory: Cache, length: int, cache: Cache, token: Array, index: Array
    ) -> tuple[Array, Cache]:
        """For one example, the logits after one more token, from the cache of those before it."""
        updated, visible = memory | cache, (jnp.arange(length) <= index)[None, None]
        states = self._stack("decoder", token[None, None], index[None], visible, updated, self._is_real(source[None]))
        return self._read_out(states)[0], {name: updated[name] for name in cache}

    def _is_real(self, tokens: Tokens) -> Bool[Array, "#batch 1 tokens"]:
        return (tokens != PAD)[:, None] if self.is_padded else jnp.ones((1, 1, tokens.shape[1]), bool)

    def _encode(self, tokens: Tokens) -> States:
        return self._stack("encoder", tokens, jnp.arange(tokens.shape[1]), self._is_real(tokens), {}, None)

    def _stack(
        self,
        stack: str,
        tokens: Tokens,
        at: Array,
        visible: Bool[Array, "#batch #tokens keys"],
        cache: Cache,
        in_source: Any,
    ) -> States:
        """`at` holds the tokens' positions. Their keys and values go into `cache`, if it has a place for them."""
        x = self._embed(stack, tokens, at, visible.shape[-1])
        for index in range(self.sizes.encoder_layers if stack == "encoder" else self.sizes.decoder_layers):
            layer = f"{stack}.{index}"
            x = self._sublayer(f"{layer}.self", partial(self._attend_to_self, at, visible, cache), x)
            if f"{layer}.cross" in cache:
                x = self._sublayer(f"{layer}.cross", partial(self._attend_to_source, len(at), in_source, cache), x)
            x = switch(self.flags.feed_forward, partial(self._sublayer, f"{layer}.ff", self._feed_forward), x)
        return switch(self.flags.pre_norm, partial(self._norm, f"{stack}.norm"), x)

    def _embed(self, stack: str, tokens: Tokens, at: Array, length: int) -> States:
        width = self.sizes.d_model
        x = self.params["embedding"][tokens] * (width**0.5 if self.sizes.scale_embeddings else 1)
        for flag, table in ((self.flags.sinusoidal, positions.sinusoids), (self.flags.start, positions.start_marks)):
            if may_be_on(flag):
                x += flag * jnp.asarray(table(length, width), x.dtype)[at][None]
        x = switch(self.flags.learned, lambda x: x + self.params[f"{stack}.positions"][at][None], x)
        return noise.dropout(x.reshape(-1, width), self.flags.dropout, self.stream, stack, self.part)

    def _sublayer(self, name: str, body: Callable[[str, States], States], x: States) -> States:
        norm = partial(self._norm, f"{name}.norm")
        y = body(name, switch(self.flags.pre_norm, norm, x))
        y = noise.dropout(y, self.flags.dropout, self.stream, name, self.part)
        return switch(self.flags.post_norm, norm, switch(self.flags.residual, lambda y: x + y, y))

    def _attend_to_self(self, at: Array, visible: Array, cache: Cache, name: str, x: States) -> States:
        length = visible.shape[-1]
        q, k, v = (self._heads(f"{name}.{part}", x, len(at)) for part in "qkv")
        q, k = (switch(self.flags.rope, jax.vmap(lambda x: positions.rotate(x, at, length)), part) for part in (q, k))
        if name in cache:
            k, v = (
                jax.lax.dynamic_update_slice_in_dim(*pair, at[0], 2) for pair in zip(cache[name], (k, v), strict=True)
            )
            cache[name] = k, v
        is_alibi = self.flags.alibi
        logit_bias = is_alibi * positions.alibi(self.sizes.heads, at, length) if may_be_on(is_alibi) else None
        return self._attend(name, q, k, v, visible, logit_bias)

    def _attend_to_source(self, length: int, in_source: Array, cache: Cache, name: str, x: States) -> States:
        return self._attend(name, self._heads(f"{name}.q", x, length), *cache[name], in_source, None)

    def _heads(self, name: str, x: States, length: int) -> Heads:
        return self._dense(name, x).reshape(len(x) // length, length, self.sizes.heads, -1).swapaxes(1, 2)

    def _attend(self, name: str, q: Heads, k: Heads, v: Heads, visible: Array, logit_bias: Array | None) -> States:
        weigh = partial(attention_weights, flags=self.flags, logit_bias=logit_bias)
        weights = jax.vmap(weigh)(q, k, jnp.broadcast_to(visible, (len(q), q.shape[2], k.shape[2])))
        if self.trace is not None:
            self.trace[name] = {"q": q, "k": k, "v": v, "weights": weights}
        weights = noise.dropout(weights, self.flags.attention_dropout, self.stream, f"{name}.weights", self.part)
        mixed = product(weights, v).swapaxes(1, 2)
        return self._dense(f"{name}.o", mixed.reshape(-1, self.sizes.heads * self.sizes.d_v))

    def _feed_forward(self, name: str, x: States) -> States:
        hidden = self._dense(f"{name}.in", x)
        hidden = relu(hidden) if self.sizes.activation == "relu" else jax.nn.gelu(hidden, approximate=False)
        return self._dense(f"{name}.out", hidden)

    def _dense(self, name: str, x: Array) -> Array:
        return self._plus(f"{name}.b", x @ self.params[f"{name}.w"])

    def _norm(self, name: str, x: States) -> States:
        x = switch(self.flags.centre_norm, lambda x: x - x.mean(-1, keepdims=True), x)
        x = to_unit_rms(x)
        # In a group of runs, the only ones with a norm here may be those that have this sublayer switched off.
        gain = self.params.get(f"{name}.gain")
        return self._plus(f"{name}.offset", x if gain is None else x * gain[None])

    def _plus(self, name: str, x: Array) -> Array:
        return x + self.params[name][None] if name in self.params else x

    def _read_out(self, x: States) -> Array:
        ids = self.sizes.output_ids
        tied = self.params["embedding"][ids.start : ids.stop]
        return x @ (jnp.where(self.flags.tied, tied, self.params["output"]) if "output" in self.params else tied).T
