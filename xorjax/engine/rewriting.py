"""Replaces operations in traced code, which reaches plug-ins and the user's own modules too."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun

Rule = Callable[[JaxprEqn], Callable[..., Any] | None]
"""Gives the function of an equation's operands that takes its place, or None to keep the equation."""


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
    if replacement := rule(equation):
        (call,) = jax.make_jaxpr(jax.jit(replacement))(*operand_types(equation)).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)
    return equation.replace(params={name: rewritten(value, rule) for name, value in equation.params.items()})


def operand_types(equation: JaxprEqn) -> list[Any]:
    return [operand.aval for operand in equation.invars]
