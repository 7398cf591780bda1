"""Exponentials, logarithms and their kin, on vectors. The tests bound the error of each."""

import math
from decimal import Decimal

from pullback._backends.cpu.code import Code, Value
from pullback._backends.cpu.floats import LOG_2, PI, fitted, format_of, horner, parts
from pullback._graph.types import float32, float64, int32

# The high part is short enough that its product with any exponent is exact.
LOG_2_PARTS = {float32: parts(LOG_2, 12), float64: parts(LOG_2, 40)}
# Beyond these, `exp` is zero and `exp(x) / 2` is infinite.
EXP_RANGE = {float32: (-104, 90), float64: (-746, 711)}
# Beyond this, `exp(-x)` is lost beside 1.
_LARGE = {float32: 20, float64: 40}
_LEAST_EXPONENT = {float32: -80, float64: -700}


def exp(code: Code, x: Value) -> Value:
    exponent, rest = _reduced(code, code.clamp(x, *EXP_RANGE[x.dtype]))
    return scaled(code, rest + 1, exponent)


def exp_of_negative(code: Code, x: Value) -> Value:
    """A shorter `exp`, which gives zero well before the subnormals that slow Intel's processors."""
    exponent, rest = _reduced(code, x)
    power = _power_of_two(code, exponent, x)
    return code.select(x < _LEAST_EXPONENT[x.dtype], 0, code.multiply_add(rest, power, power))


def expm1(code: Code, x: Value) -> Value:
    largest = math.ceil((format_of(x).bias + 1) * math.log(2))
    exponent, rest = _reduced(code, code.clamp(x, -_LARGE[x.dtype], largest))
    half = _power_of_two(code, exponent - 1, x)  # The whole power may be infinite.
    y = 2 * code.multiply_add(rest, half, half - 0.5)
    return code.select(code.intrinsic("fabs", x) < 2**-60, x, y)


def tanh(code: Code, x: Value) -> Value:
    size = code.clamp(code.intrinsic("fabs", x), 0, _LARGE[x.dtype] / 2)
    exponent, rest = _reduced(code, 2 * size)
    scale = _power_of_two(code, exponent, x)
    excess = code.multiply_add(rest, scale, scale - 1)  # exp(2|x|) - 1
    return code.intrinsic("copysign", excess / (excess + 2), x)


def sinh(code: Code, x: Value) -> Value:
    size, square = code.intrinsic("fabs", x), x * x
    half, last = _half_exp(code, size), 11 if x.dtype == float32 else 19
    series = horner(code, square, [1 / math.factorial(n) for n in range(3, last + 1, 2)])
    y = code.select(size < 1, code.multiply_add(size * square, series, size), half - 0.25 / half)
    return code.intrinsic("copysign", y, x)


def cosh(code: Code, x: Value) -> Value:
    half = _half_exp(code, code.intrinsic("fabs", x))
    return half + 0.25 / half


def _half_exp(code: Code, x: Value) -> Value:
    exponent, rest = _reduced(code, code.clamp(x, *EXP_RANGE[x.dtype]))
    return scaled(code, rest + 1, exponent - 1)


def log(code: Code, x: Value) -> Value:
    (power, f), (high, low) = normalised(code, x), LOG_2_PARTS[x.dtype]
    # log(1 + f) is 2 atanh(s), and 2 s is f - s f.
    s = f / (f + 2)
    square, last = s * s, 9 if x.dtype == float32 else 21
    series = square * horner(code, square, [2 / n for n in range(3, last + 1, 2)])
    small = code.multiply_add(power, low, s * (series - f)) + f
    return as_logarithm(code, x, code.multiply_add(power, high, small))


def log1p(code: Code, x: Value) -> Value:
    whole = x + 1
    lost = code.select((whole > 0) & (whole < math.inf), (x - (whole - 1)) / whole, 0)
    return code.select(whole.equals(1), x, log(code, whole) + lost)


def asinh(code: Code, x: Value) -> Value:
    size, square = code.intrinsic("fabs", x), x * x
    excess = size + square / (1 + code.intrinsic("sqrt", square + 1))
    return code.intrinsic("copysign", _area(code, size, excess), x)


def acosh(code: Code, x: Value) -> Value:
    t = x - 1
    excess = t + code.intrinsic("sqrt", code.multiply_add(t, t, 2 * t))
    return code.select(x < 1, math.nan, _area(code, x, excess))


def _area(code: Code, x: Value, excess: Value) -> Value:
    """Return `log1p(excess)`, or `log(2 x)` for an `x` whose square may have overflowed."""
    is_large = x > 2**30
    y = log1p(code, code.select(is_large, x - 1, excess))
    return code.select(is_large, y + math.log(2), y)


def atanh(code: Code, x: Value) -> Value:
    size = code.intrinsic("fabs", x)
    twice, gap = 2 * size, 1 - size
    is_small = size < 0.5
    ratio = code.select(is_small, twice * size, twice) / gap
    excess = code.select(is_small, twice + ratio, ratio)
    return code.intrinsic("copysign", 0.5 * log1p(code, excess), x)


def erf(code: Code, x: Value) -> Value:
    largest, near_degree, far_degree = (4, 7, 9) if x.dtype == float32 else (6, 12, 17)
    size = code.clamp(code.intrinsic("fabs", x), 0, largest)
    series = horner(code, size * size, fitted(_erf_near_zero, 0, 1, near_degree))
    if x.dtype == float32:
        rest = exp_of_negative(
            code, horner(code, size - 1, fitted(_log_erfc_past_one, 0, 3, far_degree))
        )
    else:
        factor = fitted(_scaled_erfc, 0, 5 / 8, far_degree)
        rest = exp(code, -size * size) * horner(code, (size - 1) / (size + 2), factor)
    y = code.select(size < 1, code.multiply_add(size, series, size), 1 - rest)
    return code.intrinsic("copysign", y, x)


def _erf(x: Decimal) -> Decimal:
    term = total = x
    for n in range(1, 200):
        term *= -x * x / n
        total += term / (2 * n + 1)
    return 2 * total / (Decimal(PI.numerator) / PI.denominator).sqrt()


def _erf_near_zero(square: Decimal) -> Decimal:
    return _erf(square.sqrt()) / square.sqrt() - 1


def _log_erfc_past_one(distance: Decimal) -> Decimal:
    return (1 - _erf(1 + distance)).ln()


def _scaled_erfc(t: Decimal) -> Decimal:
    x = (1 + 2 * t) / (1 - t)
    return (1 - _erf(x)) * (x * x).exp()


def normalised(code: Code, x: Value) -> tuple[Value, Value]:
    """Write `x` as `2 ** power * (1 + f)`, with `1 + f` between the roots of a half and of two."""
    _, integer, fraction_bits, bias = form = format_of(x)
    subnormal = x < 2.0 ** (1 - bias)
    bits = code.reinterpret(code.select(subnormal, x * 2.0**fraction_bits, x), integer)
    exponent = (bits - form.bits_of(math.sqrt(0.5))) >> fraction_bits
    f = code.reinterpret(bits - (exponent << fraction_bits), x.dtype) - 1
    exponent = code.select(subnormal, exponent - fraction_bits, exponent)
    return code.convert(code.convert(exponent, int32), x.dtype), f


def as_logarithm(code: Code, x: Value, y: Value) -> Value:
    """Return `y` where `x` is positive and finite, and elsewhere what any logarithm of it is."""
    y = code.select(x < math.inf, code.select(x > 0, y, -math.inf), x)
    return code.select(x < 0, math.nan, y)


def octaves(code: Code, x: Value) -> tuple[Value, Value]:
    """Return the integer nearest to `x / log(2)`, and that as a float."""
    form = format_of(x)
    shifted = code.multiply_add(x, 1 / math.log(2), form.rounder)
    exponent = code.reinterpret(shifted, form.integer) - form.bits_of(form.rounder)
    return exponent, shifted - form.rounder


def exp_series(code: Code, r: Value) -> Value:
    """Return `(exp(r) - 1 - r) / r ** 2`, for an `r` within half an octave of zero."""
    last = 7 if r.dtype == float32 else 13
    return horner(code, r, [1 / math.factorial(n) for n in range(2, last + 1)])


def scaled(code: Code, x: Value, exponent: Value) -> Value:
    half = exponent >> 1  # Two factors reach the subnormal numbers and infinity.
    return x * _power_of_two(code, half, x) * _power_of_two(code, exponent - half, x)


def _reduced(code: Code, x: Value) -> tuple[Value, Value]:
    """Return `exponent` and `rest`, such that exp(x) is `2 ** exponent * (1 + rest)`."""
    (exponent, whole), (high, low) = octaves(code, x), LOG_2_PARTS[x.dtype]
    r = code.multiply_add(whole, -low, code.multiply_add(whole, -high, x))
    return exponent, code.multiply_add(r * r, exp_series(code, r), r)


def _power_of_two(code: Code, exponent: Value, like: Value) -> Value:
    form = format_of(like)
    return code.reinterpret((exponent + form.bias) << form.fraction_bits, form.dtype)
