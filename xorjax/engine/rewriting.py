"""Replaces operations in traced code, which reaches plug-ins and the user's own modules too."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun

_MOST_TAPS = 16

Rule = Callable[[JaxprEqn], Callable[..., Any] | JaxprEqn | None]
"""Gives what takes an equation's place: a function of its operands, or another equation. None keeps it."""


def call_rewritten(rule: Rule, function: Callable[[], Any]) -> Any:
    """Calls a function with its equations replaced as the rule says, at any depth."""
    traced, results = jax.make_jaxpr(function, return_shape=True)()
    leaves = jaxpr_as_fun(rewritten(traced, rule))()
    return jax.tree.unflatten(jax.tree.structure(results), leaves)


def rewritten(code: Any, rule: Rule) -> Any:
    """Rewrites a jaxpr, or any parameter of an equation that holds some, such as the body of a loop."""
    if isinstance(code, Jaxpr):
        return code.replace(eqns=[_rewritten_equation(equation, rule) for equation in code.eqns])
    if isinstance(code, ClosedJaxpr):
        return code.replace(jaxpr=rewritten(code.jaxpr, rule))
    if type(code) is tuple:
        return tuple(rewritten(item, rule) for item in code)
    return code


def _rewritten_equation(equation: JaxprEqn, rule: Rule) -> JaxprEqn:
    if isinstance(replacement := rule(equation), JaxprEqn):
        return replacement
    if replacement:
        (call,) = jax.make_jaxpr(jax.jit(replacement))(*operand_types(equation)).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)
    return equation.replace(params={name: rewritten(value, rule) for name, value in equation.params.items()})


def operand_types(equation: JaxprEqn) -> list[Any]:
    return [operand.aval for operand in equation.invars]


def depthwise_as_shifted_sums(equation: JaxprEqn) -> Callable[..., Any] | None:
    """Replaces a short convolution in which each feature has its own filter. XLA's gradient of it is slow on a CPU."""
    if equation.primitive.name != "conv_general_dilated" or len(equation.params["window_strides"]) != 1:
        return None
    params, (x, kernel) = equation.params, operand_types(equation)
    result: Any = equation.outvars[0].aval
    x_axes, kernel_axes, result_axes = params["dimension_numbers"]
    outputs, inputs, taps = (kernel.shape[axis] for axis in kernel_axes)
    is_depthwise = (outputs, inputs, params["batch_group_count"]) == (params["feature_group_count"], 1, 1)
    is_plain = tuple(params["lhs_dilation"]) == (1,) and x.dtype == result.dtype == jnp.float32
    if not (is_depthwise and is_plain and 0 < taps <= _MOST_TAPS and result.size):
        return None
    (stride,), (gap,), ((before, after),) = params["window_strides"], params["rhs_dilation"], params["padding"]

    def shifted_sum(x: Any, kernel: Any) -> Any:
        x = jax.lax.pad(x.transpose(x_axes), np.float32(0), [(0, 0, 0), (0, 0, 0), (before, after, 0)])
        filters, reach = kernel.transpose(kernel_axes).swapaxes(0, 1), x.shape[2] - (taps - 1) * gap
        terms = (filters[..., tap, None] * x[..., tap * gap : tap * gap + reach : stride] for tap in range(taps))
        return functools.reduce(jnp.add, terms).transpose(np.argsort(result_axes))

    return shifted_sum
