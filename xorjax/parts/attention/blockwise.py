"""Attention to long inputs, for one block of queries after another (Rabe and Staats 2021).

No query's result depends on another's, so the values are those of the plain way. A block's scores are computed again
for the gradient instead of being kept, and memory then grows with the length and not with its square.
"""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

BLOCK = 128
"""The most queries in a block."""
LONGEST_PLAIN = 511
"""Up to this many queries, all the scores at once take little memory and less time."""

Queries = TypeVar("Queries")


def is_long(queries: int) -> bool:
    """Whether so many queries are worth cutting into blocks."""
    return queries > LONGEST_PLAIN


def in_blocks(attend: Callable[[Queries], Array], queries: Queries) -> Array:
    """Gives `attend(queries)`. Its result, and every array of `queries`, has the queries on its last axis but one."""
    count = jax.tree.leaves(queries)[0].shape[-2]
    blocks = math.ceil(count / BLOCK)
    size = math.ceil(count / blocks)

    def split(x: Array) -> Array:
        # Copies of the last query fill the last block, and their results are dropped.
        spare = jnp.repeat(x[..., -1:, :], blocks * size - count, -2)
        return jnp.moveaxis(jnp.concatenate([x, spare], -2).reshape(*x.shape[:-2], blocks, size, -1), -3, 0)

    mixed = jax.lax.map(jax.checkpoint(attend, prevent_cse=False), jax.tree.map(split, queries))
    return jnp.moveaxis(mixed, 0, -3).reshape(*mixed.shape[1:-2], blocks * size, -1)[..., :count, :]
