"""Calls a part of a layer from a Flax Linen module, which holds its parameters."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from xorjax.core.tensors import Tensor
from xorjax.plugins.binding import Bound, Numbers
from xorjax.plugins.layer_part import Arguments, Lookup, Maps
from xorjax.plugins.parameters import is_dry_run, param, with_plain_start


def on_each_example(
    module: nn.Module, bound: Bound, numbers: Numbers, batched: Arguments, **shared: Any
) -> tuple[Any, Maps]:
    """Calls a part on each example of a batch, with its parameters in `module`. Gives its result and what it shows."""

    def of_example(lookup: Lookup, arrays: Arguments) -> tuple[Any, Maps]:
        maps: Maps = {}
        return bound.part.kind.call(bound, arrays | shared, numbers, lookup, maps), maps

    if not (module.is_mutable_collection("params") or is_dry_run(module)):
        return jax.vmap(partial(of_example, partial(param, module)))(batched)

    # Flax cannot create a parameter inside `jax.vmap`, so a first trace only finds out which there are.
    tensors: dict[str, Tensor] = {}

    def declare(name: str, tensor: Tensor) -> Array:
        tensors[name] = with_plain_start(name, tensor)
        return jnp.zeros(tensor.shape)

    shapes = jax.eval_shape(jax.vmap(partial(of_example, declare)), batched)
    created = {name: param(module, name, tensor) for name, tensor in tensors.items()}
    if is_dry_run(module):
        return jax.tree.map(jnp.zeros_like, shapes)
    return jax.vmap(partial(of_example, lambda name, _: created[name]))(batched)


def apply_part(module: nn.Module, bound: Bound, numbers: Numbers, batched: Arguments, **shared: Any) -> Any:
    """Gives a part's result on a batch, and leaves what it shows in "intermediates"."""
    result, maps = on_each_example(module, bound, numbers, batched, **shared)
    if maps:
        module.sow("intermediates", "maps", maps)
    return result


class PartModule(nn.Module):
    """Holds one part's parameters, under a name of its own."""

    bound: Any

    @nn.compact
    def __call__(self, numbers: Numbers, batched: Arguments, **shared: Any) -> Any:
        return apply_part(self, self.bound, numbers, batched, **shared)
