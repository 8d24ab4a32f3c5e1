"""Turns the gradient of a lookup in a table, such as an embedding, into a matrix product for an accelerator.

That gradient adds to a row once for each of its tokens. Asked to add in a fixed order, XLA for a GPU launches kernels
for one token after another in JAX 0.7, where its faster way gives wrong sums under `vmap`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn
from jax.lax import GatherScatterMode


def sums_into_rows_as_products(equation: JaxprEqn) -> Callable[..., Array] | None:
    """Replaces a scatter that adds whole rows along one axis, of which several may go to the same place."""
    if equation.primitive.name != "scatter-add" or equation.params["unique_indices"]:
        return None
    types: list[Any] = [operand.aval for operand in equation.invars]
    (table, _, rows), axes = types, equation.params["dimension_numbers"]
    indexed = tuple(axes.scatter_dims_to_operand_dims)
    row_shape = [size for axis, size in enumerate(table.shape) if axis not in indexed]
    adds_whole_rows = [rows.shape[axis] for axis in axes.update_window_dims] == row_shape
    if len(indexed) != 1 or tuple(axes.inserted_window_dims) != indexed or not adds_whole_rows:
        return None
    return partial(_add_rows, equation.params) if jnp.issubdtype(table.dtype, jnp.floating) else None


def _add_rows(params: dict[str, Any], table: Array, indices: Array, rows: Array) -> Array:
    axes = params["dimension_numbers"]
    (axis,), places = axes.scatter_dims_to_operand_dims, indices[..., 0]
    if params["mode"] == GatherScatterMode.CLIP:
        places = places.clip(0, table.shape[axis] - 1)
    chosen = jax.nn.one_hot(places, table.shape[axis], dtype=table.dtype)
    token_axes = [own for own in range(rows.ndim) if own not in axes.update_window_dims]
    sums = jnp.tensordot(chosen, rows, (list(range(places.ndim)), token_axes))
    return table + jnp.moveaxis(sums, 0, axis)
