"""Finds out how this release of XLA rearranges arithmetic, so that generated code can round as it does.

Whether `41 / y` is 1 or just below it, where y is 41, decides what `floor` and `==` make of it.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np


class Rewrites(NamedTuple):
    takes_reciprocals: bool
    """Whether it multiplies by the reciprocal of any divisor that many elements share, and not only of a constant."""
    merges_factors: bool
    """Whether it turns (x a) b into x (a b), where a and b are constants."""


@functools.cache
def xla_rewrites() -> Rewrites:
    def probe(x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        # The reciprocal of 41 is rounded down, and the product of the two factors overflows.
        return x / y, (x - 41) * 1e30 * 1e30

    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        quotients, products = jax.device_get(jax.jit(probe)(np.full(2, 41, np.float32), np.full(1, 41, np.float32)))
    return Rewrites(takes_reciprocals=bool(quotients[0] != 1), merges_factors=bool(products[0] != 0))
