"""From queries and keys to attention weights, for one example."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from xorjax.models.layers import product
from xorjax.models.switching import switch
from xorjax.models.transformer_config import Flags


def attention_weights(
    q: Float[Array, "heads queries d_k"],
    k: Float[Array, "heads keys d_k"],
    visible: Bool[Array, "queries keys"],
    flags: Flags,
    logit_bias: Array | None = None,
) -> Float[Array, "heads queries keys"]:
    """A hidden key's weight is exactly zero, with or without softmax."""
    q = switch(flags.scale_by_width, lambda q: q * q.shape[-1] ** -0.5, q)
    # n counts the keys that this query sees, so neither padding nor the future can change it.
    q = switch(flags.scale_by_length, lambda q: q * jnp.log(visible.sum(-1, q.dtype).clip(1))[None, :, None], q)
    scores = product(q, k.mT)
    if logit_bias is not None:
        scores += logit_bias
    return switch(
        flags.softmax,
        lambda s: _softmax(jnp.where(visible[None], s, -jnp.inf)),
        scores,
        jnp.where(visible[None], scores, 0),
    )


@jax.custom_vjp
def _softmax(scores: Array) -> Array:
    """A row that is all -inf gives zeros."""
    limits = jnp.finfo(scores.dtype)
    powers = jnp.exp(scores - jnp.maximum(scores.max(-1, keepdims=True), limits.min))
    return powers * (1 / jnp.maximum(powers.sum(-1, keepdims=True), 1))


def _softmax_forward(scores: Array) -> tuple[Array, Array]:
    weights = _softmax(scores)
    return weights, weights


def _softmax_backward(weights: Array, grads: Array) -> tuple[Array]:
    return (weights * (grads - (weights * grads).sum(-1, keepdims=True)),)


_softmax.defvjp(_softmax_forward, _softmax_backward)
