"""The elementary functions, built from arithmetic alone.

Vector units have no instructions for them, and a call into the C library would take one lane at a time. Each reduces
its argument to a short range, on which a polynomial does the rest.

Those that models spend their time in, from `exp` to `erf`, work in float32. The others give results that people round
or compare, as in `floor(n ** 0.5)`, so they work in float64 and round once. That gives the nearest float32 to the true
value, as the C library does for XLA, and a result that float32 can hold is exact.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from xorjax.engine.simd.graph import DOUBLE, FLOAT, INT, Node, Operand, apply, bitcast, clip, convert, equal, where


def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """Gives the coefficients of the polynomial that meets a function at the Chebyshev points of a range."""
    series = Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return [float(coefficient) for coefficient in series.convert(kind=Polynomial).coef]


_LN2 = math.log(2)
_MANTISSA_BITS = 23
# Adding this rounds a float to an integer, which then lies in the sum's lowest bits.
_ROUNDER = 1.5 * 2**_MANTISSA_BITS
# The digits of 1 / 2 pi, in groups of 28 bits. The product of a group and a float32 is exact in float64.
_TURN_DIGITS = (0x28BE60D, 0xB939105, 0x4A7F09D, 0x5F47D4D, 0x377036D, 0x8A5664F, 0x10E4107)

_EXP2 = [_LN2**n / math.factorial(n) for n in range(12)]
_EXPM1_OVER_X = _fit(lambda x: math.expm1(x) / x, -_LN2 / 2, _LN2 / 2, 5)
_ATANH_OVER_X = [1 / n for n in range(1, 19, 2)]
_ATAN_OVER_X = _fit(lambda square: math.atan(square**0.5) / square**0.5, 0, 1, 14)
_SIN_OF_TURNS = [(-1) ** n * math.tau ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(9)]
_ERF_OVER_X = _fit(lambda square: math.erf(square**0.5) / square**0.5, 0, 1, 6)
# This is erfc(x) exp(x^2) / t, as a function of t = 2 / (2 + x), for x from 0 to 10.
_ERFC_TAIL = _fit(lambda t: math.erfc(2 / t - 2) * math.exp((2 / t - 2) ** 2) / t, 1 / 6, 1, 9)


def horner(coefficients: Sequence[Operand], x: Node) -> Node:
    """Evaluates a polynomial of two or more coefficients, with the lowest first."""
    total = apply("fma", x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = apply("fma", total, x, coefficient)
    return total


def exp(x: Node) -> Node:
    """Uses exp(x) = 2^n exp(r), where n is x / ln 2, rounded."""
    x = clip(x, -87.5, 88.8)
    # The bits of `rounded` end with the exponent of 2^(n - 1), which unlike 2^n is finite at the top of the range.
    rounded = apply("fma", x, 1 / _LN2, _ROUNDER + 126)
    half_power = bitcast(apply("shift_left", bitcast(rounded, INT), _MANTISSA_BITS), FLOAT)
    # ln 2 is taken away in two parts, since one float has too few of its digits.
    n, leading = rounded - (_ROUNDER + 126), float(np.float32(_LN2))
    rest = apply("fma", n, leading - _LN2, apply("fma", n, -leading, x))
    return horner([2, *(2 * coefficient for coefficient in _EXPM1_OVER_X)], rest) * half_power


def expm1(x: Node) -> Node:
    return where(abs(x) < _LN2 / 2, x * horner(_EXPM1_OVER_X, x), exp(x) - 1)


def log1p(x: Node) -> Node:
    # The second factor undoes the rounding of 1 + x.
    total = x + 1
    return where(equal(total, 1) | equal(x, math.inf), x, _log(total, FLOAT) * (x / (total - 1)))


def logistic(x: Node) -> Node:
    return 1 / (exp(-x) + 1)


def tanh(x: Node) -> Node:
    growth = expm1(clip(x, -10, 10) * 2)
    return growth / (growth + 2)


def erfc(x: Node) -> Node:
    t = 2 / (abs(x) + 2)
    tail = exp(-(x * x)) * t * horner(_ERFC_TAIL, t)
    return where(x < 0, -tail + 2, tail)


def erf(x: Node) -> Node:
    return where(abs(x) < 1, x * horner(_ERF_OVER_X, x * x), -erfc(x) + 1)


def log(x: Node) -> Node:
    return convert(_log(x, DOUBLE), FLOAT)


def log2(x: Node) -> Node:
    return convert(_log2(x), FLOAT)


def exp2(x: Node) -> Node:
    return convert(_exp2(convert(x, DOUBLE)), FLOAT)


def power(x: Node, y: Node) -> Node:
    y, magnitude = convert(y, FLOAT), abs(x)
    is_one = equal(magnitude, 1) & equal(y, y)
    result = where(is_one, 1, convert(_exp2(convert(y, DOUBLE) * _log2(magnitude)), FLOAT))
    is_odd = _is_integer(y) & (_is_integer(y * 0.5) ^ True)
    result = where(is_odd, _with_sign_of(x, result), result)
    result = where(_is_integer(y) | (x >= 0) | equal(x, -math.inf), result, math.nan)
    return where(equal(y, 0) | equal(x, 1), 1, result)


def cbrt(x: Node) -> Node:
    return _with_sign_of(x, convert(_exp2(_log2(abs(x)) * (1 / 3)), FLOAT))


def sinh(x: Node) -> Node:
    growth = _exp2(convert(x, DOUBLE) * (1 / _LN2))
    # Near zero the difference would lose its digits, and x is as good.
    return where(abs(x) < 2**-12, x, convert((growth - 1 / growth) * 0.5, FLOAT))


def cosh(x: Node) -> Node:
    growth = _exp2(convert(x, DOUBLE) * (1 / _LN2))
    return convert((growth + 1 / growth) * 0.5, FLOAT)


def sin(x: Node) -> Node:
    return where(equal(x, 0), x, convert(_sin(_turns(x)), FLOAT))


def cos(x: Node) -> Node:
    return convert(_cos(_turns(x)), FLOAT)


def tan(x: Node) -> Node:
    turns = _turns(x)
    return where(equal(x, 0), x, convert(_sin(turns) / _cos(turns), FLOAT))


def atan2(y: Node, x: Node) -> Node:
    """Finds the angle to the nearest axis, and then mirrors it into the octant of the point."""
    across, up = abs(x), abs(y)
    is_steep = up > across
    slope = convert(where(is_steep, across, up), DOUBLE) / convert(where(is_steep, up, across), DOUBLE)
    # Two zeros and two infinities have no quotient.
    slope = where(equal(across, up), convert(up > 0, DOUBLE), slope)
    angle = slope * horner(_ATAN_OVER_X, slope * slope)
    angle = where(is_steep, -angle + math.pi / 2, angle)
    return _with_sign_of(y, convert(where(bitcast(x, INT) < 0, -angle + math.pi, angle), FLOAT))


def fmod(x: Node, y: Node) -> Node:
    """Gives C's `fmod` by long division. Each step takes 48 bits of the quotient away, with no rounding."""
    rest, divisor = convert(abs(x), DOUBLE), convert(abs(y), DOUBLE)
    reciprocal = 1 / divisor
    for bits in range(240, -1, -48):
        digit = apply("rint", rest * (reciprocal * 2.0**-bits))
        rest = apply("fma", digit, divisor * -(2.0**bits), rest)
    rest = where(rest < 0, rest + divisor, rest)
    return where(abs(x) < abs(y), x, _with_sign_of(x, convert(rest, FLOAT)))


def _log(x: Node, dtype: np.dtype) -> Node:
    """Uses log(2^n m) = n ln 2 + 2 atanh((m - 1) / (m + 1)), where m is within a factor of sqrt 2 of 1."""
    bits = bitcast(x, INT)
    exponent = apply("shift_right_arithmetic", bits - int(np.float32(0.5**0.5).view(INT)), _MANTISSA_BITS)
    mantissa = convert(bitcast(bits - apply("shift_left", exponent, _MANTISSA_BITS), FLOAT), dtype)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = _ATANH_OVER_X[:5] if dtype == FLOAT else _ATANH_OVER_X
    result = apply("fma", convert(exponent, dtype), _LN2, ratio * horner(series, ratio * ratio) * 2)
    result = where(x < math.inf, result, math.inf)
    return where(x > 0, result, convert(where(equal(x, 0), -math.inf, math.nan), dtype))


def _log2(x: Node) -> Node:
    return _log(x, DOUBLE) * (1 / _LN2)


def _exp2(x: Node) -> Node:
    """Squares 2^(x / 2), whose integer part fits the exponent of a float32."""
    half = clip(x, -200, 200) * 0.5
    integer = apply("rint", half)
    bits = apply("shift_left", convert(integer, INT) + 127, _MANTISSA_BITS)
    root = horner(_EXP2, half - integer) * convert(bitcast(bits, FLOAT), DOUBLE)
    return root * root


def _turns(x: Node) -> Node:
    """Gives an angle of any size as a share of a turn, from -1/2 to 1/2."""
    angle = convert(x, DOUBLE)
    parts = [angle * (digits * 2.0 ** (-28 * place)) for place, digits in enumerate(_TURN_DIGITS, 1)]
    turns = _fraction(parts[0])
    for part in parts[1:]:
        turns = _fraction(turns + _fraction(part))
    return turns


def _sin(turns: Node) -> Node:
    near_zero = where(abs(turns) > 0.25, apply("rint", turns * 2) * 0.5 - turns, turns)
    return near_zero * horner(_SIN_OF_TURNS, near_zero * near_zero)


def _cos(turns: Node) -> Node:
    complement = -abs(turns) + 0.25
    return complement * horner(_SIN_OF_TURNS, complement * complement)


def _fraction(x: Node) -> Node:
    return x - apply("rint", x)


def _is_integer(x: Node) -> Node:
    return equal(apply("floor", x), x)


def _with_sign_of(x: Node, magnitude: Node) -> Node:
    """Reads the sign bit, so that negative zero counts as negative."""
    return where(bitcast(x, INT) < 0, -magnitude, magnitude)


PRIMITIVES = (exp, expm1, log1p, logistic, tanh, erfc, erf, log, log2, exp2, cbrt, sinh, cosh, sin, cos, tan, atan2)
"""Each of these is the rule for the primitive of its name."""
