"""The two attention sublayers, from their input to the heads and back. attention_inputs.py mixes the heads' values."""

from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from xorjax.core.tensors import Tensor
from xorjax.models.transformer.attention_inputs import AttentionInputs, Heads, function_attention, softmax_attention
from xorjax.models.transformer.context import Context, tapped
from xorjax.models.transformer.decoding import DecodingStep, cached, once, positions_of, rereading
from xorjax.models.transformer.layers import Dense, PaddingMask, States, Sublayer, part_module
from xorjax.models.transformer.parts import head_pieces, treats_queries_alone
from xorjax.parts import switch
from xorjax.parts.positions import POSITIONS, acts_on_embeddings
from xorjax.parts.token_wise import rms_norm
from xorjax.plugins.linen import param


class Memory(NamedTuple):
    """The encoder's states, which cross-attention reads."""

    states: States
    padding_mask: PaddingMask


class SelfAttention(Sublayer):
    """A sequence's attention to itself. It is the default mixer."""

    is_causal: bool
    layer: int

    def body(self, x: States, context: Context, padding_mask: PaddingMask) -> States:
        if self.config.short_conv:
            x = ShortConvolution(self.config.short_conv, name="conv")(x, padding_mask, context)
        self.sow("intermediates", "shown", {"x": x})
        if treats_queries_alone(self.config):
            return self._attend(padding_mask, context, x)
        if self._carries_state:
            return self._attend(padding_mask[:, : x.shape[1]], context, x)
        attend_to_all = partial(self._attend, padding_mask, context._replace(decoding=None))
        return rereading(self, x, context.decoding, attend_to_all)

    @property
    def _carries_state(self) -> bool:
        attention = self.config.parts.get("attention")
        return attention is not None and attention.carries_state

    @nn.nowrap
    def _attend(self, padding_mask: PaddingMask, context: Context, x: States) -> States:
        parts, (at, length) = self.config.parts, positions_of(x, context.decoding)
        projected = (_to_heads(self, name, x, context, head_pieces(self.config)) for name in "qkv")
        q, k, v = (_repeated(y, self.config.heads) for y in projected)
        inputs = AttentionInputs(q, k, v, at[None, :, None], padding_mask, length, context, self.is_causal)
        if bias := parts.get("logit_bias"):
            arrays = {"x": x, "q": q, "k": k, "v": v, "visible": inputs.visible}
            inputs = inputs._replace(bias=part_module(bias, "bias", context)(arrays))

        q, k, v = _tapped_heads(self, *self._with_positions(q, k, x, context), v, context)
        inputs = inputs._replace(q=q, k=k, v=v)
        if context.decoding and not self._carries_state:
            inputs = self._with_cache(inputs, context.decoding)

        if attention := parts.get("attention"):
            mixed = context.at_targets(function_attention(self, attention, inputs, x, self.layer))
        else:
            mixed = softmax_attention(self, inputs.at_targets())
        return _from_heads(self, mixed, context.at_targets(x), context)

    @nn.nowrap
    def _with_cache(self, inputs: AttentionInputs, step: DecodingStep) -> AttentionInputs:
        """Adds the keys and values of earlier tokens. The cache holds a shared head once, and no more than a window."""
        config, window = self.config, inputs.context.masks.window
        last = window if isinstance(window, int) and window < step.length else 0
        # A plug-in for positions may treat each head's copy of the keys differently.
        copies = 1 if "positions" in config.parts else config.heads // config.key_heads
        k, v = (
            cached(self, name, x[:, ::copies], step, last) for name, x in (("keys", inputs.k), ("values", inputs.v))
        )
        inputs = inputs._replace(k=_repeated(k, config.heads), v=_repeated(v, config.heads))
        if not last:
            return inputs
        is_written = jnp.arange(last)[None] >= last - 1 - step.position
        return inputs._replace(query_positions=jnp.full((1, 1, 1), last - 1), padding_mask=is_written)

    @nn.nowrap
    def _with_positions(self, q: Heads, k: Heads, x: States, context: Context) -> tuple[Heads, Heads]:
        """Rotates the queries and the keys, or hands them to a plug-in."""
        pieces, (at, length) = head_pieces(self.config), positions_of(x, context.decoding)
        sides = [jnp.split(side, pieces, -1) if pieces > 1 else [side] for side in (q, k)]
        for name, is_on in context.masks.positions.items():
            if rotate := POSITIONS[name].rotate:
                turn = partial(rotate, at=at, length=length, base=context.masks.rope_base)
                sides = [[switch(is_on, turn, piece) for piece in side] for side in sides]
        if (plug_in := self.config.parts.get("positions")) and not acts_on_embeddings(plug_in.part):
            place = partial(part_module(plug_in, "positions", context), at=at, max_length=context.max_length)
            pairs = [place({"q": q, "k": k}) for q, k in zip(*sides, strict=True)]
            sides = [[q for q, _ in pairs], [k for _, k in pairs]]
        return jnp.concatenate(sides[0], -1), jnp.concatenate(sides[1], -1)


class CrossAttention(Sublayer):
    """The decoder's attention to the encoder's states."""

    def body(self, x: States, context: Context, memory: Memory) -> States:
        q = _to_heads(self, "q", x, context)
        k, v = once(self, "kv", context.decoding, lambda: [_to_heads(self, n, memory.states, context) for n in "kv"])
        q, k, v = _tapped_heads(self, q, _repeated(k, self.config.heads), _repeated(v, self.config.heads), context)
        # In the last layer, the mixer has kept only the target positions.
        targets, (at, length) = context.target_positions, positions_of(x, context.decoding)
        at, length = (targets.positions, targets.length) if targets else (at[None], length)
        inputs = AttentionInputs(q, k, v, at[..., None], memory.padding_mask, length, context, is_self=False)
        return _from_heads(self, softmax_attention(self, inputs), x, context)


def _to_heads(module: Sublayer, name: str, x: States, context: Context, pieces: int = 1) -> Heads:
    """Projects the states to the queries, the keys or the values of its heads."""
    config = module.config
    heads = config.heads if name == "q" else config.key_heads
    width = config.value_size if name == "v" else config.key_size
    y = Dense(heads * width, name not in config.frozen, name=name)(x, context)
    y = y.reshape(*x.shape[:2], heads, width).swapaxes(1, 2)
    if name != "v":
        y = switch(context.masks.qk_norm, lambda y: HeadNorm(pieces, name=f"{name}_norm")(y), y)
    return y


def _repeated(x: Heads, heads: int) -> Heads:
    """Repeats each head of keys or values for the query heads that share it."""
    return x if x.shape[1] == heads else jnp.repeat(x, heads // x.shape[1], axis=1)


def _tapped_heads(module: Sublayer, q: Heads, k: Heads, v: Heads, context: Context) -> list[Heads]:
    return [tapped(module, name, x, context) for name, x in zip("qkv", (q, k, v), strict=True)]


def _from_heads(module: Sublayer, mixed: Heads, x: States, context: Context) -> States:
    """Gates the heads, and projects them back to one state."""
    config, joined = module.config, mixed.swapaxes(1, 2).reshape(*x.shape[:2], -1)

    def gated(joined: Array) -> Array:
        return joined * jax.nn.sigmoid(Dense(joined.shape[-1], has_offset=False, name="gate")(x, context))

    joined = switch(context.masks.output_gate, gated, joined)
    if context.taps:
        heads = joined.reshape(*x.shape[:2], config.heads, -1).swapaxes(1, 2)
        joined = tapped(module, "heads", heads, context).swapaxes(1, 2).reshape(joined.shape)
    return Dense(config.d_model, "o" not in config.frozen, name="o")(joined, context)


class HeadNorm(nn.Module):
    """Applies RMSNorm to each piece of each head's queries or keys. The heads share one gain."""

    pieces: int

    @nn.compact
    def __call__(self, x: Heads) -> Heads:
        normalised = rms_norm(x.reshape(*x.shape[:-1], self.pieces, -1)).reshape(x.shape)
        return normalised * param(self, "gain", Tensor(x.shape[-1:], centre=1.0))[None, None, None]


class ShortConvolution(nn.Module):
    """Adds to each feature a weighted sum of its own last few values: a Canon layer (Allen-Zhu 2025)."""

    taps: int

    @nn.compact
    def __call__(self, x: States, padding_mask: PaddingMask, context: Context) -> States:
        # Row j weighs the token j places back.
        w = param(self, "w", Tensor((self.taps, x.shape[-1]), spread=self.taps**-0.5))
        if context.decoding:
            recent = cached(self, "inputs", x, context.decoding, last=self.taps)
            return x + (w[::-1][None] * recent).sum(1, keepdims=True)
        length, padded = x.shape[1], jnp.pad(x * padding_mask[..., None], ((0, 0), (self.taps - 1, 0), (0, 0)))
        return x + sum(w[j][None, None] * padded[:, self.taps - 1 - j :][:, :length] for j in range(self.taps))
