"""Tells a plug-in's matrices from its tables and filters, by following them through its traced program."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal

from xorjax.core.tracing import bodies
from xorjax.plugins.binding import Bound
from xorjax.plugins.layer_probes import LayerSizes, part_calls, probe_inputs

_INPUT = ""
"""Stands among the tensors' names for the program's input."""

_Sources = frozenset[str]
"""Names the tensors that a value is made of."""


class MatrixUse(NamedTuple):
    """Describes a tensor as one product sees it. Each result is the sum of `fan_in` terms."""

    shape: tuple[int, ...]
    fan_in: int


def find_matrices(function: Callable[..., Any], params: Mapping[str, Any], inputs: Any) -> dict[str, MatrixUse]:
    """Finds the parameters by which `function(params, inputs)` mixes features, in a matrix product or a convolution.

    A tensor may be cut, turned or normalised on its way there, but not spread to a larger shape or met with the inputs.
    """
    found: dict[str, MatrixUse] = {}
    names = [*sorted(params), *(_INPUT for _ in jax.tree.leaves(inputs))]
    _follow(jax.make_jaxpr(function)(params, inputs).jaxpr, [frozenset([name]) for name in names], found)
    return found


@functools.lru_cache(maxsize=256)
def matrices_of(bound: Bound, numbers: tuple[tuple[str, float], ...], sizes: LayerSizes) -> set[str]:
    """Names the parameters that a part of a layer uses as matrices, at any of its call sites."""
    names: set[str] = set()
    for call in part_calls(bound, dict(numbers), sizes):
        inputs = probe_inputs(sizes, sizes.lengths_at(call.site)[-1])
        params = call.with_random_params(inputs).params
        names.update(find_matrices(lambda params, x, call=call: replace(call, params=params).values(x), params, inputs))
    return names


def _follow(jaxpr: Any, inputs: Sequence[_Sources], found: dict[str, MatrixUse]) -> list[_Sources]:
    """Gives the sources of a jaxpr's outputs, and adds to `found` the matrices that it meets."""
    # A loop or a branch has further operands before those of its body.
    sources = dict(zip(reversed(jaxpr.invars), reversed(inputs), strict=False))

    def read(variable: Any) -> _Sources:
        return frozenset() if isinstance(variable, Literal) else sources.get(variable, frozenset())

    for equation in jaxpr.eqns:
        operands = [read(variable) for variable in equation.invars]
        for index, matrix in _matrix_operands(equation):
            if _INPUT not in operands[index]:
                found.update({name: matrix for name in operands[index] if name not in found})
        results = [_passed_on(equation, operands, variable) for variable in equation.outvars]
        for body in bodies(equation):
            of_body = _follow(body, operands, found)
            results = of_body if len(of_body) == len(results) else results
        sources.update(zip(equation.outvars, results, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _passed_on(equation: Any, operands: Sequence[_Sources], result: Any) -> _Sources:
    if any(_INPUT in names for names in operands):
        return frozenset([_INPUT])
    is_a_join = equation.primitive.name in ("concatenate", "stack", "pad")
    pairs = zip(equation.invars, operands, strict=True)
    return frozenset().union(*(names for given, names in pairs if is_a_join or _size(given) >= _size(result)))


def _size(variable: Any) -> int:
    return math.prod(getattr(variable.aval, "shape", ()))


def _matrix_operands(equation: Any) -> Iterator[tuple[int, MatrixUse]]:
    """Yields the place of each operand that has both an axis of inputs and one of outputs."""
    if equation.primitive.name == "conv_general_dilated":
        shape = equation.invars[1].aval.shape
        outputs, inputs, *_ = equation.params["dimension_numbers"].rhs_spec
        # A depthwise filter reads one feature for each that it gives.
        if shape[inputs] > 1:
            yield 1, MatrixUse(shape, math.prod(shape) // shape[outputs])
    elif equation.primitive.name == "dot_general":
        for index, (summed, batched) in enumerate(zip(*equation.params["dimension_numbers"], strict=True)):
            shape = equation.invars[index].aval.shape
            if summed and len(shape) > len(summed) + len(batched):
                # Inputs come first and outputs last, so an axis before the inputs counts matrices, as of experts.
                first = 0 if len(shape) - 1 in summed else min(summed)
                of_one = tuple(size for axis, size in enumerate(shape) if axis >= first and axis not in batched)
                yield index, MatrixUse(of_one, math.prod(shape[axis] for axis in summed))
