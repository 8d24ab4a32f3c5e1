"""Small questions about JAX's random keys and traced programs, which several packages ask."""

from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn


def is_key(array: Any) -> bool:
    """Whether an array, or the description of one, holds random keys."""
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def with_key_as_bits(array: Any) -> Any:
    """Gives a random key's bits, which a file can hold, and any other array as it is."""
    return jax.random.key_data(array) if is_key(array) else array


def bodies(equation: JaxprEqn) -> Iterator[Jaxpr]:
    """Yields the bodies of a loop, a branch or a call."""
    for setting in equation.params.values():
        for item in setting if isinstance(setting, tuple) else [setting]:
            if isinstance(item, ClosedJaxpr):
                yield item.jaxpr
            elif isinstance(item, Jaxpr):
                yield item
