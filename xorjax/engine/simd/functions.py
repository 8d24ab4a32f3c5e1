"""The elementary functions that models spend their time in, from float32 arithmetic alone.

Vector units have no instructions for them, and a call into the C library would take one lane at a time. Each reduces
its argument to a short range, on which a polynomial does the rest.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from xorjax.engine.simd.graph import FLOAT, INT, Node, Operand, apply, clip, convert, equal, reinterpret, where

_LN2 = math.log(2)
MANTISSA_BITS = 23
# Adding this rounds a float to an integer, which then lies in the sum's lowest bits.
_ROUNDER = 1.5 * 2**MANTISSA_BITS


def fitted(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """The coefficients, lowest first, of the polynomial that meets a function at the Chebyshev points of a range."""
    series = Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return [float(coefficient) for coefficient in series.convert(kind=Polynomial).coef]


_EXPM1_OVER_X = fitted(lambda x: math.expm1(x) / x, -_LN2 / 2, _LN2 / 2, 5)
_ATANH_OVER_X = [1 / n for n in range(1, 19, 2)]
_ERF_OVER_X = fitted(lambda square: math.erf(square**0.5) / square**0.5, 0, 1, 6)
# erfc(x) exp(x^2) / t, as a function of t = 2 / (2 + x), for x from 0 to 10.
_ERFC_TAIL = fitted(lambda t: math.erfc(2 / t - 2) * math.exp((2 / t - 2) ** 2) / t, 1 / 6, 1, 9)


def fma(x: Node, y: Operand, z: Operand) -> Node:
    """x y + z, rounded once."""
    return apply("fma", x, y, z)


def polynomial(coefficients: Sequence[Operand], x: Node) -> Node:
    """Horner's rule, for two or more coefficients with the lowest first."""
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total


def exp(x: Node) -> Node:
    """exp(x) = 2^n exp(r), where n is x / ln 2, rounded."""
    x = clip(x, -87.5, 88.8)
    # The bits of `rounded` end with the exponent of 2^(n - 1), which unlike 2^n is finite at the top of the range.
    rounded = fma(x, 1 / _LN2, _ROUNDER + 126)
    half_power = reinterpret(apply("shift_left", reinterpret(rounded, INT), MANTISSA_BITS), FLOAT)
    # ln 2 is taken away in two parts, since one float has too few of its digits.
    count, leading = rounded - (_ROUNDER + 126), float(np.float32(_LN2))
    rest = fma(count, leading - _LN2, fma(count, -leading, x))
    return polynomial([2, *(2 * coefficient for coefficient in _EXPM1_OVER_X)], rest) * half_power


def expm1(x: Node) -> Node:
    return where(abs(x) < _LN2 / 2, x * polynomial(_EXPM1_OVER_X, x), exp(x) - 1)


def log(x: Node, dtype: np.dtype[Any] = FLOAT) -> Node:
    """log(2^n m) = n ln 2 + 2 atanh((m - 1) / (m + 1)), where m is within a factor of sqrt 2 of 1."""
    bits = reinterpret(x, INT)
    exponent = apply("shift_right_arithmetic", bits - int(np.float32(0.5**0.5).view(INT)), MANTISSA_BITS)
    mantissa = convert(reinterpret(bits - apply("shift_left", exponent, MANTISSA_BITS), FLOAT), dtype)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = _ATANH_OVER_X[:5] if dtype == FLOAT else _ATANH_OVER_X
    result = fma(convert(exponent, dtype), _LN2, ratio * polynomial(series, ratio * ratio) * 2)
    result = where(x < math.inf, result, math.inf)
    return where(x > 0, result, convert(where(equal(x, 0), -math.inf, math.nan), dtype))


def log1p(x: Node) -> Node:
    # The second factor undoes the rounding of 1 + x.
    total = x + 1
    return where(equal(total, 1) | equal(x, math.inf), x, log(total) * (x / (total - 1)))


def logistic(x: Node) -> Node:
    return 1 / (exp(-x) + 1)


def tanh(x: Node) -> Node:
    growth = expm1(clip(x, -10, 10) * 2)
    return growth / (growth + 2)


def erfc(x: Node) -> Node:
    t = 2 / (abs(x) + 2)
    tail = exp(-(x * x)) * t * polynomial(_ERFC_TAIL, t)
    return where(x < 0, -tail + 2, tail)


def erf(x: Node) -> Node:
    return where(abs(x) < 1, x * polynomial(_ERF_OVER_X, x * x), -erfc(x) + 1)
