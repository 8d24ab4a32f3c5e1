"""Controls how a training step rounds: the precision of its products, and on an accelerator the order of its sums."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn
from jax.lax import GatherScatterMode

from xorjax.engine.rewriting import call_rewritten, operand_types

FULL = "highest"
"""Matmul precision of all but the steps: of the optimiser, the curves, the evaluation and predictions."""
_PRODUCTS = ("dot_general", "conv_general_dilated")


def rounded(x: Array) -> Array:
    """Rounds to the nearest bfloat16, and keeps the type. XLA may drop a conversion there and back, but not this."""
    return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)


def in_precision(precision: str, platform: str, function: Callable[[], Any]) -> Any:
    """Calls a function with its matrix products and convolutions in that precision.

    JAX's own setting has no bfloat16 on a CPU, and on a GPU takes it for TF32. So for bfloat16 they are replaced.
    """
    if precision != "bfloat16":
        with jax.default_matmul_precision(precision):
            return function()

    def rule(equation: JaxprEqn) -> Callable[..., Array] | None:
        is_product = equation.primitive.name in _PRODUCTS
        if is_product and all(operand.dtype == jnp.float32 for operand in operand_types(equation)):
            return partial(_bfloat16_product, equation, platform)
        return None

    return call_rewritten(rule, function)


def _bfloat16_product(equation: JaxprEqn, platform: str, *operands: Array) -> Array:
    """Multiplies in bfloat16, and adds up in float32. A CPU gets the same numbers from rounded float32 operands."""
    if platform == "cpu":
        return equation.primitive.bind(*map(rounded, operands), **equation.params)
    params = equation.params | {"precision": None, "preferred_element_type": jnp.dtype(jnp.float32)}
    return equation.primitive.bind(*(operand.astype(jnp.bfloat16) for operand in operands), **params)


def scatter_add_as_product(equation: JaxprEqn) -> Callable[..., Array] | None:
    """Replaces the gradient of a lookup in a table, such as an embedding, by a matrix product.

    That gradient adds to a row once for each of its tokens. Asked to add in a fixed order, XLA for a GPU launches
    kernels for one token after another in JAX 0.7, where its faster way gives wrong sums under `vmap`.
    """
    if equation.primitive.name != "scatter-add" or equation.params["unique_indices"]:
        return None
    (table, _, rows), axes = operand_types(equation), equation.params["dimension_numbers"]
    indexed = tuple(axes.scatter_dims_to_operand_dims)
    row_shape = [size for axis, size in enumerate(table.shape) if axis not in indexed]
    adds_whole_rows = [rows.shape[axis] for axis in axes.update_window_dims] == row_shape
    if len(indexed) != 1 or tuple(axes.inserted_window_dims) != indexed or not adds_whole_rows:
        return None
    return partial(_add_rows, equation.params) if jnp.issubdtype(table.dtype, jnp.floating) else None


def _add_rows(params: dict[str, Any], table: Array, indices: Array, rows: Array) -> Array:
    axes = params["dimension_numbers"]
    (table_axis,), places = axes.scatter_dims_to_operand_dims, indices[..., 0]
    if params["mode"] == GatherScatterMode.CLIP:
        places = places.clip(0, table.shape[table_axis] - 1)
    chosen = jax.nn.one_hot(places, table.shape[table_axis], dtype=table.dtype)
    token_axes = [axis for axis in range(rows.ndim) if axis not in axes.update_window_dims]
    sums = jnp.tensordot(chosen, rows, (list(range(places.ndim)), token_axes))
    return table + jnp.moveaxis(sums, 0, table_axis)
