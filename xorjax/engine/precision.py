"""Computes a training step in the precision that its cell asks for."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from xorjax.engine.rewriting import call_rewritten

FULL = "highest"
"""The precision of all but the steps: of the optimiser, the curves, the evaluation and predictions."""
_PRODUCTS = ("dot_general", "conv_general_dilated")


def rounded(x: Array) -> Array:
    """Rounds to the nearest bfloat16, and keeps the type. XLA may drop a conversion there and back, but not this."""
    return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)


def in_precision(precision: str, platform: str, function: Callable[[], Any]) -> Any:
    """Calls a function with its matrix products and convolutions in that precision.

    JAX's own setting has no bfloat16 on a CPU, and on a GPU takes it for TF32. So for bfloat16 the function is traced,
    and its products are replaced.
    """
    if precision != "bfloat16":
        with jax.default_matmul_precision(precision):
            return function()
    return call_rewritten(partial(_products_in_bfloat16, platform), function)


def _products_in_bfloat16(platform: str, equation: JaxprEqn) -> Callable[..., Array] | None:
    types: list[Any] = [operand.aval for operand in equation.invars]
    is_product = equation.primitive.name in _PRODUCTS and all(operand.dtype == jnp.float32 for operand in types)
    return partial(_bfloat16_product, equation, platform) if is_product else None


def _bfloat16_product(equation: JaxprEqn, platform: str, *operands: Array) -> Array:
    """Multiplies in bfloat16, and adds up in float32. A CPU gets the same numbers from rounded float32 operands."""
    if platform == "cpu":
        return equation.primitive.bind(*map(rounded, operands), **equation.params)
    params = equation.params | {"precision": None, "preferred_element_type": jnp.dtype(jnp.float32)}
    return equation.primitive.bind(*(operand.astype(jnp.bfloat16) for operand in operands), **params)
