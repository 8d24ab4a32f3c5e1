"""The Transformer's attention, as Flax modules."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from xorjax.core.tensors import Tensor
from xorjax.models.transformer.context import Context
from xorjax.models.transformer.layers import (
    Dense,
    Real,
    ShortConvolution,
    States,
    Sublayer,
    cached,
    dropout,
    full_name,
    once,
    positions_of,
    tapped,
)
from xorjax.models.transformer.lookup import Heads, Lookup, Queries
from xorjax.parts.attention import TAKE_ONE_QUERY
from xorjax.parts.attention.blockwise import LONGEST_PLAIN, in_blocks
from xorjax.parts.attention.fused import fused_attention
from xorjax.parts.attention.module import AttentionPart
from xorjax.parts.attention.scores import attention_weights, dense, logits, product
from xorjax.parts.noise import Rows
from xorjax.parts.norms import rms_norm
from xorjax.parts.positions import POSITIONS, acts_on_embeddings
from xorjax.parts.switching import may_be_on, switch
from xorjax.plugins.linen import PartModule, is_dry_run, param


class Memory(NamedTuple):
    """What cross-attention reads."""

    states: States
    real: Real


class MultiHeadAttention(Sublayer):
    """What self-attention and cross-attention share."""

    @nn.nowrap
    def project(self, name: str, x: States, context: Context, halves: int = 1) -> Heads:
        """Gives the queries, the keys or the values of every head."""
        sizes = self.sizes
        heads, width = sizes.heads if name == "q" else sizes.kv_heads, sizes.d_v if name == "v" else sizes.d_k
        y = Dense(heads * width, name not in sizes.frozen, name=name)(x, context)
        y = y.reshape(*x.shape[:2], heads, width).swapaxes(1, 2)
        if name != "v":
            y = switch(context.masks.qk_norm, lambda y: HeadNorm(halves, name=f"{name}_norm")(y), y)
        return y if heads == sizes.heads else jnp.repeat(y, sizes.heads // heads, axis=1)

    @nn.nowrap
    def tapped_heads(self, q: Heads, k: Heads, v: Heads, context: Context) -> list[Heads]:
        return [tapped(self, name, x, context) for name, x in zip("qkv", (q, k, v), strict=True)]

    @nn.nowrap
    def sink(self, context: Context) -> Array | None:
        if not may_be_on(context.masks.sink):
            return None
        return jnp.where(context.masks.sink, param(self, "sink", Tensor((self.sizes.heads,))), -jnp.inf)

    @nn.nowrap
    def mix_by_softmax(self, lookup: Lookup) -> Heads:
        sink = self.sink(lookup.context)

        def attend(lookup: Lookup, is_shown: bool = False) -> Heads:
            weights = attention_weights(lookup.scores, lookup.visible, lookup.context.masks.softmax, sink)
            weights = tapped(self, "weights", weights, lookup.context)
            if is_shown:
                self.show(lookup, weights)
            return product(self.drop_weights(weights, lookup), lookup.v)

        if not self.is_blockwise(lookup):
            return attend(lookup, is_shown=True)
        if lookup.context.may_fuse and lookup.suits_fused_kernel:
            return fused_attention(lookup.scaled_q, lookup.k, lookup.v, lookup.real, lookup.is_causal)
        return self.blockwise(lookup, attend, partial(attend, is_shown=True))

    @nn.nowrap
    def is_blockwise(self, lookup: Lookup) -> bool:
        """Whether there are many queries, and nothing needs the scores of all of them at once."""
        shows_all = self.is_mutable_collection("intermediates") and lookup.context.shown is None
        is_tapped = full_name(self, lookup.context, "weights") in lookup.context.taps
        needs_all = lookup.bias or shows_all or is_tapped or is_dry_run(self)
        return lookup.queries.q.shape[2] > LONGEST_PLAIN and not needs_all

    @nn.nowrap
    def blockwise(self, lookup: Lookup, attend: Callable[[Lookup], Heads], shown: Callable[[Lookup], Heads]) -> Heads:
        """Calls `attend` on each block of queries, and `shown` on those that the caller wants to see."""
        if self.is_mutable_collection("intermediates"):
            shown(lookup.of_first_queries())
        return in_blocks(lambda queries: attend(lookup._replace(queries=queries)), lookup.queries)

    @nn.nowrap
    def drop_weights(self, weights: Array, lookup: Lookup) -> Array:
        context = lookup.context
        rows = None if weights.shape[2] == lookup.length else Rows(lookup.queries.at[..., 0], lookup.length)
        return dropout(self, weights, context.masks.attention_dropout, context, "weights", rows=rows)

    @nn.nowrap
    def join(self, mixed: Heads, x: States, context: Context) -> States:
        """Gates the heads, and projects them back to one state."""
        joined = mixed.swapaxes(1, 2).reshape(*x.shape[:2], -1)

        def gated(joined: Array) -> Array:
            return joined * jax.nn.sigmoid(Dense(joined.shape[-1], has_offset=False, name="gate")(x, context))

        joined = switch(context.masks.output_gate, gated, joined)
        if context.taps:
            heads = joined.reshape(*x.shape[:2], self.sizes.heads, -1).swapaxes(1, 2)
            joined = tapped(self, "heads", heads, context).swapaxes(1, 2).reshape(joined.shape)
        return Dense(self.sizes.d_model, "o" not in self.sizes.frozen, name="o")(joined, context)

    @nn.nowrap
    def show(self, lookup: Lookup, weights: Array | None, has_scores: bool = True) -> None:
        """Leaves its arrays in "intermediates", if the caller has asked for those."""
        if self.is_mutable_collection("intermediates"):
            terms = OrderedDict(base=logits(lookup.scaled_q, lookup.k)) if has_scores else OrderedDict()
            terms.update((name, dense(term)) for name, term in lookup.terms.items())
            arrays = {"q": lookup.queries.q, "k": lookup.k, "v": lookup.v, "visible": lookup.visible}
            self.sow("intermediates", "shown", arrays | {"weights": weights, "terms": terms})


class CrossAttention(MultiHeadAttention):
    """The decoder's attention to the encoder's states."""

    def body(self, x: States, context: Context, memory: Memory) -> States:
        q = self.project("q", x, context)
        k, v = once(self, "kv", context, lambda: [self.project(name, memory.states, context) for name in "kv"])
        q, k, v = self.tapped_heads(q, k, v, context)
        # In the last layer, self-attention has kept only the asked positions.
        asked, (at, length) = context.asked, positions_of(x, context)
        at, length = (asked.positions, asked.length) if asked else (at[None], length)
        lookup = Lookup(Queries(q, at[..., None]), k, v, memory.real, length, context, is_self=False)
        return self.join(self.mix_by_softmax(lookup), x, context)


class SelfAttention(MultiHeadAttention):
    """A sequence's attention to itself."""

    is_causal: bool
    layer: int

    def body(self, x: States, context: Context, real: Real) -> States:
        if self.sizes.short_conv:
            x = ShortConvolution(self.sizes.short_conv, name="conv")(x, real, context)
        self.sow("intermediates", "shown", {"x": x})
        if not context.is_decoding:
            return self._attend(x, real, context)

        parts, all_real = self.sizes.parts, jnp.ones((1, context.length), bool)
        if not parts.logit_bias and (not parts.attention or parts.attention.part.function in TAKE_ONE_QUERY):
            return self._attend(x, all_real, context)
        # A plug-in knows nothing of caches. So in decoding it sees all the inputs again, and one row is kept.
        whole = self._attend(cached(self, "inputs", x, context), all_real, context._replace(position=None))
        return whole[:, context.position, None]

    @nn.nowrap
    def _attend(self, x: States, real: Real, context: Context) -> States:
        parts, (at, length) = self.sizes.parts, positions_of(x, context)
        q, k, v = (self.project(name, x, context, parts.halves) for name in "qkv")
        lookup = Lookup(Queries(q, at[None, :, None]), k, v, real, length, context, is_causal=self.is_causal)
        if parts.logit_bias:
            numbers = parts.logit_bias.select(context.numbers)
            arrays = {"x": x, "q": q, "k": k, "v": v, "visible": lookup.visible}
            lookup = lookup._replace(bias=PartModule(parts.logit_bias, name="bias")(numbers, arrays))
        q, k, v = self.tapped_heads(*self._with_positions(q, k, x, context), v, context)
        if context.is_decoding:
            k, v = cached(self, "keys", k, context), cached(self, "values", v, context)

        lookup = lookup._replace(queries=lookup.queries._replace(q=q), k=k, v=v)
        if parts.attention:
            mixed = context.only_asked(self._mix_by_part(lookup, x))
        else:
            mixed = self.mix_by_softmax(lookup.of_asked_queries())
        return self.join(mixed, context.only_asked(x), context)

    @nn.nowrap
    def _with_positions(self, q: Heads, k: Heads, x: States, context: Context) -> tuple[Heads, Heads]:
        """Rotates the queries and the keys, or hands them to a plug-in."""
        parts, masks, (at, length) = self.sizes.parts, context.masks, positions_of(x, context)
        sides = [jnp.split(side, parts.halves, -1) if parts.halves > 1 else [side] for side in (q, k)]
        for name, is_on in masks.positions.items():
            if rotate := POSITIONS[name].rotate:
                turn = partial(rotate, at=at, length=length, base=masks.rope_base)
                sides = [[switch(is_on, turn, half) for half in side] for side in sides]
        if parts.positions and not acts_on_embeddings(parts.positions.part):
            plug_in = partial(PartModule(parts.positions, name="positions"), at=at, max_length=self.sizes.max_length)
            pairs = [
                plug_in(parts.positions.select(context.numbers), {"q": q, "k": k}) for q, k in zip(*sides, strict=True)
            ]
            sides = [[q for q, _ in pairs], [k for _, k in pairs]]
        return jnp.concatenate(sides[0], -1), jnp.concatenate(sides[1], -1)

    @nn.nowrap
    def _mix_by_part(self, lookup: Lookup, x: States) -> Heads:
        """Calls an attention function. Only a built-in one that treats each query alone can be given blocks."""
        attention, context = self.sizes.parts.attention, lookup.context
        numbers = attention.select(context.numbers)
        part, sink = AttentionPart(attention, name="attention"), self.sink(context)
        shared: dict[str, Any] = {"causal": self.is_causal, "layer": self.layer, "max_length": self.sizes.max_length}
        shared["sink"] = jnp.full(self.sizes.heads, -jnp.inf) if sink is None else sink

        def shown(lookup: Lookup) -> Heads:
            mixed, weights = part(numbers, self._arrays(lookup, x), **shared)
            self.show(lookup, weights, has_scores=attention.part.takes("scores"))
            return mixed

        def of_block(lookup: Lookup) -> Heads:
            # Flax lets no bound module be called inside a loop of JAX's.
            variables = {"params": self.variables["params"].get("attention", {})}
            apart = AttentionPart(attention, parent=None)
            return apart.apply(variables, numbers, self._arrays(lookup, x), **shared)[0]

        if attention.part.function in TAKE_ONE_QUERY and self.is_blockwise(lookup):
            return self.blockwise(lookup, of_block, shown)
        return shown(lookup)

    @nn.nowrap
    def _arrays(self, lookup: Lookup, x: States) -> dict[str, Any]:
        """Gives an attention function's arrays, with those of the costly ones that it takes."""
        takes, context = self.sizes.parts.attention.part.takes, lookup.context
        q, k, v = lookup.queries.q, lookup.k, lookup.v
        arrays: dict[str, Any] = {"x": x, "q": q, "k": k, "v": v, "visible": lookup.visible, "kept": None}
        arrays["real"] = jnp.broadcast_to(lookup.real, (len(x), k.shape[2]))
        if takes("scores"):
            arrays["scores"] = lookup.scores
        if takes("half_scores"):
            arrays["half_scores"] = jnp.stack([half.scores for half in lookup.halves()], 1)
        if takes("dropout") and context.stream is not None and may_be_on(context.masks.attention_dropout):
            arrays["kept"] = self.drop_weights(jnp.ones((*q.shape[:3], k.shape[2]), q.dtype), lookup)
        return arrays


class HeadNorm(nn.Module):
    """RMSNorm on each head's queries or keys, or on each half of them. The heads share one gain."""

    halves: int

    @nn.compact
    def __call__(self, x: Heads) -> Heads:
        normalised = rms_norm(x.reshape(*x.shape[:-1], self.halves, -1)).reshape(x.shape)
        return normalised * param(self, "gain", Tensor(x.shape[-1:], centre=1.0))[None, None, None]
