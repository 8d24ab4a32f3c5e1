"""What the Transformer keeps from one step of decoding to the next, in the Flax collections "memory" and "cache".

Outside decoding the step is None, and nothing is kept.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array


class DecodingStep(NamedTuple):
    """Says that a call gets the one token at `position`, and that the cache has room for `length` tokens."""

    position: Array
    length: int


def positions_of(x: Array, step: DecodingStep | None) -> tuple[Array, int]:
    """Gives the positions of a batch's states, and the length of their whole sequence."""
    return (step.position[None], step.length) if step else (jnp.arange(x.shape[1]), x.shape[1])


def once(module: nn.Module, name: str, step: DecodingStep | None, compute: Callable[[], Any]) -> Any:
    """Calls `compute`. In decoding it does so at the first step only, as suits all that follows from the source."""
    return module.variable("memory", name, compute).value if step else compute()


def cached(module: nn.Module, name: str, new: Array, step: DecodingStep | None, last: int = 0) -> Array:
    """Writes one token's array into the cache, and gives the arrays of all the positions. This is the KV cache.

    With `last`, it holds only so many positions, which end at this token's. Those before the first token are zero.
    """
    if step is None:
        return new
    cache = module.variable("cache", name, jnp.zeros, (*new.shape[:-2], last or step.length, new.shape[-1]), new.dtype)
    if last:
        cache.value = jnp.concatenate([cache.value[..., 1:, :], new], -2)
    else:
        cache.value = jax.lax.dynamic_update_slice_in_dim(cache.value, new, step.position, -2)
    return cache.value


def rereading(module: nn.Module, x: Array, step: DecodingStep | None, compute: Callable[[Array], Array]) -> Array:
    """Gives `compute(x)` for a function that knows nothing of caches, and must not look ahead.

    In decoding, it reads the whole prefix again at each step, and one row of its result is kept.
    """
    result = compute(cached(module, "inputs", x, step))
    return result[:, step.position, None] if step else result
