"""The rules for JAX's primitives that compute: element by element, or along axes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from xorjax.engine.simd import functions
from xorjax.engine.simd.affine import variable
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


def _divide(x: Node, y: Node, **_: Any) -> Node:
    if x.dtype != FLOAT:
        return where(equal(y, 0), -1, _of_integers("div", x, y))
    # Division is slow. Where many elements share a divisor, they are multiplied by its reciprocal, as XLA has it.
    if y.op == "view" and y.operands[0].size < y.size:
        return x * view(1 / y.operands[0], y.shape, y.detail)
    return x * (1 / y) if y.size < x.size or y.op == "constant" else x / y


def _remainder(x: Node, y: Node) -> Node:
    if x.dtype == FLOAT:
        raise UnsupportedError("there is no rule for the remainder of floats")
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
    """The larger or the smaller. Beside a plain number, as in ReLU, one instruction does it and keeps NaNs."""
    x, y = (y, x) if x.op == "constant" else (x, y)
    if y.op == "constant" and not math.isnan(y.detail):
        return where(x < y if instruction == "max" else x > y, y, x)
    return apply(instruction, x, y)


def _integer_power(x: Node, y: int) -> Node:
    if y < 0:
        return 1 / _integer_power(x, -y)
    if y < 2:
        return x if y else constant(1, x.dtype, x.shape)
    root = _integer_power(x, y // 2)
    return root * root * x if y % 2 else root * root


def _polynomial(x: Node, *coefficients: Node) -> Node:
    return functions.polynomial(coefficients, x) if coefficients[1:] else spread(coefficients[0], x.shape)


def _round(x: Node, rounding_method: Any) -> Node:
    nearest_even = apply("rint", x)
    if rounding_method == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return nearest_even
    is_tie = equal(apply("abs", x - nearest_even), 0.5)
    return where(is_tie, x + where(x < 0, -0.5, 0.5), nearest_even)


def _reduce_precision(x: Node, exponent_bits: int, mantissa_bits: int) -> Node:
    """Rounds to the nearest value with a shorter mantissa, and at a tie to the even one."""
    if exponent_bits != 8 or not 0 < mantissa_bits < 23:
        raise UnsupportedError("`reduce_precision` is generated only for shorter mantissas")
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


def _place_of_extreme(instruction: str, x: Node, axes: Sequence[int], **_: Any) -> Node:
    """The first place of the largest or the smallest element. A NaN counts as both."""
    (axis,) = axes
    others = [other for other in range(len(x.shape)) if other != axis]
    extreme = spread(fold(instruction, [x], axes), x.shape, others)
    is_found = equal(x, extreme) | apply("ne", x, x)
    return fold("min", [where(is_found, counter(variable(axis), x.shape), x.shape[axis])], axes)


def _cumulative(instruction: str, x: Node, axis: int, reverse: bool) -> Node:
    """Reduces anew for every element. That is quadratic, but the axes of tiny models are short."""
    rank, square = len(x.shape), (*x.shape, x.shape[axis])
    own, other = counter(variable(axis), square), counter(variable(rank), square)
    terms = spread(x, square, [rank if each == axis else each for each in range(rank)])
    return fold(
        instruction, [where(other >= own if reverse else other <= own, terms, neutral(instruction, x.dtype))], [rank]
    )


def _dot(x: Node, y: Node, dimension_numbers: Any, preferred_element_type: Any, **_: Any) -> Node:
    """Broadcasts both sides to the axes (batch, free of x, free of y, summed), and sums their products."""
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
    summed = range(len(shape) - len(x_summed), len(shape))
    return fold("fma", [x, y], summed) if dtype == FLOAT else fold("add", [x * y], summed)


def _plain(function: Callable[..., Node]) -> Callable[..., Node]:
    """Makes a rule for a primitive whose parameters, such as a wished-for accuracy, change nothing here."""
    return lambda *operands, **_: function(*operands)


_INSTRUCTIONS = ("add", "sub", "mul", "and", "or", "xor", "lt", "le", "eq", "ne", "sqrt", "floor", "ceil")
_FUNCTIONS = ("exp", "expm1", "log", "log1p", "logistic", "tanh", "erf", "erfc", "sin", "cos")
_SHIFTS = ("shift_left", "shift_right_logical", "shift_right_arithmetic")
_FOLDS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}

RULES: dict[str, Callable[..., Any]] = {
    **{name: _plain(functools.partial(apply, name)) for name in _INSTRUCTIONS},
    **{name: _plain(getattr(functions, name)) for name in _FUNCTIONS},
    **{name: functools.partial(_shift, name) for name in _SHIFTS},
    **{name: functools.partial(_extreme, name) for name in ("max", "min")},
    **{f"reduce_{name}": functools.partial(_reduce, op) for name, op in (_FOLDS | {"and": "and", "or": "or"}).items()},
    **{f"cum{name}": functools.partial(_cumulative, op) for name, op in _FOLDS.items()},
    **{f"arg{name}": functools.partial(_place_of_extreme, name) for name in ("max", "min")},
    "abs": lambda x: apply("abs", x) if x.dtype == FLOAT else where(x < 0, -x, x),
    "add_any": lambda x, y: x + y,
    "bitcast_convert_type": lambda x, new_dtype: reinterpret(x, new_dtype),
    "clamp": lambda low, x, high: _extreme("min", _extreme("max", x, low), high),
    "convert_element_type": lambda x, new_dtype, **_: convert(x, new_dtype),
    "div": _divide,
    "dot_general": _dot,
    "exp2": _plain(lambda x: functions.exp(x * math.log(2))),
    "fma": _plain(functools.partial(apply, "fma")),
    "fmuladd": _plain(functools.partial(apply, "fma")),
    "ge": lambda x, y: x >= y,
    "gt": lambda x, y: x > y,
    "integer_pow": _integer_power,
    "is_finite": lambda x: apply("abs", x) < math.inf,
    "log2": _plain(lambda x: functions.log(x) * (1 / math.log(2))),
    "neg": lambda x: -x,
    "not": lambda x: apply("xor", x, -1),
    "one_minus_square": _plain(lambda x: apply("fma", -x, x, 1)),
    "polynomial": _plain(_polynomial),
    "pow": functions.power,
    "reduce_precision": _reduce_precision,
    "rem": _remainder,
    "round": _round,
    "rsqrt": _plain(lambda x: 1 / apply("sqrt", x)),
    "select_n": _select,
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "square": lambda x: x * x,
}
