"""The functions whose results people round or compare, as in `floor(n ** 0.5)` or `i % period == 0`.

Each takes float32, works in float64 and rounds once. So it gives the nearest float32 to the true value, as the C
library does for XLA, and a result that float32 can hold is exact.
"""

import math

from xorjax.engine.simd import functions
from xorjax.engine.simd.functions import fitted, fma, polynomial
from xorjax.engine.simd.graph import DOUBLE, FLOAT, INT, Node, apply, clip, convert, equal, reinterpret, where

_LN2 = math.log(2)
_EXP2 = [_LN2**n / math.factorial(n) for n in range(12)]
_SIN_OF_TURNS = [(-1) ** n * math.tau ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(9)]
_ATAN_OVER_X = fitted(lambda square: math.atan(square**0.5) / square**0.5, 0, 1, 14)
# The digits of 1 / 2 pi, in groups of 28 bits. The product of a group and a float32 is exact in float64.
_TURN_DIGITS = (0x28BE60D, 0xB939105, 0x4A7F09D, 0x5F47D4D, 0x377036D, 0x8A5664F, 0x10E4107)


def log(x: Node) -> Node:
    return _narrow(functions.log(x, DOUBLE))


def log2(x: Node) -> Node:
    return _narrow(_log2(x))


def exp2(x: Node) -> Node:
    return _narrow(_exp2(_wide(x)))


def power(x: Node, y: Node) -> Node:
    y, size = convert(y, FLOAT), abs(x)
    result = where(equal(size, 1) & equal(y, y), 1, _narrow(_exp2(_wide(y) * _log2(size))))
    is_odd = _is_whole(y) & apply("xor", _is_whole(y * 0.5), True)
    result = where(is_odd, _with_sign_of(x, result), result)
    result = where(_is_whole(y) | (x >= 0) | equal(x, -math.inf), result, math.nan)
    return where(equal(y, 0) | equal(x, 1), 1, result)


def cbrt(x: Node) -> Node:
    return _with_sign_of(x, _narrow(_exp2(_log2(abs(x)) * (1 / 3))))


def sinh(x: Node) -> Node:
    growth = _exp2(_wide(x) * (1 / _LN2))
    # Near zero the difference would lose its digits, and x is as good.
    return where(abs(x) < 2**-12, x, _narrow((growth - 1 / growth) * 0.5))


def cosh(x: Node) -> Node:
    growth = _exp2(_wide(x) * (1 / _LN2))
    return _narrow((growth + 1 / growth) * 0.5)


def sin(x: Node) -> Node:
    return where(equal(x, 0), x, _narrow(_sine(_turns(x))))


def cos(x: Node) -> Node:
    return _narrow(_cosine(_turns(x)))


def tan(x: Node) -> Node:
    turns = _turns(x)
    return where(equal(x, 0), x, _narrow(_sine(turns) / _cosine(turns)))


def atan2(y: Node, x: Node) -> Node:
    """Finds the angle to the nearest axis, and then mirrors it into the octant of the point."""
    across, up = abs(x), abs(y)
    is_steep = up > across
    slope = _wide(where(is_steep, across, up)) / _wide(where(is_steep, up, across))
    # Two zeros and two infinities have no quotient.
    slope = where(equal(across, up), _wide(up > 0), slope)
    angle = slope * polynomial(_ATAN_OVER_X, slope * slope)
    angle = where(is_steep, -angle + math.pi / 2, angle)
    return _with_sign_of(y, _narrow(where(_has_minus_sign(x), -angle + math.pi, angle)))


def remainder(x: Node, y: Node) -> Node:
    """Gives C's `fmod` by long division. Each round takes 48 bits of the quotient away, with no rounding."""
    rest, divisor = _wide(abs(x)), _wide(abs(y))
    reciprocal = 1 / divisor
    for bits in range(240, -1, -48):
        digit = apply("rint", rest * (reciprocal * 2.0**-bits))
        rest = fma(digit, divisor * -(2.0**bits), rest)
    rest = where(rest < 0, rest + divisor, rest)
    return where(abs(x) < abs(y), x, _with_sign_of(x, _narrow(rest)))


def _log2(x: Node) -> Node:
    return functions.log(x, DOUBLE) * (1 / _LN2)


def _exp2(x: Node) -> Node:
    """Squares 2^(x / 2), whose whole part fits the exponent of a float32."""
    half = clip(x, -200, 200) * 0.5
    whole = apply("rint", half)
    bits = apply("shift_left", convert(whole, INT) + 127, functions.MANTISSA_BITS)
    root = polynomial(_EXP2, half - whole) * _wide(reinterpret(bits, FLOAT))
    return root * root


def _turns(x: Node) -> Node:
    """Gives an angle of any size as a share of a turn, from -1/2 to 1/2."""
    angle = _wide(x)
    parts = [angle * (digits * 2.0 ** (-28 * place)) for place, digits in enumerate(_TURN_DIGITS, 1)]
    turns = _fraction(parts[0])
    for part in parts[1:]:
        turns = _fraction(turns + _fraction(part))
    return turns


def _sine(turns: Node) -> Node:
    near_zero = where(abs(turns) > 0.25, apply("rint", turns * 2) * 0.5 - turns, turns)
    return near_zero * polynomial(_SIN_OF_TURNS, near_zero * near_zero)


def _cosine(turns: Node) -> Node:
    complement = -abs(turns) + 0.25
    return complement * polynomial(_SIN_OF_TURNS, complement * complement)


def _fraction(x: Node) -> Node:
    return x - apply("rint", x)


def _is_whole(x: Node) -> Node:
    return equal(apply("floor", x), x)


def _has_minus_sign(x: Node) -> Node:
    """Whether a number is negative, or a negative zero."""
    return reinterpret(x, INT) < 0


def _with_sign_of(x: Node, size: Node) -> Node:
    return where(_has_minus_sign(x), -size, size)


def _wide(x: Node) -> Node:
    return convert(x, DOUBLE)


def _narrow(x: Node) -> Node:
    return convert(x, FLOAT)
