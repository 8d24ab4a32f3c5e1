"""The rules for the primitives that work element by element: arithmetic, comparisons and random bits."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from xorjax.engine.simd import elementary, graph, indexing
from xorjax.engine.simd.graph import FLOAT, INT, UNSIGNED, Node, Shape, apply, bitcast, constant, convert, equal, where


class _XlaRewrites(NamedTuple):
    """How this release of XLA rearranges arithmetic. Generated code does the same, so that it rounds the same.

    Whether 41 / y is 1 or just below it, where y is 41, decides what `floor` and `==` make of it.
    """

    takes_reciprocals: bool
    merges_factors: bool


@functools.cache
def _xla_rewrites() -> _XlaRewrites:
    # The reciprocal of 41 is rounded down, and the product of the two factors overflows.
    probe = jax.jit(lambda x, y: (x / y, (x - 41) * 1e30 * 1e30))
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        quotients, products = jax.device_get(probe(np.full(2, 41, np.float32), np.full(1, 41, np.float32)))
    return _XlaRewrites(takes_reciprocals=bool(quotients[0] != 1), merges_factors=bool(products[0] != 0))


def _multiply(x: Node, y: Node, **_: Any) -> Node:
    """Turns (x a) b into x (a b) for constants a and b, if XLA does. Seven times a mean of seven is then their sum."""
    x, y = (y, x) if x.is_const else (x, y)
    if y.is_const and not x.is_const and (x.op, x.attribute) == ("map", "mul"):
        rest, factor = sorted(x.operands, key=lambda operand: operand.is_const)
        if factor.is_const and _xla_rewrites().merges_factors:
            return graph.broadcast(rest, np.broadcast_shapes(x.shape, y.shape)) * (_as_scalar(factor) * _as_scalar(y))
    return x * y


def _as_scalar(x: Node) -> Node:
    """Undoes the broadcasting of one number, and leaves other arrays as they are."""
    if x.op == "constant":
        return constant(x.attribute, x.dtype)
    return x.operands[0] if x.op == "view" and not x.operands[0].shape else x


def _divide(x: Node, y: Node, **_: Any) -> Node:
    """Multiplies by the reciprocal of a divisor that many elements share, wherever XLA does."""
    if x.dtype != FLOAT:
        return where(equal(y, 0), -1, _without_trap("div", x, y))
    # XLA folds a quotient of two constants, and always takes the reciprocal of a constant that divides a variable.
    takes_reciprocal = not x.is_const if y.is_const else _xla_rewrites().takes_reciprocals
    if takes_reciprocal and y.op == "view" and y.operands[0].size < y.size:
        return _multiply(x, graph.view(1 / y.operands[0], y.shape, y.attribute))
    if takes_reciprocal and (y.size < x.size or y.op == "constant"):
        return _multiply(x, 1 / y)
    return x / y


def _remainder(x: Node, y: Node) -> Node:
    return elementary.fmod(x, y) if x.dtype == FLOAT else where(equal(y, 0), x, _without_trap("rem", x, y))


def _without_trap(instruction: str, x: Node, y: Node) -> Node:
    """Divides integers by 1 where the CPU would end the process: at a divisor of 0, and where a quotient overflows."""
    traps = equal(y, 0) | (equal(x, -(2**31)) & equal(y, -1)) if x.dtype == INT else equal(y, 0)
    return apply(instruction, x, where(traps, 1, y))


def _shift(instruction: str, x: Node, by: Node) -> Node:
    if by.op == "constant" and 0 <= by.attribute < 32:
        return apply(instruction, x, by)
    # LLVM leaves longer shifts undefined.
    all_shifted_out = apply(instruction, apply(instruction, x, 31), 1)
    return where(convert(by, UNSIGNED) < 32, apply(instruction, x, by & 31), all_shifted_out)


def _min_or_max(instruction: str, x: Node, y: Node) -> Node:
    """Gives the smaller or the larger. A NaN wins, and zero counts as larger than negative zero."""
    if x.dtype != FLOAT:
        return apply(instruction, x, y)
    x, y = (y, x) if x.op == "constant" else (x, y)
    if y.op == "constant" and not math.isnan(y.attribute):
        # Beside a plain number, as in ReLU, one comparison does it.
        wins_ties = y.attribute == 0 and math.copysign(1, y.attribute) == (1 if instruction == "max" else -1)
        lower, higher = (x, y) if instruction == "max" else (y, x)
        return where(lower <= higher if wins_ties else lower < higher, y, x)
    at_tie = apply("and" if instruction == "max" else "or", bitcast(x, INT), bitcast(y, INT))
    return where(equal(x, y), bitcast(at_tie, FLOAT), apply(instruction, x, y))


def _total_order(x: Node) -> Node:
    """Gives values that compare as in sorting and `searchsorted`, where each zero and each NaN has its own place."""
    if x.dtype != FLOAT:
        return x
    bits = bitcast(x, INT)
    return where(bits < 0, bits ^ (2**31 - 1), bits)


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
    """Multiplies for the exponents that people write most, as XLA does."""
    if y.op == "constant" and y.attribute in (-1, 1, 2, 3):
        return graph.broadcast(_integer_power(x, int(y.attribute)), np.broadcast_shapes(x.shape, y.shape))
    return elementary.power(x, y)


def _polynomial(x: Node, *coefficients: Node, **_: Any) -> Node:
    return elementary.horner(coefficients, x) if coefficients[1:] else graph.broadcast(coefficients[0], x.shape)


def _round(x: Node, rounding_method: Any) -> Node:
    nearest_even = apply("rint", x)
    if rounding_method == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return nearest_even
    is_tie = equal(abs(x - nearest_even), 0.5)
    return where(is_tie, x + where(x < 0, -0.5, 0.5), nearest_even)


def _reduce_precision(x: Node, exponent_bits: int, mantissa_bits: int) -> Node:
    """Rounds to the nearest value with a shorter mantissa, and at a tie to the even one."""
    if exponent_bits != 8 or not 0 < mantissa_bits < 23:
        raise graph.UnsupportedError("there is no rule for `reduce_precision` to these bits")
    bits, dropped = bitcast(x, INT), 23 - mantissa_bits
    is_odd = apply("shift_right_logical", bits, dropped) & 1
    nearest = (bits + is_odd + (2 ** (dropped - 1) - 1)) & -(2**dropped)
    return where(apply("ne", x, x), x, bitcast(nearest, FLOAT))


def select_n(which: Node, *cases: Node) -> Node:
    if len(cases) == 2 and which.dtype.kind == "b":
        return where(which, cases[1], cases[0])
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = where(which >= number, case, chosen)
    return chosen


class KeyArray(NamedTuple):
    """An array of JAX's random keys, as the two words of each."""

    high: Node
    low: Node

    @property
    def shape(self) -> Shape:
        return self.high.shape


def is_key(aval: Any) -> bool:
    """Says whether an array holds keys that these rules cover, which are those of JAX's default settings."""
    return str(aval.dtype) == "key<fry>" and jax.config.values.get("jax_threefry_partitionable", True)


def _threefry(key: KeyArray, count: Node) -> KeyArray:
    """Hashes the words 0 and `count` with 20 rounds of Threefry-2x32 (Salmon et al. 2011)."""
    count = graph.broadcast(convert(count, UNSIGNED), np.broadcast_shapes(key.shape, count.shape))
    words = (key.high, key.low, key.high ^ key.low ^ 0x1BD11BDA)
    x, y = graph.broadcast(words[0], count.shape), count + words[1]
    for group in range(1, 6):
        for rotation in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            x = x + y
            y = x ^ (apply("shift_left", y, rotation) | apply("shift_right_logical", y, 32 - rotation))
        x, y = x + words[group % 3], y + (words[(group + 1) % 3] + group)
    return KeyArray(x, y)


def _random_split(key: KeyArray, shape: Shape, **_: Any) -> KeyArray:
    """Hashes the numbers 0, 1, 2 and so on under each key."""
    rank = len(key.shape)
    counts = graph.iota((*key.shape, *shape), *range(rank, rank + len(shape)))
    return _threefry(KeyArray(*(graph.broadcast(word, (*key.shape, *[1] * len(shape))) for word in key)), counts)


def _without_params(function: Callable[..., Node]) -> Callable[..., Node]:
    """Makes a rule for a primitive whose parameters, such as a requested accuracy, change nothing here."""
    return lambda *operands, **_: function(*operands)


_INSTRUCTIONS = ("add", "sub", "and", "or", "xor", "lt", "le", "eq", "ne", "sqrt", "floor", "ceil")
_SHIFTS = ("shift_left", "shift_right_logical", "shift_right_arithmetic")

RULES: dict[str, Callable[..., Any]] = {
    **{name: _without_params(functools.partial(apply, name)) for name in _INSTRUCTIONS},
    **{function.__name__: _without_params(function) for function in elementary.PRIMITIVES},
    **{name: functools.partial(_shift, name) for name in _SHIFTS},
    **{name: functools.partial(_min_or_max, name) for name in ("min", "max")},
    "abs": abs,
    "add_any": operator.add,
    "atan": lambda x, **_: elementary.atan2(x, constant(1, FLOAT)),
    "bitcast_convert_type": lambda x, new_dtype: bitcast(x, new_dtype),
    "clamp": lambda low, x, high: _min_or_max("min", _min_or_max("max", x, low), high),
    "convert_element_type": lambda x, new_dtype, **_: convert(x, new_dtype),
    "div": _divide,
    "ge": operator.ge,
    "gt": operator.gt,
    "integer_pow": _integer_power,
    "is_finite": lambda x: abs(x) < math.inf,
    "le_to": lambda x, y: _total_order(x) <= _total_order(y),
    "lt_to": lambda x, y: _total_order(x) < _total_order(y),
    "mul": _multiply,
    "neg": operator.neg,
    "not": lambda x: x ^ -1,
    "one_minus_square": lambda x, **_: apply("fma", -x, x, 1),
    "polynomial": _polynomial,
    "pow": _power,
    "random_bits": lambda key, shape, **_: operator.xor(*_random_split(key, shape)),
    "random_fold_in": _threefry,
    "random_seed": lambda seed, **_: KeyArray(constant(0, UNSIGNED, seed.shape), convert(seed, UNSIGNED)),
    "random_split": _random_split,
    "random_unwrap": lambda key: indexing.stack(*key, axis=len(key.shape)),
    "random_wrap": lambda words, **_: KeyArray(*indexing.unstack(words, words.rank - 1)),
    "reduce_precision": _reduce_precision,
    "rem": _remainder,
    "round": _round,
    "rsqrt": lambda x, **_: 1 / apply("sqrt", x),
    "select_n": select_n,
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "square": lambda x: x * x,
}
