"""The rules for JAX's primitives that compute: element by element, or along axes."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from xorjax.engine.simd import functions, precise
from xorjax.engine.simd.affine import position, variable
from xorjax.engine.simd.graph import (
    FLOAT,
    INT,
    UNSIGNED,
    Node,
    UnsupportedError,
    apply,
    constant,
    convert,
    counter,
    equal,
    fold,
    neutral,
    reinterpret,
    spread,
    view,
    where,
)
from xorjax.engine.simd.rewrites import xla_rewrites


def _multiply(x: Node, y: Node, **_: Any) -> Node:
    """Merges known factors that follow each other, if XLA does. Seven times a mean of seven is then their sum."""
    x, y = (y, x) if x.is_known else (x, y)
    if y.is_known and not x.is_known and (x.op, x.detail) == ("map", "mul"):
        rest, factor = sorted(x.operands, key=lambda operand: operand.is_known)
        if factor.is_known and xla_rewrites().merges_factors:
            return spread(rest, np.broadcast_shapes(x.shape, y.shape)) * (_as_scalar(factor) * _as_scalar(y))
    return x * y


def _as_scalar(x: Node) -> Node:
    """Undoes the broadcasting of one number, and leaves other arrays as they are."""
    if x.op == "constant":
        return constant(x.detail, x.dtype)
    return x.operands[0] if x.op == "view" and not x.operands[0].shape else x


def _divide(x: Node, y: Node, **_: Any) -> Node:
    if x.dtype != FLOAT:
        return where(equal(y, 0), -1, _of_integers("div", x, y))
    # XLA divides what is known while it compiles.
    divides = x.is_known if y.is_known else not xla_rewrites().takes_reciprocals
    if divides:
        return x / y
    # Division is slow. Where many elements share a divisor, they are multiplied by its reciprocal, as XLA has it.
    if y.op == "view" and y.operands[0].size < y.size:
        return _multiply(x, view(1 / y.operands[0], y.shape, y.detail))
    return _multiply(x, 1 / y) if y.size < x.size or y.op == "constant" else x / y


def _remainder(x: Node, y: Node) -> Node:
    if x.dtype == FLOAT:
        return precise.remainder(x, y)
    return where(equal(y, 0), x, _of_integers("rem", x, y))


def _of_integers(instruction: str, x: Node, y: Node) -> Node:
    """Divides by 1 where the CPU would end the process: at a divisor of zero, and at a quotient that overflows."""
    traps = equal(y, 0) | (equal(x, -(2**31)) & equal(y, -1)) if x.dtype == INT else equal(y, 0)
    return apply(instruction, x, where(traps, 1, y))


def _shift(instruction: str, x: Node, by: Node) -> Node:
    if by.op == "constant" and 0 <= by.detail < 32:
        return apply(instruction, x, by)
    # LLVM leaves longer shifts undefined.
    all_shifted_out = apply(instruction, apply(instruction, x, 31), 1)
    return where(convert(by, UNSIGNED) < 32, apply(instruction, x, by & 31), all_shifted_out)


def _extreme(instruction: str, x: Node, y: Node) -> Node:
    """The larger or the smaller. A NaN wins, and zero counts as larger than negative zero."""
    if x.dtype != FLOAT:
        return apply(instruction, x, y)
    x, y = (y, x) if x.op == "constant" else (x, y)
    if y.op == "constant" and not math.isnan(y.detail):
        # Beside a plain number, as in ReLU, one comparison does it.
        wins_ties = y.detail == 0 and math.copysign(1, y.detail) == (1 if instruction == "max" else -1)
        lower, higher = (x, y) if instruction == "max" else (y, x)
        return where(lower <= higher if wins_ties else lower < higher, y, x)
    at_tie = apply("and" if instruction == "max" else "or", reinterpret(x, INT), reinterpret(y, INT))
    return where(equal(x, y), reinterpret(at_tie, FLOAT), apply(instruction, x, y))


def _compare_totally(instruction: str, x: Node, y: Node) -> Node:
    """Compares as sorting and `searchsorted` do, in an order that has a place for each zero and each NaN."""

    def rank(value: Node) -> Node:
        bits = reinterpret(value, INT)
        return where(bits < 0, apply("xor", bits, 2**31 - 1), bits)

    return apply(instruction, rank(x), rank(y)) if x.dtype == FLOAT else apply(instruction, x, y)


def _integer_power(x: Node, y: int) -> Node:
    """Multiplies repeated squares, in JAX's order and so with its roundings."""
    if y < 0:
        return 1 / _integer_power(x, -y)
    factors = []
    for bit in range(y.bit_length()):
        factors += [x] if y >> bit & 1 else []
        x = x * x
    return functools.reduce(operator.mul, factors) if factors else constant(1, x.dtype, x.shape)


def _power(x: Node, y: Node) -> Node:
    """XLA too multiplies for the exponents that people write most."""
    if y.op == "constant" and y.detail in (-1, 1, 2, 3):
        return spread(_integer_power(x, int(y.detail)), np.broadcast_shapes(x.shape, y.shape))
    return precise.power(x, y)


def _polynomial(x: Node, *coefficients: Node) -> Node:
    return functions.polynomial(coefficients, x) if coefficients[1:] else spread(coefficients[0], x.shape)


def _round(x: Node, rounding_method: Any) -> Node:
    nearest_even = apply("rint", x)
    if rounding_method == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return nearest_even
    is_tie = equal(abs(x - nearest_even), 0.5)
    return where(is_tie, x + where(x < 0, -0.5, 0.5), nearest_even)


def _reduce_precision(x: Node, exponent_bits: int, mantissa_bits: int) -> Node:
    """Rounds to the nearest value with a shorter mantissa, and at a tie to the even one."""
    if exponent_bits != 8 or not 0 < mantissa_bits < 23:
        raise UnsupportedError("there is no rule for `reduce_precision` to these bits")
    bits, dropped = reinterpret(x, INT), 23 - mantissa_bits
    is_odd = apply("shift_right_logical", bits, dropped) & 1
    nearest = (bits + is_odd + (2 ** (dropped - 1) - 1)) & -(2**dropped)
    return where(apply("ne", x, x), x, reinterpret(nearest, FLOAT))


def _select(which: Node, *cases: Node) -> Node:
    if len(cases) == 2 and which.dtype.kind == "b":
        return where(which, cases[1], cases[0])
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = where(which >= number, case, chosen)
    return chosen


def _reduce(instruction: str, x: Node, axes: Sequence[int], **_: Any) -> Node:
    return fold(instruction, [x], axes)


def place_of_extreme(instruction: str, x: Node, axes: Sequence[int], **_: Any) -> Node:
    """The first place of the largest or the smallest element, as if the axes were one. A NaN counts as both."""
    others, sizes = [axis for axis in range(len(x.shape)) if axis not in axes], [x.shape[axis] for axis in axes]
    extreme = spread(fold(instruction, [x], axes), x.shape, others)
    is_found = equal(x, extreme) | apply("ne", x, x)
    places = counter(position([variable(axis) for axis in axes], sizes), x.shape)
    return fold("min", [where(is_found, places, math.prod(sizes))], axes)


def _cumulative(instruction: str, x: Node, axis: int, reverse: bool) -> Node:
    """Reduces anew for every element. That is quadratic, but the axes of tiny models are short."""
    rank, square = len(x.shape), (*x.shape, x.shape[axis])
    own, other = counter(variable(axis), square), counter(variable(rank), square)
    terms = spread(x, square, [rank if each == axis else each for each in range(rank)])
    return fold(
        instruction, [where(other >= own if reverse else other <= own, terms, neutral(instruction, x.dtype))], [rank]
    )


def _dot(x: Node, y: Node, dimension_numbers: Any, precision: Any, preferred_element_type: Any, **_: Any) -> Node:
    """Broadcasts both sides to the axes (batch, free of x, free of y, summed), and sums their products."""
    if isinstance(precision, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset):
        raise UnsupportedError("there is no rule for `dot_general` with a chosen algorithm")
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    x_free = [axis for axis in range(len(x.shape)) if axis not in (*x_summed, *x_batch)]
    y_free = [axis for axis in range(len(y.shape)) if axis not in (*y_summed, *y_batch)]
    batch, own = [x.shape[axis] for axis in x_batch], [x.shape[axis] for axis in x_free]
    shape = (*batch, *own, *(y.shape[axis] for axis in (*y_free, *y_summed)))
    x_order = [*x_batch, *x_free, *[None] * len(y_free), *x_summed]
    y_order = [*y_batch, *[None] * len(x_free), *y_free, *y_summed]

    dtype = preferred_element_type or x.dtype
    x = spread(convert(x, dtype), shape, [x_order.index(axis) for axis in range(len(x.shape))])
    y = spread(convert(y, dtype), shape, [y_order.index(axis) for axis in range(len(y.shape))])
    return fold("fma", [x, y], range(len(shape) - len(x_summed), len(shape)))


def _plain(function: Callable[..., Node]) -> Callable[..., Node]:
    """Makes a rule for a primitive whose parameters, such as a wished-for accuracy, change nothing here."""
    return lambda *operands, **_: function(*operands)


_INSTRUCTIONS = ("add", "sub", "and", "or", "xor", "lt", "le", "eq", "ne", "sqrt", "floor", "ceil")
_FUNCTIONS = ("exp", "expm1", "log1p", "logistic", "tanh", "erf", "erfc")
_PRECISE = ("log", "log2", "exp2", "cbrt", "sin", "cos", "tan", "atan2", "sinh", "cosh")
_SHIFTS = ("shift_left", "shift_right_logical", "shift_right_arithmetic")
_FOLDS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}

RULES: dict[str, Callable[..., Any]] = {
    **{name: _plain(functools.partial(apply, name)) for name in _INSTRUCTIONS},
    **{name: _plain(getattr(functions, name)) for name in _FUNCTIONS},
    **{name: _plain(getattr(precise, name)) for name in _PRECISE},
    **{f"{name}_to": functools.partial(_compare_totally, name) for name in ("lt", "le")},
    **{name: functools.partial(_shift, name) for name in _SHIFTS},
    **{name: functools.partial(_extreme, name) for name in ("max", "min")},
    **{f"reduce_{name}": functools.partial(_reduce, op) for name, op in (_FOLDS | {"and": "and", "or": "or"}).items()},
    **{f"cum{name}": functools.partial(_cumulative, op) for name, op in _FOLDS.items()},
    **{f"arg{name}": functools.partial(place_of_extreme, name) for name in ("max", "min")},
    "abs": abs,
    "add_any": lambda x, y: x + y,
    "atan": _plain(lambda x: precise.atan2(x, constant(1, FLOAT))),
    "bitcast_convert_type": lambda x, new_dtype: reinterpret(x, new_dtype),
    "clamp": lambda low, x, high: _extreme("min", _extreme("max", x, low), high),
    "convert_element_type": lambda x, new_dtype, **_: convert(x, new_dtype),
    "div": _divide,
    "dot_general": _dot,
    "ge": lambda x, y: x >= y,
    "gt": lambda x, y: x > y,
    "integer_pow": _integer_power,
    "is_finite": lambda x: abs(x) < math.inf,
    "mul": _multiply,
    "neg": lambda x: -x,
    "not": lambda x: apply("xor", x, -1),
    "one_minus_square": _plain(lambda x: apply("fma", -x, x, 1)),
    "polynomial": _plain(_polynomial),
    "pow": _power,
    "reduce_precision": _reduce_precision,
    "rem": _remainder,
    "round": _round,
    "rsqrt": _plain(lambda x: 1 / apply("sqrt", x)),
    "select_n": _select,
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "square": lambda x: x * x,
}
