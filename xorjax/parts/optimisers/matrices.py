"""Finds out from a traced program which of its tensors are used as matrices."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Literal

from xorjax.core.tracing import bodies

TOKENS = ""
"""Stands among the tensors' names for the program's input."""

Sources = frozenset[str]
"""The names of what a value is made of."""


class Matrix(NamedTuple):
    """A tensor as one product sees it."""

    shape: tuple[int, ...]
    fan_in: int
    """How many terms each result is the sum of."""


def matrices(program: Any, inputs: Sequence[str]) -> dict[str, Matrix]:
    """Finds the inputs by which the program mixes features, in a matrix product or a convolution.

    A tensor may be cut, turned or normalised on its way there, but not spread to a larger shape or met with the tokens.
    """
    found: dict[str, Matrix] = {}
    _follow(program.jaxpr, [frozenset([name]) for name in inputs], found)
    return found


def stack_axes(stack: tuple[int, ...], layer: tuple[int, ...]) -> tuple[int, ...]:
    """Gives the axes that a stack has beside those of one layer, the first ones if in doubt. Else it gives none."""
    axes, unmatched = [], list(layer)
    for axis in reversed(range(len(stack))):
        if unmatched and unmatched[-1] == stack[axis]:
            unmatched.pop()
        else:
            axes.append(axis)
    return () if unmatched else tuple(sorted(axes))


def _follow(jaxpr: Any, inputs: Sequence[Sources], found: dict[str, Matrix]) -> list[Sources]:
    """Gives the sources of a jaxpr's outputs, and adds to `found` the matrices that it meets."""
    # A loop or a branch has further operands before those of its body.
    sources = dict(zip(reversed(jaxpr.invars), reversed(inputs), strict=False))

    def read(variable: Any) -> Sources:
        return frozenset() if isinstance(variable, Literal) else sources.get(variable, frozenset())

    for equation in jaxpr.eqns:
        operands = [read(variable) for variable in equation.invars]
        for index, matrix in _matrix_operands(equation):
            if TOKENS not in operands[index]:
                found.update({name: matrix for name in operands[index] if name not in found})
        results = [_passed_on(equation, operands, variable) for variable in equation.outvars]
        for body in bodies(equation):
            of_body = _follow(body, operands, found)
            results = of_body if len(of_body) == len(results) else results
        sources.update(zip(equation.outvars, results, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _passed_on(equation: Any, operands: Sequence[Sources], result: Any) -> Sources:
    if any(TOKENS in names for names in operands):
        return frozenset([TOKENS])
    is_a_join = equation.primitive.name in ("concatenate", "stack", "pad")
    pairs = zip(equation.invars, operands, strict=True)
    return frozenset().union(*(names for given, names in pairs if is_a_join or _size(given) >= _size(result)))


def _size(variable: Any) -> int:
    return math.prod(getattr(variable.aval, "shape", ()))


def _matrix_operands(equation: Any) -> Iterator[tuple[int, Matrix]]:
    """Yields the place of each operand that has both an axis of inputs and one of outputs."""
    if equation.primitive.name == "conv_general_dilated":
        shape = equation.invars[1].aval.shape
        outputs, inputs, *_ = equation.params["dimension_numbers"].rhs_spec
        # A depthwise filter reads one feature for each that it gives.
        if shape[inputs] > 1:
            yield 1, Matrix(shape, math.prod(shape) // shape[outputs])
    elif equation.primitive.name == "dot_general":
        for index, (summed, batched) in enumerate(zip(*equation.params["dimension_numbers"], strict=True)):
            shape = equation.invars[index].aval.shape
            if summed and len(shape) > len(summed) + len(batched):
                # Inputs come first and outputs last, so an axis before the inputs counts matrices, as of experts.
                first = 0 if len(shape) - 1 in summed else min(summed)
                of_one = tuple(size for axis, size in enumerate(shape) if axis >= first and axis not in batched)
                yield index, Matrix(of_one, math.prod(shape[axis] for axis in summed))
