"""The Transformer as Flax Linen modules, from the whole model down to one layer. The sublayers have their own files.

These are the modules that train. They describe one run, and the engine maps them over seeds and masks with `jax.vmap`.

Two things are passed all the way down. `config` gives the sizes and the parts. `context` holds the masks that switch
parts on and off, dropout's random stream, and in decoding the position. A mask is either a Python value, and then a
part that is off is never built, or a traced array that differs between runs. `switch` and `choose` handle both.
So a module reads a traced field from `context.masks`, and never from `config`.
"""

import math
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import unflatten_dict
from jaxtyping import Array, ArrayLike, Float, Int

from xorjax.core.errors import InputError
from xorjax.core.tensors import Tensor
from xorjax.models.taps import LOGITS
from xorjax.models.transformer.attention import CrossAttention, Memory, SelfAttention
from xorjax.models.transformer.config import TransformerConfig
from xorjax.models.transformer.context import Context, dropout, plain_context, tapped
from xorjax.models.transformer.decoding import once, positions_of
from xorjax.models.transformer.layers import FeedForward, Normalisation, PaddingMask, States, part_module
from xorjax.models.transformer.mixer import Mixer
from xorjax.models.transformer.parts import bind_parts, takes_max_length
from xorjax.models.transformer.tensors import declared_tensors
from xorjax.parts import choose, switch
from xorjax.parts.positions import POSITIONS, acts_on_embeddings
from xorjax.plugins.linen import param
from xorjax.tasks.encoding import PAD

Tokens = Int[Array, "batch tokens"]


class Transformer(nn.Module):
    """An encoder, a decoder or both: token ids in, logits at each position out. Id 0 is padding.

    Its parameters are one flat dict, with names such as "decoder.0.self.q.w". A frozen one has a gradient of zero.

    Attributes:
        vocabulary: The number of token ids.
        max_length: The number of learned positions.
        logit_bias: A function or `file.py:function`, in the place of the config's.
        output_ids: The ids that get a logit. By default, all.
        value_positions: The places in the input whose tokens come with a number. Each place has a learned vector,
            and adds it to the token's embedding in proportion to that number.
    """

    config: TransformerConfig
    vocabulary: int
    max_length: int = 512
    logit_bias: Any = None
    output_ids: range | None = None
    value_positions: range = range(0)

    @nn.compact
    def __call__(
        self,
        tokens: Int[ArrayLike, "*batch tokens"],
        source: Int[ArrayLike, "*batch source"] | None = None,
        train: bool = False,
        context: Context | None = None,
        values: Float[ArrayLike, "*batch values"] | None = None,
    ) -> Float[Array, "*batch tokens outputs"]:
        """Gives the logits of one example or of a batch.

        Args:
            source: What the encoder of an encoder-decoder reads.
            train: Whether to apply dropout, which draws from the "dropout" key.
            context: The engine's traced masks and settings. It is no part of the public interface.
            values: A number for each of `value_positions`.
        """
        if (source is None) == (self.bound_config.kind == "encoder_decoder"):
            raise ValueError("`source` is needed by kind 'encoder_decoder', and by no other")
        tokens = jnp.asarray(tokens)
        chex.assert_rank(tokens, {1, 2})
        if source is not None:
            source = jnp.asarray(source)
            chex.assert_shape(source, (*tokens.shape[:-1], None))
        if (values is None) == bool(self.value_positions):
            raise ValueError("`values` are needed by a model with `value_positions`, and by no other")
        batch, sources = jax.tree.map(jnp.atleast_2d, (tokens, source))
        context = context or plain_context(self.config)._replace(depth=len(self.path), may_have_gaps=True)
        if values is not None:
            chex.assert_shape(values := jnp.asarray(values), (*tokens.shape[:-1], len(self.value_positions)))
            context = context._replace(values=jnp.atleast_2d(values))

        # Flax nests each submodule's parameters, but checkpoints have one flat dict. So the parameters are created
        # here, under the names that a dry run of the submodules gives, and are nested only for the call.
        if self.is_mutable_collection("params"):
            for name, tensor in declared_tensors(self.clone(parent=None, name=None), context, batch, sources).items():
                param(self, name, tensor)
        if train and (self.config.dropout or self.config.embedding_dropout or self.config.attention_dropout):
            context = context._replace(stream=jax.random.bits(self.make_rng("dropout"), dtype=jnp.uint32))
        logits = nn.map_variables(Transformer._logits, "params", _nested)(self, batch, sources, context)
        return logits if tokens.ndim == 2 else logits[0]

    @nn.compact
    def _logits(self, tokens: Tokens, source: Tokens | None, context: Context) -> Float[Array, "batch tokens outputs"]:
        """Embeds the tokens, runs the stacks, and scores the result against each output's embedding."""
        config, context = self.bound_config, context._replace(max_length=self.max_length)
        width, ids = config.d_model, self.logit_ids
        # Embeddings have variance 1 / d_model: scaled, they match the positions, and tied, they give unit logits.
        spread, trains = math.sqrt(3 / width), "embedding" not in config.frozen
        table = param(self, "embedding", Tensor((self.vocabulary, width), spread=spread, trains=trains))

        def run(stack: str, tokens: Tokens, context: Context, memory: Memory | None = None) -> States:
            rows = table[tokens]
            if self.value_positions and memory is None and not context.decoding:
                slopes = param(self, "slopes", Tensor((len(self.value_positions), width), spread=spread, trains=trains))
                rows = _with_values(rows, context.values, slopes, self.value_positions)
            x = rows * (width**0.5 if config.scale_embeddings else 1)
            layers = Stack(config, config.stacks[stack], is_causal=stack == "decoder", name=stack)
            return layers(x, _padding_mask(tokens, context), memory, context)

        if source is None:
            states = run(config.kind, tokens, context)
        else:
            of_source = context._replace(decoding=None, target_positions=None)
            encoded = once(self, "encoded", context.decoding, lambda: run("encoder", source, of_source))
            states = run("decoder", tokens, context, Memory(encoded, _padding_mask(source, of_source)))

        output, is_tied = table[ids.start : ids.stop], context.masks.tie_embeddings
        if is_tied is not True:
            output = jnp.where(is_tied, output, param(self, "output", Tensor(output.shape, spread=spread)))
        logits = (states.reshape(-1, width) @ output.T).reshape(*states.shape[:2], -1)
        return tapped(self, LOGITS, logits, context)

    @property
    def bound_config(self) -> TransformerConfig:
        """Gives the config with the parts' functions in the place of their names."""
        if not isinstance(self.config, TransformerConfig):
            raise InputError("config must be a TransformerConfig; for a dict, give TransformerConfig(**config)")
        return bind_parts(self.config, self.logit_bias)

    @property
    def logit_ids(self) -> range:
        """Gives `output_ids`, or its default."""
        ids = self.output_ids or range(self.vocabulary)
        if not (isinstance(ids, range) and ids.step == 1 and 0 <= ids.start < ids.stop <= self.vocabulary):
            raise InputError(f"output_ids = {ids}: should be a range of adjacent ids, within range({self.vocabulary})")
        return ids


class Stack(nn.Module):
    """The encoder or the decoder: positions, layers, and under pre-norm a last norm."""

    config: TransformerConfig
    layers: int
    is_causal: bool

    @nn.compact
    def __call__(self, x: States, padding_mask: PaddingMask, memory: Memory | None, context: Context) -> States:
        x = self._with_positions(x, context)
        x = dropout(self, x, context.masks.embedding_dropout, context)
        for index in range(self.layers):
            of_layer = context if index == self.layers - 1 else context._replace(target_positions=None)
            x = Layer(self.config, self.is_causal, index, name=str(index))(x, padding_mask, memory, of_layer)
        # A stack with no layers has not picked the target positions yet.
        x = context.at_targets(x)
        x = switch(context.masks.norm.get("pre"), lambda x: Normalisation(self.config, name="norm")(x, context), x)
        return tapped(self, "output", x, context)

    @nn.nowrap
    def _with_positions(self, x: States, context: Context) -> States:
        """Adds the positions to the embeddings. Schemes that act inside attention add nothing."""
        width, max_length, (at, length) = self.config.d_model, context.max_length, positions_of(x, context.decoding)
        if length > max_length and ("learned" in context.masks.positions or takes_max_length(self.config)):
            raise ValueError(f"expected at most {max_length} tokens, got {length}")

        def add(scheme: str, x: States) -> States:
            if table := POSITIONS[scheme].table:
                x += jnp.asarray(table(length, width), x.dtype)[at][None]
            if POSITIONS[scheme].is_learned:
                # They start with the variance of the sinusoids, 1/2.
                rows = param(self, "positions", Tensor((max_length, width), spread=math.sqrt(3 / 2)))
                x += rows.at[at].get(unique_indices=True)[None]
            return x

        x = choose(context.masks.positions, add, tapped(self, "embedding", x, context))
        if (plug_in := self.config.parts.get("positions")) and acts_on_embeddings(plug_in.part):
            x = part_module(plug_in, "positions", context)({"x": x}, at=at, max_length=max_length)
        return x


class Layer(nn.Module):
    """The mixer, then cross-attention if there is a memory, and then the feed-forward layer."""

    config: TransformerConfig
    is_causal: bool
    index: int

    @nn.compact
    def __call__(self, x: States, padding_mask: PaddingMask, memory: Memory | None, context: Context) -> States:
        mixer = SelfAttention if self.config.mixer_of(self.index) == "attention" else Mixer
        x = tapped(self, "residual", x, context)
        x = mixer(self.config, self.is_causal, self.index, name="self")(x, context, padding_mask)
        if memory is not None:
            x = CrossAttention(self.config, name="cross")(x, context, memory)
        return switch(context.masks.feed_forward, lambda x: FeedForward(self.config, name="ff")(x, context), x)


def _with_values(rows: States, values: Float[Array, "batch values"], slopes: Array, positions: range) -> States:
    """Adds each value, times its learned vector, to the embedding at its position."""
    before, after = positions.start, rows.shape[1] - positions.stop
    return rows + jnp.pad(values[..., None] * slopes[None], ((0, 0), (before, after), (0, 0)))


def _padding_mask(tokens: Tokens, context: Context) -> PaddingMask:
    if context.decoding:
        # It covers the whole cache, whose empty end is in the future and so hidden already.
        return jnp.ones((1, context.decoding.length), bool)
    return jnp.not_equal(tokens, PAD) if context.is_padded else jnp.ones((1, tokens.shape[1]), bool)


def _nested(variables: dict[str, Any]) -> dict[str, Any]:
    return {collection: unflatten_dict(flat, sep=".") for collection, flat in variables.items()}
