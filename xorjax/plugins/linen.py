"""Holds parameters in Flax Linen modules: those of the built-in models, and those that a part asks for."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from xorjax.core.tensors import Tensor
from xorjax.plugins.binding import Bound, Numbers
from xorjax.plugins.layer_part import Arguments, Maps
from xorjax.plugins.probing import ParamGetter, trace_params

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
        uniform = partial(jax.random.uniform, shape=tensor.shape, minval=-1, maxval=1)
        value = module.param(name, lambda key: tensor.centre + tensor.spread * uniform(key))
    return jnp.asarray(value) if tensor.trains else jax.lax.stop_gradient(value)


def vmap_part(module: nn.Module, bound: Bound, numbers: Numbers, batched: Arguments, **shared: Any) -> tuple[Any, Maps]:
    """Calls a part on each example of a batch, with its parameters in `module`. Gives its result and what it shows."""

    def on_example(get_param: ParamGetter, arrays: Arguments) -> tuple[Any, Maps]:
        maps: Maps = {}
        return bound.part.kind.call(bound, arrays | shared, numbers, get_param, maps), maps

    def on_batch(get_param: ParamGetter, arrays: Arguments) -> tuple[Any, Maps]:
        return jax.vmap(partial(on_example, get_param))(arrays)

    if not (module.is_mutable_collection("params") or is_dry_run(module)):
        return on_batch(partial(param, module), batched)
    # Flax cannot create a parameter inside `jax.vmap`, so a first trace only finds out which there are.
    tensors, shapes = trace_params(on_batch, batched)
    params = {name: param(module, name, tensor) for name, tensor in tensors.items()}
    if is_dry_run(module):
        return jax.tree.map(jnp.zeros_like, shapes)
    return on_batch(lambda name, _: params[name], batched)


def apply_part(module: nn.Module, bound: Bound, numbers: Numbers, batched: Arguments, **shared: Any) -> Any:
    """Gives a part's result on a batch, and leaves what it shows in "intermediates"."""
    result, maps = vmap_part(module, bound, numbers, batched, **shared)
    if maps:
        module.sow("intermediates", "maps", maps)
    return result


class PartModule(nn.Module):
    """Holds one part's parameters, under a name of its own."""

    bound: Any

    @nn.compact
    def __call__(self, numbers: Numbers, batched: Arguments, **shared: Any) -> Any:
        return apply_part(self, self.bound, numbers, batched, **shared)
