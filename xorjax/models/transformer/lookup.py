"""What an attention's queries read. The arrays over all queries and keys are made only when they are asked for."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from xorjax.models.transformer.context import Context
from xorjax.models.transformer.layers import Real
from xorjax.parts.attention.scores import SCORE_SCALES, Term, logits
from xorjax.parts.biases.contract import Terms
from xorjax.parts.positions import POSITIONS
from xorjax.parts.switching import choose, may_be_on

Heads = Float[Array, "batch heads tokens width"]


class Queries(NamedTuple):
    """Some of an attention's queries. Both arrays have them on the last axis but one."""

    q: Heads
    at: Int[Array, "#batch queries 1"]
    """Their positions."""


class Lookup(NamedTuple):
    """All that decides what the heads read."""

    queries: Queries
    k: Heads
    v: Heads
    real: Real
    """Of the keys."""
    length: int
    """Of the sequence from which the queries come."""
    context: Context
    is_self: bool = True
    """Whether queries and keys are of one sequence, so that windows and distances apply."""
    is_causal: bool = False
    bias: Mapping[str, Term] = MappingProxyType({})
    """A logit bias's terms."""

    @property
    def visible(self) -> Bool[Array, "batch queries keys"]:
        """Marks the keys that each query may see."""
        (q, at), keys, window = self.queries, self.k.shape[2], self.context.masks.window
        behind, visible = at - jnp.arange(keys)[None, None], self.real[:, None]
        if self.is_causal:
            visible &= behind >= 0
        if self.is_self and may_be_on(window):
            # A padded query keeps its keys, so that no row is empty.
            is_real_query = jnp.take_along_axis(self.real[..., None], at, 1, mode="clip")
            visible &= (window == 0) | (jnp.abs(behind) < window) | ~is_real_query
        return jnp.broadcast_to(visible, (len(q), q.shape[2], keys))

    @property
    def terms(self) -> Terms:
        """What is added to the logits, by name."""
        (q, at), terms = self.queries, dict(self.bias)
        for name, is_on in self.context.masks.positions.items():
            if self.is_self and (add := POSITIONS[name].logits):
                of_examples = add(q.shape[1], at[..., 0], self.k.shape[2])
                terms |= {own: jnp.broadcast_to(is_on * x, (len(q), *x.shape[1:])) for own, x in of_examples.items()}
        return terms

    @property
    def scaled_q(self) -> Heads:
        scales, visible = self.context.masks.score_scale, self.visible
        return choose(scales, lambda name, q: SCORE_SCALES[name](q, visible), self.queries.q)

    @property
    def scores(self) -> Float[Array, "batch heads queries keys"]:
        return logits(self.scaled_q, self.k, self.terms.values())

    @property
    def suits_fused_kernel(self) -> bool:
        """Whether this is plain softmax attention, in every run of the group."""
        masks, q = self.context.masks, self.queries.q
        is_plain = masks.softmax is True and not any(map(may_be_on, (masks.sink, masks.attention_dropout)))
        has_distances = may_be_on(masks.window) or any(POSITIONS[name].logits for name in masks.positions)
        # The kernel takes a query's row for its position.
        knows_positions = q.shape[2] == self.length or not self.is_causal
        return is_plain and knows_positions and not (self.is_self and has_distances) and q.shape[3] == self.v.shape[3]

    def of_asked_queries(self) -> "Lookup":
        if not (asked := self.context.asked):
            return self
        bias = {name: (asked.of(t[0]), t[1]) if isinstance(t, tuple) else asked.of(t) for name, t in self.bias.items()}
        return self._replace(queries=Queries(asked.of(self.queries.q), asked.positions[..., None]), bias=bias)

    def of_first_queries(self) -> "Lookup":
        count = self.context.shown
        return self._replace(queries=Queries(self.queries.q[:, :, :count], self.queries.at[:, :count]))

    def halves(self) -> list["Lookup"]:
        pairs = zip(jnp.split(self.queries.q, 2, -1), jnp.split(self.k, 2, -1), strict=True)
        return [self._replace(queries=self.queries._replace(q=q), k=k) for q, k in pairs]
