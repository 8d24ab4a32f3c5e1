"""Turns a jaxpr into the graph, one equation at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from xorjax.engine.simd import arithmetic, control, convolution, indexing, pooling, random, shaping
from xorjax.engine.simd.graph import TOP, TYPES, Node, Scope, UnsupportedError, constant, copy, needed_for

RULES = arithmetic.RULES | shaping.RULES | indexing.RULES | convolution.RULES | pooling.RULES | random.RULES


class Graph(NamedTuple):
    nodes: list[Node]
    """In the order in which they are computed."""
    results: list[Node]
    tables: list[Any]
    """The arrays that the jaxpr holds. They count as further arguments, after its own."""


def translate(jaxpr: ClosedJaxpr, varies: Sequence[bool]) -> Graph:
    """Translates the function of one run. `varies` marks the arguments that differ between runs."""
    translator = _Translator(len(varies))
    arguments = [_argument(array, place, varies[place]) for place, array in enumerate(jaxpr.in_avals)]
    results = [x if x.varies else copy(x, TOP, True) for x in translator.call(jaxpr, arguments, TOP)]
    return Graph(needed_for(results), results, translator.tables)


class _Translator:
    def __init__(self, arguments: int) -> None:
        self._arguments = arguments
        self.tables: list[Any] = []

    def call(self, function: Any, arguments: Sequence[Node], scope: Scope) -> list[Node]:
        jaxpr, tables = (function.jaxpr, function.consts) if isinstance(function, ClosedJaxpr) else (function, [])
        nodes = dict(zip(jaxpr.invars, arguments, strict=True))
        nodes |= {name: self._known(table, name.aval) for name, table in zip(jaxpr.constvars, tables, strict=True)}

        def read(name: Any) -> Node:
            return self._known(name.val, name.aval) if isinstance(name, Literal) else nodes[name]

        for equation in jaxpr.eqns:
            try:
                results = self._apply(equation, [read(name) for name in equation.invars], scope)
            except UnsupportedError as error:
                # No error yet: the results may never be needed.
                results = [_missing(name.aval, str(error)) for name in equation.outvars]
            nodes.update(zip(equation.outvars, results, strict=True))
        return [read(name) for name in jaxpr.outvars]

    def _apply(self, equation: Any, operands: list[Any], scope: Scope) -> list[Any]:
        """Gives an equation's results. Like its operands, they are nodes or `random.Key`s."""
        name, wanted = equation.primitive.name, [result.aval for result in equation.outvars]
        if name in control.RULES:
            return list(control.RULES[name](self.call, scope, *operands, **equation.params))
        for operand in operands:
            if isinstance(operand, Node) and operand.op == "missing":
                raise UnsupportedError(operand.detail)
        if name not in RULES:
            raise UnsupportedError(f"there is no rule for the primitive `{name}`")
        for array in wanted:
            if array.dtype not in TYPES and not random.is_key(array):
                raise UnsupportedError(_wrong_type(array))
        if all(0 in array.shape for array in wanted):
            return [constant(0, array.dtype, array.shape) for array in wanted]

        def results_for(operands: Sequence[Any]) -> list[Any]:
            found = RULES[name](*operands, **equation.params)
            return found if isinstance(found, list) else [found]

        if name not in random.RULES and random.is_key(wanted[0]):
            # What rearranges keys does the same to each of their words.
            halves = ([x[half] if isinstance(x, random.Key) else x for x in operands] for half in (0, 1))
            return list(map(random.Key, *map(results_for, halves)))
        results = results_for(operands)
        for result, array in zip(results, wanted, strict=True):
            if result.shape != array.shape or (isinstance(result, Node) and result.dtype != array.dtype):
                raise UnsupportedError(f"the rule for `{name}` does not cover this use of it")
        return results

    def _known(self, value: Any, array: Any) -> Node:
        """Gives the node of a value that the jaxpr holds."""
        if array.dtype not in TYPES:
            return _missing(array, _wrong_type(array))
        value = np.asarray(value, array.dtype)
        if value.size <= 1:
            return constant(value.item() if value.size else 0, array.dtype, array.shape)
        self.tables.append(value)
        place = self._arguments + len(self.tables) - 1
        return Node("argument", (), array.shape, array.dtype, place, False, TOP, is_known=True)


def _argument(array: Any, place: int, varies: bool) -> Node:
    if array.dtype not in TYPES:
        return _missing(array, _wrong_type(array))
    if 0 in array.shape:
        return constant(0, array.dtype, array.shape)
    return Node("argument", (), array.shape, array.dtype, place, varies, TOP)


def _missing(array: Any, reason: str) -> Node:
    return Node("missing", (), array.shape, array.dtype, reason, True, TOP)


def _wrong_type(array: Any) -> str:
    return f"there are no rules for arrays of type {array.dtype}"
