"""The circular functions and their inverses, on vectors. The tests bound the error of each."""

import math
from decimal import Decimal

from pullback._backends.cpu.code import Code, Value, Variable
from pullback._backends.cpu.floats import PI, exact_sum, fitted, format_of, horner, parts
from pullback._graph.types import float32, float64, int64

# Up to here, a count of quarter turns has exact products with the parts of one quarter turn.
_LARGEST_ANGLE = 2**24


def sin(code: Code, x: Value) -> Value:
    return code.select(x.equals(0), x, _with_huge_angles(code, "sin", x, _wave(code, x, 0)))


def cos(code: Code, x: Value) -> Value:
    return _with_huge_angles(code, "cos", x, _wave(code, x, 1))


def tan(code: Code, x: Value) -> Value:
    quarters, sine, cosine = _quadrant(code, wide := code.convert(x, float64))
    is_odd = (quarters & 1).differs(0)
    y = code.select(is_odd, -cosine, sine) / code.select(is_odd, sine, cosine)
    return code.select(
        x.equals(0), x, code.convert(_with_huge_angles(code, "tan", wide, y), x.dtype)
    )


def _wave(code: Code, x: Value, quarters_ahead: int) -> Value:
    """Return the sine of an angle some quarter turns past `x`."""
    if x.dtype == float64:
        quarters, sine, cosine = _quadrant(code, x)
        quarters = quarters + quarters_ahead
        y = code.select((quarters & 1).differs(0), cosine, sine)
        return code.select((quarters & 2).differs(0), -y, y)
    # With the spare bits of a float64, one series can span half a turn.
    wide, (high, low) = code.convert(x, float64), parts(PI / 2, 24)
    rounder = format_of(wide).rounder
    shifted = code.multiply_add(wide, 1 / math.pi, quarters_ahead / 2) + rounder
    quarters = 2 * (shifted - rounder) - quarters_ahead
    r = code.multiply_add(quarters, -low, wide - quarters * high)
    y = r * horner(code, r * r, _taylor(range(1, 14, 2)))
    is_odd = (code.reinterpret(shifted, int64) & 1).differs(0)
    return code.convert(code.select(is_odd, -y, y), float32)


def _quadrant(code: Code, x: Value) -> tuple[Value, Value, Value]:
    """Take whole quarter turns off a float64. Return the count, and the rest's sine and cosine."""
    rounder, (first, second, third, last) = format_of(x).rounder, parts(PI / 2, 28, 53, 82)
    shifted = code.multiply_add(x, 2 / math.pi, rounder)
    quarters = shifted - rounder
    r = code.multiply_add(quarters, -second, code.multiply_add(quarters, -first, x))
    r, low = exact_sum(r, quarters * -third)
    r, low = exact_sum(r, code.multiply_add(quarters, -last, low))
    square = r * r
    small = code.multiply_add(r * square, horner(code, square, _taylor(range(3, 18, 2))), low)
    whole, lost = exact_sum(code.constant(1, float64), -0.5 * square)
    series = horner(code, square, _taylor(range(4, 17, 2)))
    cosine = whole + code.multiply_add(square * square, series, code.multiply_add(-r, low, lost))
    return code.reinterpret(shifted, int64), r + small, cosine


def _taylor(powers: range) -> list[float]:
    return [(-1) ** (n // 2) / math.factorial(n) for n in powers]


def _with_huge_angles(code: Code, name: str, x: Value, y: Value) -> Value:
    """Return `y`, but the C library's answer where `x` is too large for us to reduce."""
    result, is_huge = Variable(y), code.intrinsic("fabs", x) > _LARGEST_ANGLE
    code.either(
        code.bits(is_huge).differs(0),
        lambda: result.set(code.select(is_huge, code.library(name, x), y)),
        lambda: None,
    )
    return result.get()


def asin(code: Code, x: Value) -> Value:
    return atan2(code, x, _other_leg(code, x))


def acos(code: Code, x: Value) -> Value:
    return atan2(code, _other_leg(code, x), x)


def _other_leg(code: Code, x: Value) -> Value:
    is_small = code.intrinsic("fabs", x) < 0.5
    return code.intrinsic("sqrt", code.select(is_small, 1 - x * x, (1 - x) * (1 + x)))


def atan(code: Code, x: Value) -> Value:
    return atan2(code, x, code.constant(1, x.dtype))


def atan2(code: Code, y: Value, x: Value) -> Value:
    y, x = code.alike(y, x)
    form, rise, run = format_of(x), code.intrinsic("fabs", y), code.intrinsic("fabs", x)
    is_steep = rise > run
    less, more = code.select(is_steep, run, rise), code.select(is_steep, rise, run)
    # Halving keeps their sum finite. Two zeros lie along the axis, and two infinities diagonally.
    scale = code.select(less > 1, code.constant(0.5, x.dtype), 1)
    is_far = less.equals(math.inf)
    more = code.select((is_far & more.equals(less)) | more.equals(0), 1, more * scale)
    less = code.select(is_far, 1, less * scale)
    is_diagonal = 2 * less > more
    t = code.select(is_diagonal, less - more, less) / code.select(is_diagonal, less + more, more)
    square, degree = t * t, 5 if x.dtype == float32 else 12
    rest = t * square * horner(code, square, fitted(_atan_near_zero, 0, 0.25, degree))
    # The angle is some eighths of a turn, plus or minus `t + rest`.
    eighths = code.select(is_diagonal, code.constant(1, x.dtype), 0)
    eighths = code.select(is_steep, 2 - eighths, eighths)
    is_behind = code.reinterpret(x, form.integer) < 0
    eighths = code.select(is_behind, 4 - eighths, eighths)
    t, rest = (code.select(is_steep ^ is_behind, -each, each) for each in (t, rest))
    high, low = parts(PI / 4, form.fraction_bits - 2)
    whole, lost = exact_sum(eighths * high, t)
    return code.intrinsic("copysign", whole + (code.multiply_add(eighths, low, rest) + lost), y)


def _atan_near_zero(square: Decimal) -> Decimal:
    """Return `(atan(t) - t) / t ** 3`."""
    return -sum(((-square) ** n / (2 * n + 3) for n in range(80)), Decimal(0))
