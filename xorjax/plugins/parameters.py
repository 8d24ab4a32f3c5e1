"""Declares a Linen module's parameters so that the engine can read how each starts and whether it trains."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from xorjax.core.tensors import Tensor

DECLARED = "declared"
"""In a dry run, which makes this collection alone mutable, a module notes each `Tensor` there and uses zeros."""


def is_dry_run(module: nn.Module) -> bool:
    return module.scope is not None and module.scope.mutable == DECLARED


def param(module: nn.Module, name: str, tensor: Tensor) -> Array:
    """Gives a parameter of the module. One that does not train has a gradient of zero."""
    if is_dry_run(module):
        module.put_variable(DECLARED, name, tensor)
        return jnp.zeros(tensor.shape)
    value: Array = module.get_variable("params", name)
    # `module.param` traces the random draw again at every call, so it is left to create, unbox or refuse a value.
    if getattr(value, "shape", None) != tensor.shape:
        value = module.param(name, lambda key: _draw(key, tensor))
    return jnp.asarray(value) if tensor.trains else jax.lax.stop_gradient(value)


def with_plain_start(name: str, tensor: Tensor) -> Tensor:
    """Gives a tensor that is being declared, if the host can draw its initial value."""
    if not all(isinstance(value, int | float | np.number) for value in (tensor.centre, tensor.spread)):
        raise TypeError(
            f"the parameter {name!r} needs plain numbers as init and spread; add any array to it afterwards"
        )
    return tensor._replace(centre=float(tensor.centre), spread=float(tensor.spread))


def _draw(key: Array, tensor: Tensor) -> Array:
    return tensor.centre + tensor.spread * jax.random.uniform(key, tensor.shape, minval=-1, maxval=1)
