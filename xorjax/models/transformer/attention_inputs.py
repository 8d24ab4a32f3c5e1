"""Mixes the heads' values, by the softmax or by an attention function, and chooses the way that suits the length."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from xorjax.core.tensors import Tensor
from xorjax.models.transformer.context import Context, dropout, full_name, tapped, with_scanning
from xorjax.models.transformer.layers import PaddingMask, States
from xorjax.parts import choose, may_be_on
from xorjax.parts.attention import TAKE_ONE_QUERY, AttentionPart
from xorjax.parts.attention.blockwise import in_blocks, is_long
from xorjax.parts.attention.fused import Heads, fused_attention
from xorjax.parts.attention.scores import SCORE_SCALES, Term, attention_weights, dense, logits, product
from xorjax.parts.noise import Rows
from xorjax.parts.positions import POSITIONS
from xorjax.plugins.binding import Bound
from xorjax.plugins.linen import is_dry_run, param

# Four stairs leave out 3/8 of a causal attention's scores. With few queries, that does not repay their code.
_STAIRS, _LEAST_IN_STAIRS = 4, 48


class AttentionInputs(NamedTuple):
    """All that decides what some queries read. An array over all queries and keys is made only when it is asked for."""

    q: Heads
    k: Heads
    v: Heads
    query_positions: Int[Array, "#batch queries 1"]
    padding_mask: PaddingMask
    """It covers the keys."""
    length: int
    """The length of the sequence from which the queries come."""
    context: Context
    is_causal: bool = False
    is_self: bool = True
    """Whether queries and keys are of one sequence, so that windows and distances apply."""
    bias: Mapping[str, Term] = MappingProxyType({})
    """A logit bias's terms."""

    @property
    def visible(self) -> Bool[Array, "batch queries keys"]:
        """Marks the keys that each query may see."""
        at, keys, window = self.query_positions, self.k.shape[2], self.context.masks.window
        behind, visible = at - jnp.arange(keys)[None, None], self.padding_mask[:, None]
        if self.is_causal:
            visible &= behind >= 0
        if self.is_self and may_be_on(window):
            # A padded query keeps its keys, so that no row is empty.
            is_real_query = jnp.take_along_axis(self.padding_mask[..., None], at, 1, mode="clip")
            visible &= (window == 0) | (jnp.abs(behind) < window) | ~is_real_query
        return jnp.broadcast_to(visible, (len(self.q), self.q.shape[2], keys))

    @property
    def terms(self) -> dict[str, Term]:
        """Gives what is added to the logits, by name."""
        (batch, heads, *_), terms = self.q.shape, dict(self.bias)
        for scheme, is_on in self.context.masks.positions.items():
            if self.is_self and (add := POSITIONS[scheme].logits):
                added = add(heads, self.query_positions[..., 0], self.k.shape[2])
                terms |= {name: jnp.broadcast_to(is_on * x, (batch, *x.shape[1:])) for name, x in added.items()}
        return terms

    @property
    def scaled_q(self) -> Heads:
        visible = self.visible
        return choose(self.context.masks.score_scale, lambda name, q: SCORE_SCALES[name](q, visible), self.q)

    @property
    def scores(self) -> Float[Array, "batch heads queries keys"]:
        return logits(self.scaled_q, self.k, self.terms.values())

    def at_targets(self) -> "AttentionInputs":
        """Keeps the queries at the context's target positions."""
        if not (targets := self.context.target_positions):
            return self
        bias = {n: (targets.of(t[0]), t[1]) if isinstance(t, tuple) else targets.of(t) for n, t in self.bias.items()}
        return self._replace(q=targets.of(self.q), query_positions=targets.positions[..., None], bias=bias)

    def in_stairs(self) -> Iterator["AttentionInputs"]:
        """Cuts a causal attention's queries into a few parts, each with the keys up to its end."""
        for start, stop in itertools.pairwise(self.length * stair // _STAIRS for stair in range(_STAIRS + 1)):
            q, at = self.q[:, :, start:stop], self.query_positions[:, start:stop]
            k, v, real = self.k[:, :, :stop], self.v[:, :, :stop], self.padding_mask[:, :stop]
            yield self._replace(q=q, k=k, v=v, query_positions=at, padding_mask=real)


def softmax_attention(module: nn.Module, inputs: AttentionInputs) -> Heads:
    """Gives each head's weighted sum of the values. Where the mask `softmax` is off, the scores are the weights."""
    context = inputs.context
    sink = _sink(module, inputs)

    def attend(inputs: AttentionInputs, is_shown: bool) -> Heads:
        weights = attention_weights(inputs.scores, inputs.visible, context.masks.softmax, sink)
        weights = tapped(module, "weights", weights, context)
        if is_shown:
            _show(module, inputs, weights)
        return product(_drop_weights(module, weights, inputs), inputs.v)

    if _suits_stairs(inputs):
        return jnp.concatenate([attend(stair, False) for stair in inputs.in_stairs()], 2)
    if not _suits_blocks(module, inputs):
        return attend(inputs, is_shown=True)
    if context.may_fuse and _suits_cudnn(inputs):
        return fused_attention(inputs.scaled_q, inputs.k, inputs.v, inputs.padding_mask, inputs.is_causal)
    return _blockwise(module, inputs, attend)


def function_attention(module: nn.Module, bound: Bound, inputs: AttentionInputs, x: States, layer: int) -> Heads:
    """Calls an attention function, built in or plugged in. Only one that treats each query alone is given blocks."""
    numbers, sink = bound.select(inputs.context.numbers), _sink(module, inputs)
    shared: dict[str, Any] = {"causal": inputs.is_causal, "layer": layer, "max_length": inputs.context.max_length}
    shared["sink"] = jnp.full(inputs.q.shape[1], -jnp.inf) if sink is None else sink

    def attend(inputs: AttentionInputs, is_shown: bool) -> Heads:
        arrays = _function_arguments(module, bound, inputs, x)
        if not is_shown:
            # This is a block, and Flax lets no bound module be called inside a loop of JAX's.
            variables = {"params": module.variables["params"].get("attention", {})}
            return AttentionPart(bound, parent=None).apply(variables, numbers, arrays, **shared)[0]
        call = partial(AttentionPart(bound, name="attention"), numbers, arrays, **shared)
        mixed, weights = with_scanning(module, inputs.context, call) if bound.carries_state else call()
        _show(module, inputs, weights, has_scores=bound.part.takes("scores"))
        return mixed

    if bound.part.function in TAKE_ONE_QUERY and _suits_blocks(module, inputs):
        return _blockwise(module, inputs, attend)
    return attend(inputs, is_shown=True)


def _function_arguments(module: nn.Module, bound: Bound, inputs: AttentionInputs, x: States) -> dict[str, Any]:
    """Gives an attention function's arrays, with those of the costly ones that it takes."""
    takes, context, (q, k, v, *_) = bound.part.takes, inputs.context, inputs
    arrays: dict[str, Any] = {"x": x, "q": q, "k": k, "v": v, "visible": inputs.visible, "kept": None}
    arrays["real"] = jnp.broadcast_to(inputs.padding_mask, (len(x), k.shape[2]))
    if takes("scores"):
        arrays["scores"] = inputs.scores
    if takes("half_scores"):
        halves = zip(jnp.split(q, 2, -1), jnp.split(k, 2, -1), strict=True)
        arrays["half_scores"] = jnp.stack([inputs._replace(q=q, k=k).scores for q, k in halves], 1)
    if takes("dropout") and context.stream is not None and may_be_on(context.masks.attention_dropout):
        arrays["kept"] = _drop_weights(module, jnp.ones((*q.shape[:3], k.shape[2]), q.dtype), inputs)
    return arrays


def _sink(module: nn.Module, inputs: AttentionInputs) -> Array | None:
    """Gives each head's sink logit, which is -inf in the runs that have no sink."""
    if not may_be_on(is_on := inputs.context.masks.sink):
        return None
    return jnp.where(is_on, param(module, "sink", Tensor((inputs.q.shape[1],))), -jnp.inf)


def _drop_weights(module: nn.Module, weights: Array, inputs: AttentionInputs) -> Array:
    rows = None if weights.shape[2] == inputs.length else Rows(inputs.query_positions[..., 0], inputs.length)
    return dropout(module, weights, inputs.context.masks.attention_dropout, inputs.context, "weights", rows=rows)


def _show(module: nn.Module, inputs: AttentionInputs, weights: Array | None, has_scores: bool = True) -> None:
    """Leaves an attention's arrays in "intermediates", if the caller has asked for those."""
    if module.is_mutable_collection("intermediates"):
        terms = OrderedDict(base=logits(inputs.scaled_q, inputs.k)) if has_scores else OrderedDict()
        terms.update((name, dense(term)) for name, term in inputs.terms.items())
        arrays = {"q": inputs.q, "k": inputs.k, "v": inputs.v, "visible": inputs.visible}
        module.sow("intermediates", "shown", arrays | {"weights": weights, "terms": terms})


def _suits_stairs(inputs: AttentionInputs) -> bool:
    """Whether generated code gains by leaving out keys that lie in the future, and nothing needs all of them."""
    context, queries = inputs.context, inputs.q.shape[2]
    is_whole = inputs.is_causal and queries == inputs.length >= _LEAST_IN_STAIRS and not is_long(queries)
    # Dropout's draws follow from the number of keys.
    trains_in_lanes = context.scan_form == "by_token"
    return trains_in_lanes and is_whole and not (inputs.bias or may_be_on(context.masks.attention_dropout))


def _suits_blocks(module: nn.Module, inputs: AttentionInputs) -> bool:
    """Whether there are many queries, and nothing needs the scores of all of them at once."""
    shows_all = module.is_mutable_collection("intermediates") and inputs.context.shown_queries is None
    is_tapped = full_name(module, inputs.context, "weights") in inputs.context.taps
    return is_long(inputs.q.shape[2]) and not (inputs.bias or shows_all or is_tapped or is_dry_run(module))


def _blockwise(module: nn.Module, inputs: AttentionInputs, attend: Callable[[AttentionInputs, bool], Heads]) -> Heads:
    """Calls `attend` on each block of queries, and once more on the first queries if the caller wants to see those."""
    q, at, count = inputs.q, inputs.query_positions, inputs.context.shown_queries
    if module.is_mutable_collection("intermediates"):
        attend(inputs._replace(q=q[:, :, :count], query_positions=at[:, :count]), True)
    return in_blocks(lambda block: attend(inputs._replace(q=block[0], query_positions=block[1]), False), (q, at))


def _suits_cudnn(inputs: AttentionInputs) -> bool:
    """Whether this is plain softmax attention, in every run of the group."""
    masks, (_, _, queries, d_k) = inputs.context.masks, inputs.q.shape
    is_plain = masks.softmax is True and not any(map(may_be_on, (masks.sink, masks.attention_dropout)))
    has_distances = may_be_on(masks.window) or any(POSITIONS[name].logits for name in masks.positions)
    # The kernel takes a query's row for its position.
    knows_positions = queries == inputs.length or not inputs.is_causal
    return is_plain and knows_positions and not (inputs.is_self and has_distances) and d_k == inputs.v.shape[3]
