"""Functions of each element by itself. Operands are promoted and broadcast."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from pullback._base.errors import DtypeError
from pullback._graph import ops
from pullback._graph.node import Op
from pullback._graph.sizes import decided
from pullback._graph.types import boolean, extremes, float16, is_complex, is_inexact, kind_of
from pullback._tensor.applying import apply
from pullback._tensor.arguments import as_integer
from pullback._tensor.creation import (
    as_float,
    as_tensor,
    astype,
    constant,
    promote,
    widened,
    zeros_like,
)
from pullback._tensor.following import followed
from pullback._tensor.tensor import Operand, Tensor
from pullback._tensor.weak import unrounded

Function = TypeVar("Function", bound=Callable[..., Any])

_BELOW_ALL, _ABOVE_ALL = -math.inf, math.inf
_NUMBERS = (int, float, np.integer, np.floating)


def _named(function: Function, name: str, description: str, is_binary: bool = False) -> Function:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Return {description}, element by element."
    return followed(function, number_is_operand=is_binary)


def _unary(
    name: str, op: Op, description: str, prepare: Callable[[Operand], Tensor] = as_float
) -> Callable[[Operand], Tensor]:
    def function(x: Operand, /) -> Tensor:
        x = prepare(x)
        return _OF_COMPLEX[op](x) if is_complex(x.dtype) and op in _OF_COMPLEX else apply(op, x)

    return _named(function, name, description)


def _rounding(op: Op, description: str) -> Callable[[Operand], Tensor]:
    def function(x: Operand, /) -> Tensor:
        x = as_tensor(x)
        if is_complex(x.dtype) and op is ops.round:
            return apply(ops.complex, apply(op, real(x)), apply(op, imag(x)))
        return apply(op, x) if is_inexact(x.dtype) else +x

    return _named(function, op.name, description)


def _binary(
    name: str, op: Op, description: str, prepare: Callable[[Operand], Tensor] = as_tensor
) -> Callable[[Operand, Operand], Tensor]:
    def function(x1: Operand, x2: Operand, /) -> Tensor:
        x1, x2 = map(prepare, promote(x1, x2))
        return apply(ops.bitwise_or if op is ops.add and x1.dtype == boolean else op, x1, x2)

    return _named(function, name, description, is_binary=prepare is not _as_boolean)


def _comparison(name: str, op: Op, description: str) -> Callable[[Operand, Operand], Tensor]:
    def function(x1: Operand, x2: Operand, /) -> Tensor:
        return apply(op, *promote(_comparable(x1, x2), _comparable(x2, x1)))

    return _named(function, name, description, is_binary=True)


def _comparable(number: Operand, other: Operand) -> Operand:
    """An integer that the other's dtype cannot hold compares as an infinity does."""
    if isinstance(number, int) and isinstance(other, Tensor) and other.dtype.kind in "iu":
        lowest, highest = extremes(other.dtype)
        return _BELOW_ALL if number < lowest else _ABOVE_ALL if number > highest else number
    return number


def _as_boolean(x: Operand) -> Tensor:
    return astype(as_tensor(x), boolean, copy=False)


negative = _unary("negative", ops.negative, "`-x`", as_tensor)
abs = _unary("abs", ops.absolute, "the absolute value", as_tensor)
sign = _unary("sign", ops.sign, "-1, 0 or 1, or `x / abs(x)` for a complex number", as_tensor)
sqrt = _unary("sqrt", ops.sqrt, "the square root")
exp = _unary("exp", ops.exp, "`e ** x`")
expm1 = _unary("expm1", ops.expm1, "`exp(x) - 1`, accurate near zero")
log = _unary("log", ops.log, "the natural logarithm")
log2 = _unary("log2", ops.log2, "the logarithm to base 2")
log10 = _unary("log10", ops.log10, "the logarithm to base 10")
log1p = _unary("log1p", ops.log1p, "`log(1 + x)`, accurate near zero")
tanh = _unary("tanh", ops.tanh, "the hyperbolic tangent")
erf = _unary("erf", ops.erf, "the error function")
sin = _unary("sin", ops.sin, "the sine")
cos = _unary("cos", ops.cos, "the cosine")
tan = _unary("tan", ops.tan, "the tangent")
asin = _unary("asin", ops.asin, "the inverse sine")
acos = _unary("acos", ops.acos, "the inverse cosine")
atan = _unary("atan", ops.atan, "the inverse tangent")
sinh = _unary("sinh", ops.sinh, "the hyperbolic sine")
cosh = _unary("cosh", ops.cosh, "the hyperbolic cosine")
asinh = _unary("asinh", ops.asinh, "the inverse hyperbolic sine")
acosh = _unary("acosh", ops.acosh, "the inverse hyperbolic cosine")
atanh = _unary("atanh", ops.atanh, "the inverse hyperbolic tangent")
erfc = _unary("erfc", ops.special.erfc, "`1 - erf(x)`, accurate for large `x`")
erfinv = _unary("erfinv", ops.special.erfinv, "the inverse of `erf`")
lgamma = _unary("lgamma", ops.special.lgamma, "`log(abs(gamma(x)))`")
bitwise_invert = _unary("bitwise_invert", ops.bitwise_invert, "`~x`", as_tensor)
logical_not = _unary("logical_not", ops.bitwise_invert, "`not x`", _as_boolean)

floor = _rounding(ops.floor, "the greatest integer that is not above `x`")
ceil = _rounding(ops.ceil, "the least integer that is not below `x`")
round = _rounding(ops.round, "the nearest integer, and the even one of two")
trunc = _rounding(ops.trunc, "the integer part")

add = _binary("add", ops.add, "`x1 + x2`")
subtract = _binary("subtract", ops.subtract, "`x1 - x2`")
floor_divide = _binary("floor_divide", ops.floor_divide, "`x1 // x2`")
remainder = _binary("remainder", ops.remainder, "`x1 % x2`")
atan2 = _binary("atan2", ops.atan2, "the angle of the point `(x2, x1)`", as_float)
hypot = _binary("hypot", ops.hypot, "`sqrt(x1**2 + x2**2)`, without overflow", as_float)
logaddexp = _binary("logaddexp", ops.logaddexp, "`log(exp(x1) + exp(x2))`, stably", as_float)
maximum = _binary("maximum", ops.maximum, "the greater, or NaN if either is")
minimum = _binary("minimum", ops.minimum, "the lesser, or NaN if either is")
equal = _comparison("equal", ops.equal, "`x1 == x2`")
not_equal = _comparison("not_equal", ops.not_equal, "`x1 != x2`")
less = _comparison("less", ops.less, "`x1 < x2`")
less_equal = _comparison("less_equal", ops.less_equal, "`x1 <= x2`")
bitwise_and = _binary("bitwise_and", ops.bitwise_and, "`x1 & x2`")
bitwise_or = _binary("bitwise_or", ops.bitwise_or, "`x1 | x2`")
bitwise_xor = _binary("bitwise_xor", ops.bitwise_xor, "`x1 ^ x2`")
bitwise_left_shift = _binary("bitwise_left_shift", ops.left_shift, "`x1 << x2`")
bitwise_right_shift = _binary("bitwise_right_shift", ops.right_shift, "`x1 >> x2`")
logical_and = _binary("logical_and", ops.bitwise_and, "`x1 and x2`", _as_boolean)
logical_or = _binary("logical_or", ops.bitwise_or, "`x1 or x2`", _as_boolean)
logical_xor = _binary("logical_xor", ops.bitwise_xor, "whether just one is true", _as_boolean)


@functools.partial(followed, number_is_operand=True)
def multiply(x1: Operand, x2: Operand, /) -> Tensor:
    """Return `x1 * x2`, element by element."""
    if _exceeds_float16(x1, x2) or _exceeds_float16(x2, x1):
        return _in_float32(multiply, x1, x2)
    x1, x2 = promote(x1, x2)
    return apply(ops.bitwise_and if x1.dtype == boolean else ops.multiply, x1, x2)


@functools.partial(followed, number_is_operand=True)
def divide(x1: Operand, x2: Operand, /) -> Tensor:
    """Return `x1 / x2`, element by element. Integers give the default float."""
    if _exceeds_float16(x1, x2) or _exceeds_float16(x2, x1):
        return _in_float32(divide, x1, x2)
    # A number need not fit the dtype of the integers that it meets, as in `pixels / 256`.
    operands = [x * 1.0 if isinstance(x, int) else x for x in (x1, x2)]
    return apply(ops.divide, *map(as_float, promote(*operands)))


def _exceeds_float16(number: Any, other: Operand) -> bool:
    """Whether a factor would become zero or infinite, though the product may well not."""
    if unrounded(number) is not None:  # Its value is not known yet.
        return isinstance(other, Tensor) and other.dtype == float16
    if isinstance(other, Tensor) and isinstance(number, _NUMBERS) and other.dtype == float16:
        return bool(number) and not 2**-14 <= (number if number > 0 else -1.0 * number) <= 65504
    return False


def _in_float32(function: Callable[..., Tensor], *operands: Operand) -> Tensor:
    return astype(
        function(*(widened(x) if isinstance(x, Tensor) else x for x in operands)), float16
    )


def greater(x1: Operand, x2: Operand, /) -> Tensor:
    return less(x2, x1)


def greater_equal(x1: Operand, x2: Operand, /) -> Tensor:
    return less_equal(x2, x1)


@followed
def pow(x1: Operand, x2: Operand, /) -> Tensor:
    """Return `x1 ** x2`, element by element."""
    x2 = decided(x2) if x2.__class__ is int else x2
    if type(x2) is int and 2 <= x2 <= 4:
        return functools.reduce(multiply, [promote(x1, x2)[0]] * x2)
    base, exponent = promote(x1, x2)
    if type(x2) is int and x2 < 0 and not is_inexact(base.dtype):
        raise DtypeError(
            f"Integers to the power {x2} would be truncated.", hint=f"Use the exponent {x2}.0."
        )
    return apply(ops.power, base, exponent)


@followed
def square(x: Operand, /) -> Tensor:
    return multiply(x, x)


@followed
def reciprocal(x: Operand, /) -> Tensor:
    x = as_float(x)
    return constant(1, x.dtype) / x


def positive(x: Operand, /) -> Tensor:
    return +as_tensor(x)


@followed
def real(x: Operand, /) -> Tensor:
    """Return the real part, which is all of a real number."""
    x = as_tensor(x)
    return apply(ops.real, x) if is_complex(x.dtype) else +x


@followed
def imag(x: Operand, /) -> Tensor:
    """Return the imaginary part, which is zero for a real number."""
    x = as_tensor(x)
    return apply(ops.imag, x) if is_complex(x.dtype) else zeros_like(x)


@followed
def conj(x: Operand, /) -> Tensor:
    """Return the complex conjugate."""
    x = as_tensor(x)
    return apply(ops.complex, real(x), -imag(x)) if is_complex(x.dtype) else +x


@followed
def complex(real: Operand, imag: Operand, /) -> Tensor:
    """Return the complex numbers that have these parts."""
    return apply(ops.complex, *(widened(as_float(x)) for x in promote(real, imag)))


@followed
def angle(x: Operand, /) -> Tensor:
    """Return the angle from the positive real axis, between `-pi` and `pi`."""
    return atan2(imag(x), real(x))


def squared_size(x: Tensor) -> Tensor:
    return square(real(x)) + square(imag(x)) if is_complex(x.dtype) else square(x)


@followed
def polygamma(n: int, x: Operand, /) -> Tensor:
    """Return the `n`-th derivative of `digamma`, element by element."""
    return apply(ops.special.polygamma, as_float(x), order=as_integer(n, "n", least=0))


def digamma(x: Operand, /) -> Tensor:
    """Return the derivative of `lgamma`, element by element."""
    return polygamma(0, x)


@followed
def isnan(x: Operand, /) -> Tensor:
    return not_equal(x, x)


@followed
def isinf(x: Operand, /) -> Tensor:
    x = as_float(x)
    if is_complex(x.dtype):
        return isinf(real(x)) | isinf(imag(x))
    return abs(x) == constant(math.inf, x.dtype)


@followed
def isfinite(x: Operand, /) -> Tensor:
    x = as_float(x)
    if is_complex(x.dtype):
        return isfinite(real(x)) & isfinite(imag(x))
    return abs(x) < constant(math.inf, x.dtype)


@followed
def where(condition: Operand, x1: Operand, x2: Operand, /) -> Tensor:
    """Return `x1` where `condition` is true, and `x2` elsewhere.

    The operand that is not selected gets a gradient of zero, even if its slope is infinite or NaN.
    """
    return apply(ops.where, as_tensor(condition), *promote(x1, x2))


@followed
def clip(x: Operand, /, min: "Operand | None" = None, max: "Operand | None" = None) -> Tensor:
    """Limit `x` to the range from `min` to `max`. At a bound itself the gradient goes to `x`."""
    x = y = +as_tensor(x)
    if min is not None and _comparable(min, x) is not _BELOW_ALL:
        y = where(less(y, min) | isnan(min), min, y)
    if max is not None and _comparable(max, x) is not _ABOVE_ALL:
        y = where(less(max, y) | isnan(max), max, y)
    return astype(y, x.dtype) if kind_of(y.dtype) == kind_of(x.dtype) else y


def _direction(z: Tensor) -> Tensor:
    is_zero, size = z == 0, abs(z)
    return apply(ops.complex, *(where(is_zero, 0, part / size) for part in (real(z), imag(z))))


# The functions that are written with the parts, since their ops take only real numbers.
_OF_COMPLEX: dict[Op, Callable[[Tensor], Tensor]] = {
    ops.absolute: lambda z: hypot(real(z), imag(z)),
    ops.sign: _direction,
    ops.log2: lambda z: _scaled(log(z), 1 / math.log(2)),
    ops.log10: lambda z: _scaled(log(z), 1 / math.log(10)),
}


def _scaled(z: Tensor, factor: float) -> Tensor:
    return apply(ops.complex, real(z) * factor, imag(z) * factor)
