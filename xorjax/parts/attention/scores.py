"""Turns queries and keys into attention weights. Any leading axes are a batch."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from xorjax.parts import switch
from xorjax.plugins.finding import PartKind

Term = Array | tuple[Array, Array]
"""A term of the logits: (heads, queries, keys), or factors (heads, tokens, rank) that stand for `left @ right.mT`."""


def _by_width(q: Array, visible: Array) -> Array:
    return q * q.shape[-1] ** -0.5


def _by_width_and_length(q: Array, visible: Array) -> Array:
    # n counts the keys that this query sees, so neither padding nor the future can change it.
    n = visible.sum(-1, q.dtype).clip(1)
    return _by_width(q, visible) * jnp.log(n)[..., None, :, None]


SCORE_SCALES = PartKind("score_scale", {"none": lambda q, _: q, "sqrt_d": _by_width, "log_n": _by_width_and_length})


def logits(
    q: Float[Array, "*batch heads queries d_k"], k: Float[Array, "*batch heads keys d_k"], terms: Iterable[Term] = ()
) -> Float[Array, "*batch heads queries keys"]:
    """Gives q k^T + terms."""
    terms = list(terms)
    # Terms that come as two factors join the product, as further columns of q and k.
    factors = [(q, k), *(term for term in terms if isinstance(term, tuple))]
    left, right = (jnp.concatenate(side, -1) for side in zip(*factors, strict=True))
    return sum((term for term in terms if not isinstance(term, tuple)), product(left, right.mT))


def attention_weights(
    scores: Float[Array, "*batch heads queries keys"],
    visible: Bool[Array, "*batch queries keys"],
    softmax: Any = True,
    sink: Float[Array, " heads"] | None = None,
) -> Float[Array, "*batch heads queries keys"]:
    """Gives the softmax of the scores, or without `softmax` the scores. A hidden key's weight is exactly zero.

    A `sink` is one more logit for each head, which takes its share of the weight and belongs to no key.
    """
    visible = visible[..., None, :, :]

    def normalised(scores: Array) -> Array:
        scores = jnp.where(visible, scores, -jnp.inf)
        if sink is None:
            return _softmax(scores)
        column = jnp.broadcast_to(sink[:, None, None], (*scores.shape[:-1], 1))
        return _softmax(jnp.concatenate([scores, column], -1))[..., :-1]

    return switch(softmax, normalised, scores, jnp.where(visible, scores, 0))


def dense(term: Term) -> Array:
    """Multiplies out a term that comes as two factors."""
    return term[0] @ term[1].mT if isinstance(term, tuple) else term


@jax.custom_jvp
def _softmax(scores: Array) -> Array:
    """Softmax over the last axis, in which a row that is all -inf gives zeros."""
    top = jnp.maximum(scores.max(-1, keepdims=True), jnp.finfo(scores.dtype).min)
    powers = jnp.exp(scores - top)
    return powers * (1 / jnp.maximum(powers.sum(-1, keepdims=True), 1))


@_softmax.defjvp
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # Written so that its transpose is weights * (grads - (weights * grads).sum()), which XLA fuses well.
    weights = _softmax(*primals)
    weighted = weights * tangents[0]
    return weights, weighted - weights * weighted.sum(-1, keepdims=True)


@jax.custom_jvp
def product(a: Array, b: Array) -> Array:
    """Gives `a @ b` for stacks of small matrices, with a gradient that XLA's CPU backend computes quickly."""
    return a @ b


def _contract(x: Array, y: Array, axis: int) -> Array:
    """Multiplies two stacks of matrices by summing over the same axis of both."""
    stack = tuple(range(x.ndim - 2))
    return jax.lax.dot_general(x, y, (((x.ndim + axis,), (y.ndim + axis,)), (stack, stack)))


def _tangent_of_right(tangent: Array, _: Array, a: Array, b: Array) -> Array:
    # Both forms equal `a @ tangent`, whose own transpose sums over rows and so misses XLA's fast kernel. Theirs
    # transpose only the narrower array, and the barrier keeps XLA from undoing that.
    if a.shape[-1] <= b.shape[-1]:
        return _contract(a.mT, jax.lax.optimization_barrier(tangent), -2)
    return _contract(jax.lax.optimization_barrier(tangent.mT), a, -1).mT


product.defjvps(lambda tangent, _, a, b: _contract(tangent, b.mT, -1), _tangent_of_right)
