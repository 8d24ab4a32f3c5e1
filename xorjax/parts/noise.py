"""Counter-based random bits for batches and dropout.

On a CPU, JAX's Threefry adds a second of compile time for each call site, and dropout's masks then cost more
than the layers that they sit in. A 32-bit integer hash fuses into the arithmetic around it.
"""

import math
import zlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from xorjax.parts import may_be_on

_SHUFFLE_ROUNDS = 32


def _mix(x: Array) -> Array:
    """Applies MurmurHash3's finaliser, a bijection in which each input bit flips each output bit half the time."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def substream(stream: Array, tag: Array | str) -> Array:
    """Derives an independent stream for each tag, which is a name or a traced number."""
    number = np.uint32(zlib.crc32(tag.encode())) if isinstance(tag, str) else tag.astype(jnp.uint32)
    return _mix(_mix(jnp.asarray(stream) + np.uint32(0x9E3779B9)) ^ number)


class Rows(NamedTuple):
    """Says which rows of a larger array an array holds, along its last axis but one."""

    at: Array
    """The rows' numbers, of shape (batch, rows), or (1, rows) for all the examples."""
    out_of: int


def random_bits(stream: Array, shape: tuple[int, ...], part: Any = 0, rows: Rows | None = None) -> Array:
    """Draws that `part` of a longer sequence, so that the bits do not depend on how many devices share a batch.

    Nor do they depend on which `rows` are computed together.
    """
    if rows is None:
        counters, size = _counted(shape), math.prod(shape)
    else:
        *stack, _, columns = shape
        at = jnp.expand_dims(rows.at.astype(jnp.uint32), (*range(1, len(stack)), -1))
        row_numbers = _counted((*stack, 1, 1)) * np.uint32(rows.out_of) + at
        counters = row_numbers * np.uint32(columns) + _counted((1,) * len(stack) + (1, columns))
        size = math.prod(stack) * rows.out_of * columns
    if may_be_on(part):
        counters += jnp.asarray(part, jnp.uint32) * np.uint32(size % 2**32)
    return _mix(_mix(counters) ^ stream)


def _counted(shape: tuple[int, ...]) -> Array:
    return jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)


def shuffled(stream: Array, places: Array, count: int) -> Array:
    """Gives what a random order of `range(count)` has at these places, without making the rest of it.

    This is the swap-or-not shuffle (Hoang et al. 2012). Each round pairs all numbers up, and swaps half of the pairs.
    """

    def one_round(number: Array, places: Array) -> Array:
        key = substream(stream, number)
        partners = (key % np.uint32(count) + np.uint32(count) - places) % np.uint32(count)
        return jnp.where(substream(key, jnp.maximum(places, partners)) & 1 == 1, partners, places)

    result: Array = jax.lax.fori_loop(jnp.int32(0), _SHUFFLE_ROUNDS, one_round, jnp.asarray(places).astype(jnp.uint32))
    return result.astype(jnp.int32)


def dropout(x: Array, rate: Any, stream: Array | None, site: str, part: Any = 0, rows: Rows | None = None) -> Array:
    """Zeroes entries at that rate, and scales up the rest. With no stream, as in evaluation, it drops nothing."""
    if stream is None or not may_be_on(rate):
        return x
    # 24 bits, so that the comparison is exact in float32.
    draws = (random_bits(substream(stream, site), x.shape, part, rows) >> 8).astype(jnp.int32).astype(jnp.float32)
    return jnp.where(draws >= rate * 2**24, x * (1 / (1 - rate)), 0)
