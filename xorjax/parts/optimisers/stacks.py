"""Shows an optimiser the layers of a stack one by one, so that they train as separate layers do."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

Stacks = tuple[tuple[str, tuple[int, ...]], ...]
"""The name of each tensor that holds several layers, as under `nn.scan`, and the axes along which they lie."""


def layer_by_layer(
    optimiser: optax.GradientTransformation, stacks: Stacks, constants: Collection[str] = ()
) -> optax.GradientTransformation:
    """Hands the optimiser each stack as a list of its layers, and none of the constants."""
    if not (stacks or constants):
        return optimiser

    def shown(tensors: Mapping[str, Array]) -> dict[str, Any]:
        trained = {name: tensor for name, tensor in tensors.items() if name not in constants}
        return trained | {name: _unstacked(tensors[name], axes) for name, axes in stacks}

    def update(grads: Any, opt_state: Any, params: Any) -> tuple[Any, Any]:
        updates, opt_state = optimiser.update(shown(grads), opt_state, shown(params))
        restacked = {name: _stacked(updates[name], axes, params[name].shape) for name, axes in stacks}
        return {name: jnp.zeros_like(params[name]) for name in constants} | updates | restacked, opt_state

    return optax.GradientTransformation(lambda params: optimiser.init(shown(params)), update)


def _unstacked(stack: Array, axes: Sequence[int]) -> list[Array]:
    leading = jnp.moveaxis(stack, axes, range(len(axes)))
    return list(leading.reshape(-1, *leading.shape[len(axes) :]))


def _stacked(layers: Sequence[Array], axes: Sequence[int], shape: tuple[int, ...]) -> Array:
    leading = jnp.stack(layers).reshape(*(shape[axis] for axis in axes), *layers[0].shape)
    return jnp.moveaxis(leading, range(len(axes)), axes)
