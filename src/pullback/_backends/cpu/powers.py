"""Powers, `log2` and `log10`, through a logarithm that is held in two floats.

An answer that a float can hold exactly, such as `10 ** 3` or `log10(1000)`, comes out exactly.
"""

import math
from fractions import Fraction

from pullback._backends.cpu import polynomials
from pullback._backends.cpu.code import Code, Value
from pullback._backends.cpu.floats import (
    LOG_2,
    LOG_10,
    exact_product,
    exact_sum,
    format_of,
    horner,
)
from pullback._graph.types import float32


def log2(code: Code, x: Value) -> Value:
    return _logarithm(code, x, 1 / LOG_2)


def log10(code: Code, x: Value) -> Value:
    return _logarithm(code, x, 1 / LOG_10)


def _logarithm(code: Code, x: Value, factor: Fraction) -> Value:
    high, low = _times(code, *_log(code, x), factor)
    return polynomials.as_logarithm(code, x, high + low)


def power(code: Code, x: Value, y: Value) -> Value:
    """The special cases are those of C's `pow`."""
    x, y = code.alike(x, y)
    size = code.intrinsic("fabs", x)
    high, low = _log(code, size)
    product, lost = exact_product(code, polynomials.as_logarithm(code, size, high), y)
    result = _exp(code, product, code.multiply_add(low, y, lost))
    is_whole, half = code.intrinsic("floor", y).equals(y), 0.5 * y
    is_odd = is_whole & code.intrinsic("floor", half).differs(half)
    result = code.select(size.equals(1) & y.equals(y), 1, result)
    result = code.select(is_odd, code.intrinsic("copysign", result, x), result)
    result = code.select((x < 0) & (x > -math.inf) & ~is_whole, math.nan, result)
    return code.select(x.equals(1) | y.equals(0), 1, result)


def _log(code: Code, x: Value) -> tuple[Value, Value]:
    """Return two floats whose sum is `log(x)`, for a positive and finite `x`."""
    (octaves, f), (log_2, log_2_low) = (
        polynomials.normalised(code, x),
        polynomials.LOG_2_PARTS[x.dtype],
    )
    # log(1 + f) is 2 s + 2/3 s**3 + 2/5 s**5 and so on, where s is f / (2 + f).
    divisor, divisor_low = exact_sum(code.constant(2, x.dtype), f)
    reciprocal = 1 / divisor
    s = f * reciprocal
    back, back_low = exact_product(code, s, divisor)
    s_low = code.multiply_add(-s, divisor_low, f - back - back_low) * reciprocal
    square, square_low = exact_product(code, s, s)
    cube, cube_low = exact_product(code, square, s)
    cube_low = code.multiply_add(square_low, s, cube_low)
    third, third_low = _times(code, cube, cube_low, Fraction(2, 3))
    last = 13 if x.dtype == float32 else 25
    series = square * horner(code, square, [2 / n for n in range(5, last + 1, 2)])
    high, first_loss = exact_sum(2 * s, third)
    high, second_loss = exact_sum(octaves * log_2, high)
    slope = code.multiply_add(code.multiply_add(square, square, square), 2, 2)
    low = code.multiply_add(s_low, slope, third_low + first_loss + second_loss)
    high, third_loss = exact_sum(high, cube * series)
    return exact_sum(high, code.multiply_add(octaves, log_2_low, low + third_loss))


def _times(code: Code, high: Value, low: Value, factor: Fraction) -> tuple[Value, Value]:
    factor_high, factor_low = format_of(high).pair(factor)
    product, lost = exact_product(code, high, factor_high)
    return product, code.multiply_add(low, factor_high, code.multiply_add(high, factor_low, lost))


def _exp(code: Code, high: Value, low: Value) -> Value:
    x = code.clamp(high, *polynomials.EXP_RANGE[high.dtype])
    (exponent, octaves), (log_2, log_2_low) = (
        polynomials.octaves(code, x),
        polynomials.LOG_2_PARTS[x.dtype],
    )
    low = code.multiply_add(octaves, -log_2_low, code.select(x.equals(high), low, 0))
    r, r_low = exact_sum(code.multiply_add(octaves, -log_2, x), low)
    whole, lost = exact_sum(code.constant(1, x.dtype), r)
    small = code.multiply_add(r_low, whole, lost)
    rest = code.multiply_add(r * r, polynomials.exp_series(code, r), small)
    return polynomials.scaled(code, whole + rest, exponent)
