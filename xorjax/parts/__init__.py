"""The exchangeable parts of a model and of its training, and the functions that switch a part on or off.

A flag is either a Python value, which selects code, or a traced array, which masks it.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

Choice = Mapping[str, Any]
"""A flag for each of the alternatives that may be chosen. Exactly one is on."""


def as_choice(option: Any) -> Choice:
    """Gives the flags of an option that is traced in a group, and is a plain value in a model that runs alone."""
    return option if isinstance(option, Mapping) else {str(option): True}


def may_be_on(flag: Any) -> bool:
    """Whether the part behind a flag must be built."""
    return isinstance(flag, jax.Array) or bool(flag)


def switch(flag: Any, part: Callable[[Array], Array], x: Array, otherwise: Array | None = None) -> Array:
    """Gives `part(x)` where the flag is on. Where it is off, it gives `otherwise`, which defaults to `x`."""
    otherwise = x if otherwise is None else otherwise
    if not isinstance(flag, jax.Array):
        return part(x) if flag else otherwise
    # A part that is off sees zeros: an overflow inside it would put NaN in the gradient even if unused.
    return jnp.where(flag, part(jnp.where(flag, x, 0)), otherwise)


def choose(choice: Choice, apply: Callable[[str, Array], Array], x: Array) -> Array:
    """Gives `apply(name, x)` for the alternative that is on."""
    result = x
    for name, flag in choice.items():
        result = switch(flag, partial(apply, name), x, result)
    return result
