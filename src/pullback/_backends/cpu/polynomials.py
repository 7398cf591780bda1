"""Transcendental functions of float32 vectors. The tests hold each to a bound on its error."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from pullback._backends.cpu.code import Code, Value, Variable
from pullback._graph.types import float32, float64, int32, int64

_FRACTION_BITS, _EXPONENT_BIAS = 23, 127
# Adding this rounds a float to an integer, and leaves that integer in the low bits.
_ROUNDER = 1.5 * 2**_FRACTION_BITS
# The high part is short enough that its product with any exponent is exact.
_LOG_2_HIGH = round(math.log(2) * 2**12) / 2**12
_LOG_2_LOW = math.log(2) - _LOG_2_HIGH
# Likewise, in float64, for any count of quarter turns in an angle below `_LARGEST_ANGLE`.
_QUARTER_HIGH = round(math.pi / 2 * 2**24) / 2**24
_QUARTER_LOW = math.pi / 2 - _QUARTER_HIGH + math.sin(math.pi) / 2  # What math.pi lacks.
_LARGEST_ANGLE = 2**24


def exp(code: Code, x: Value) -> Value:
    exponent, rest = _reduced(code, code.clamp(x, -104, 89))
    half = exponent >> 1  # Two factors reach the subnormal numbers and infinity.
    return (rest + 1) * _power_of_two(code, half) * _power_of_two(code, exponent - half)


def expm1(code: Code, x: Value) -> Value:
    exponent, rest = _reduced(code, code.clamp(x, -20, 89))
    half = _power_of_two(code, exponent - 1)  # The whole power may be infinite.
    y = 2 * code.multiply_add(rest, half, half - 0.5)
    return code.select(code.intrinsic("fabs", x) < 2**-30, x, y)


def tanh(code: Code, x: Value) -> Value:
    exponent, rest = _reduced(code, 2 * code.clamp(code.intrinsic("fabs", x), 0, 10))
    scale = _power_of_two(code, exponent)
    excess = code.multiply_add(rest, scale, scale - 1)  # exp(2|x|) - 1
    return code.intrinsic("copysign", excess / (excess + 2), x)


def log(code: Code, x: Value) -> Value:
    subnormal = x < 2.0 ** (1 - _EXPONENT_BIAS)
    bits = code.reinterpret(code.select(subnormal, x * 2.0**_FRACTION_BITS, x), int32)
    # x is 2 ** exponent * (1 + f), with 1 + f between the roots of a half and of two.
    exponent = (bits - _bits_of(math.sqrt(0.5))) >> _FRACTION_BITS
    f = code.reinterpret(bits - (exponent << _FRACTION_BITS), float32) - 1
    power = code.convert(code.select(subnormal, exponent - _FRACTION_BITS, exponent), float32)
    # log(1 + f) is 2 atanh(s), and 2 s is f - s f.
    s = f / (f + 2)
    square = s * s
    series = square * _horner(code, square, [2 / n for n in (3, 5, 7, 9)])
    small = code.multiply_add(power, _LOG_2_LOW, s * (series - f)) + f
    y = code.multiply_add(power, _LOG_2_HIGH, small)
    y = code.select(x < math.inf, code.select(x > 0, y, -math.inf), x)
    return code.select(x < 0, math.nan, y)


def log1p(code: Code, x: Value) -> Value:
    whole = x + 1
    lost = code.select((whole > 0) & (whole < math.inf), (x - (whole - 1)) / whole, 0)
    return code.select(whole.equals(1), x, log(code, whole) + lost)


def sin(code: Code, x: Value) -> Value:
    return code.select(x.equals(0), x, _wave(code, x, "sin", 0))


def cos(code: Code, x: Value) -> Value:
    return _wave(code, x, "cos", 1)


def _wave(code: Code, x: Value, name: str, quarters_ahead: int) -> Value:
    """Return the sine of an angle some quarter turns past `x`. `name` serves for huge angles."""
    wide = code.convert(x, float64)
    shifted = code.multiply_add(wide, 1 / math.pi, quarters_ahead / 2) + 1.5 * 2**52
    quarters = 2 * (shifted - 1.5 * 2**52) - quarters_ahead
    r = code.multiply_add(quarters, -_QUARTER_LOW, wide - quarters * _QUARTER_HIGH)
    y = r * _horner(code, r * r, [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)])
    is_odd = (code.reinterpret(shifted, int64) & 1).differs(0)
    result = Variable(code.convert(code.select(is_odd, -y, y), float32))
    any_is_huge = is_huge = code.intrinsic("fabs", x) > _LARGEST_ANGLE
    while (lanes := any_is_huge.lanes) > 1:
        halves = range(lanes - lanes // 2), range(lanes // 2, lanes)
        any_is_huge = code.shuffle(any_is_huge, halves[0]) | code.shuffle(any_is_huge, halves[1])
    code.either(
        any_is_huge,
        lambda: result.set(code.select(is_huge, code.library(name, x), result.get())),
        lambda: None,
    )
    return result.get()


def erf(code: Code, x: Value) -> Value:
    size = code.clamp(code.intrinsic("fabs", x), 0, 4)
    near = code.multiply_add(size, _horner(code, size * size, _fit(_erf_near_zero, 0, 1, 7)), size)
    far = 1 - exp(code, _horner(code, size - 1, _fit(_log_erfc_past_one, 0, 3, 9)))
    return code.intrinsic("copysign", code.select(size < 1, near, far), x)


def _erf_near_zero(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square) - 1


def _log_erfc_past_one(distance: float) -> float:
    return math.log(math.erfc(1 + distance))


@functools.cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return [float(each) for each in series.convert(kind=np.polynomial.Polynomial).coef]


def _reduced(code: Code, x: Value) -> tuple[Value, Value]:
    """Return `exponent` and `rest`, such that exp(x) is `2 ** exponent * (1 + rest)`."""
    shifted = code.multiply_add(x, 1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    r = code.multiply_add(whole, -_LOG_2_LOW, code.multiply_add(whole, -_LOG_2_HIGH, x))
    series = _horner(code, r, [1 / math.factorial(n) for n in range(2, 8)])
    return code.reinterpret(shifted, int32) - _bits_of(_ROUNDER), code.multiply_add(
        r * r, series, r
    )


def _horner(code: Code, x: Value, coefficients: Sequence[float]) -> Value:
    total = code.constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = code.multiply_add(total, x, coefficient)
    return total


def _power_of_two(code: Code, exponent: Value) -> Value:
    return code.reinterpret((exponent + _EXPONENT_BIAS) << _FRACTION_BITS, float32)


def _bits_of(number: float) -> int:
    return int(np.float32(number).view(np.int32))
