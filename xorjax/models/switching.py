"""Flags that are either Python values, which select code, or traced arrays, which mask it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def may_be_on(flag: Any) -> bool:
    return isinstance(flag, jax.Array) or bool(flag)


def switch(flag: Any, part: Callable[[Array], Array], x: Array, otherwise: Array | None = None) -> Array:
    """`part(x)` where the flag is on. Where it is off, `otherwise`, which defaults to `x`."""
    otherwise = x if otherwise is None else otherwise
    if not isinstance(flag, jax.Array):
        return part(x) if flag else otherwise
    # A part that is off sees zeros: an overflow inside it would put NaN in the gradient even if unused.
    return jnp.where(flag, part(jnp.where(flag, x, 0)), otherwise)
