"""Counts the floating-point operations of a traced computation. XLA's own count takes a loop's body only once."""

import math
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn

from xorjax.core.tracing import bodies

# These only move, select or label numbers.
_NO_ARITHMETIC = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "tile", "pad", "concatenate", "stack", "unstack"),
    *("split", "slice", "dynamic_slice", "dynamic_update_slice", "gather", "scatter", "select_n", "iota", "copy"),
    *("convert_element_type", "bitcast_convert_type", "stop_gradient", "optimization_barrier", "name"),
}


def count_flops(jaxpr: Jaxpr) -> float:
    """Counts two for each term of a product, and one for each element of any other arithmetic.

    The count is NaN if there is a loop whose length depends on the data.
    """
    return sum(map(_flops_of, jaxpr.eqns))


def _flops_of(equation: JaxprEqn) -> float:
    name, params = equation.primitive.name, equation.params
    operands: list[Any] = [operand.aval for operand in equation.invars]
    results: list[Any] = [result.aval for result in equation.outvars]
    if name == "dot_general":
        (summed_axes, _), _ = params["dimension_numbers"]
        return 2 * results[0].size * math.prod(operands[0].shape[axis] for axis in summed_axes)
    if name == "conv_general_dilated":
        kernel = operands[1]
        return 2 * results[0].size * kernel.size / kernel.shape[params["dimension_numbers"].rhs_spec[0]]
    if name.startswith("scatter") and name not in _NO_ARITHMETIC:
        return _floats(operands[-1])
    if inner := [count_flops(jaxpr) for jaxpr in bodies(equation)]:
        if name == "while":
            return math.nan if sum(inner) else 0
        return max(inner) if name == "cond" else params.get("length", 1) * sum(inner)
    return 0 if name in _NO_ARITHMETIC else max(map(_floats, operands + results), default=0)


def _floats(array: Any) -> int:
    return int(array.size) if jnp.issubdtype(getattr(array, "dtype", int), jnp.inexact) else 0
