"""Computes a training step in the precision that its cell asks for."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun

FULL = "highest"
"""The precision of all but the steps: of the optimiser, the curves, the evaluation and predictions."""
_PRODUCTS = ("dot_general", "conv_general_dilated")


def rounded(x: Array) -> Array:
    """Rounds to the nearest bfloat16, and keeps the type. XLA may drop a conversion there and back, but not this."""
    return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)


def in_precision(precision: str, platform: str, function: Callable[[], Any]) -> Any:
    """Calls a function with its matrix products and convolutions in that precision.

    JAX's own setting has no bfloat16 on a CPU, and on a GPU takes it for TF32. So for bfloat16 the function is traced,
    and its products are replaced. That reaches plug-ins and the user's own modules too.
    """
    if precision != "bfloat16":
        with jax.default_matmul_precision(precision):
            return function()
    traced, results = jax.make_jaxpr(function, return_shape=True)()
    leaves = jaxpr_as_fun(_with_bfloat16_products(traced, platform))()
    return jax.tree.unflatten(jax.tree.structure(results), leaves)


def _with_bfloat16_products(code: Any, platform: str) -> Any:
    """Rewrites a jaxpr, or any parameter of an equation that holds some, such as the body of a loop."""
    if isinstance(code, Jaxpr):
        return code.replace(eqns=[_rewritten(equation, platform) for equation in code.eqns])
    if isinstance(code, ClosedJaxpr):
        return code.replace(jaxpr=_with_bfloat16_products(code.jaxpr, platform))
    if type(code) is tuple:
        return tuple(_with_bfloat16_products(item, platform) for item in code)
    return code


def _rewritten(equation: JaxprEqn, platform: str) -> JaxprEqn:
    types: list[Any] = [operand.aval for operand in equation.invars]
    if equation.primitive.name in _PRODUCTS and all(own.dtype == jnp.float32 for own in types):
        (call,) = jax.make_jaxpr(jax.jit(partial(_bfloat16_product, equation, platform)))(*types).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)
    params = {name: _with_bfloat16_products(value, platform) for name, value in equation.params.items()}
    return equation.replace(params=params)


def _bfloat16_product(equation: JaxprEqn, platform: str, *operands: Array) -> Array:
    """Multiplies in bfloat16, and adds up in float32. A CPU gets the same numbers from rounded float32 operands."""
    if platform == "cpu":
        return equation.primitive.bind(*map(rounded, operands), **equation.params)
    params = equation.params | {"precision": None, "preferred_element_type": jnp.dtype(jnp.float32)}
    return equation.primitive.bind(*(operand.astype(jnp.bfloat16) for operand in operands), **params)
