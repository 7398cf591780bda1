import math
from collections.abc import Callable
from typing import Any

from pullback._graph import ops
from pullback._graph.node import Op
from pullback._graph.types import is_complex
from pullback._tensor.applying import apply
from pullback._tensor.creation import astype, constant
from pullback._tensor.elementwise import (
    conj,
    cos,
    cosh,
    digamma,
    exp,
    hypot,
    imag,
    isinf,
    log,
    polygamma,
    real,
    sign,
    sin,
    sinh,
    sqrt,
    where,
)
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.table import vjp_of, without_slope

without_slope(
    ops.without_derivative,
    ops.sign,
    ops.floor,
    ops.ceil,
    ops.round,
    ops.trunc,
    ops.floor_divide,
    ops.equal,
    ops.not_equal,
    ops.less,
    ops.less_equal,
    ops.bitwise_invert,
    ops.bitwise_and,
    ops.bitwise_or,
    ops.bitwise_xor,
    ops.left_shift,
    ops.right_shift,
    ops.threefry,
    ops.bitcast,
)


def chain(seed: Tensor, slope: Tensor) -> Tensor:
    """Return `seed * slope`, which is zero wherever `seed` is, whatever the slope."""
    return apply(ops.chain, seed, slope)


def slopes(op: Op, *of_each_input: Callable[..., Tensor]) -> None:
    """Register an op's partial derivatives, each as a function of the result and the inputs.

    A complex cotangent holds those of the two parts, so it meets the slope's conjugate.
    """
    for input, slope in enumerate(of_each_input):
        vjp_of(op, input)(lambda seed, *values, slope=slope: chain(seed, conj(slope(*values))))


def _share(wins: Tensor, ties: Tensor, like: Tensor) -> Tensor:
    return where(ties, 0.5, astype(wins, like.dtype))


def _over_length(side: Tensor, length: Tensor) -> Tensor:
    """Zero at the origin, as the slope of `abs` is."""
    return where(length == 0, 0, side / length)


def _weight(a: Tensor, b: Tensor) -> Tensor:
    """The share of `exp(a)` in `exp(a) + exp(b)`. Equal infinities share evenly."""
    return 1 / (1 + exp(where(isinf(a) & (a == b), 0, b - a)))


def _over_square(side: Tensor, a: Tensor, b: Tensor) -> Tensor:
    length = hypot(a, b)
    return _over_length(_over_length(side, length), length)


slopes(ops.absolute, lambda y, x: sign(x))
slopes(ops.sqrt, lambda y, x: 0.5 / y)
slopes(ops.exp, lambda y, x: y)
slopes(ops.expm1, lambda y, x: exp(x))
slopes(ops.log, lambda y, x: 1 / x)
slopes(ops.log2, lambda y, x: 1 / math.log(2) / x)
slopes(ops.log10, lambda y, x: 1 / math.log(10) / x)
slopes(ops.log1p, lambda y, x: 1 / (1 + x))
slopes(ops.tanh, lambda y, x: 1 - y * y)
slopes(ops.erf, lambda y, x: 2 / math.sqrt(math.pi) * exp(-x * x))
slopes(ops.special.erfc, lambda y, x: -2 / math.sqrt(math.pi) * exp(-x * x))
slopes(ops.special.erfinv, lambda y, x: math.sqrt(math.pi) / 2 * exp(y * y))
slopes(ops.special.lgamma, lambda y, x: digamma(x))
slopes(ops.sin, lambda y, x: cos(x))
slopes(ops.cos, lambda y, x: -sin(x))
slopes(ops.tan, lambda y, x: 1 + y * y)
slopes(ops.asin, lambda y, x: 1 / sqrt((1 - x) * (1 + x)))
slopes(ops.acos, lambda y, x: -1 / sqrt((1 - x) * (1 + x)))
slopes(ops.atan, lambda y, x: 1 / (1 + x * x))
slopes(ops.sinh, lambda y, x: cosh(x))
slopes(ops.cosh, lambda y, x: sinh(x))
slopes(ops.asinh, lambda y, x: 1 / (sqrt(1 + x * x) if is_complex(x.dtype) else hypot(x, 1)))
slopes(ops.acosh, lambda y, x: 1 / (sqrt(x - 1) * sqrt(x + 1)))
slopes(ops.atanh, lambda y, x: 1 / ((1 - x) * (1 + x)))
slopes(ops.atan2, lambda y, a, b: _over_square(b, a, b), lambda y, a, b: _over_square(-a, a, b))
slopes(ops.hypot, lambda y, a, b: _over_length(a, y), lambda y, a, b: _over_length(b, y))
slopes(ops.logaddexp, lambda y, a, b: _weight(a, b), lambda y, a, b: _weight(b, a))
slopes(ops.multiply, lambda y, a, b: b, lambda y, a, b: a)
slopes(ops.chain, lambda y, a, b: b, lambda y, a, b: a)
slopes(ops.divide, lambda y, a, b: 1 / b, lambda y, a, b: -y / b)
slopes(
    ops.power,
    lambda y, a, b: b * a ** where((a == 0) & (b == 0), 0, b - 1),
    lambda y, a, b: y * log(where((a == 0) & (real(b) >= 0), 1, a)),
)
slopes(
    ops.maximum, lambda y, a, b: _share(a > b, a == b, y), lambda y, a, b: _share(b > a, a == b, y)
)
slopes(
    ops.minimum, lambda y, a, b: _share(a < b, a == b, y), lambda y, a, b: _share(b < a, a == b, y)
)


@vjp_of(ops.identity)
@vjp_of(ops.add, 0)
@vjp_of(ops.add, 1)
@vjp_of(ops.subtract, 0)
@vjp_of(ops.remainder, 0)
def _unchanged(seed: Tensor, *values: Tensor) -> Tensor:
    return seed


@vjp_of(ops.negative)
@vjp_of(ops.subtract, 1)
def _negated(seed: Tensor, *values: Tensor) -> Tensor:
    return -seed


@vjp_of(ops.remainder, 1)
def _divisor(seed: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return chain(seed, -(a // b))


@vjp_of(ops.where, 1)
def _taken(seed: Tensor, y: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return where(condition, seed, 0)


@vjp_of(ops.where, 2)
def _otherwise(seed: Tensor, y: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return where(condition, 0, seed)


@vjp_of(ops.convert)
def _convert(seed: Tensor, y: Tensor, x: Tensor, *, dtype: Any) -> Tensor:
    return astype(seed if is_complex(x.dtype) else real(seed), x.dtype)


@vjp_of(ops.special.polygamma)
def _polygamma(seed: Tensor, y: Tensor, x: Tensor, *, order: int) -> Tensor:
    return chain(seed, polygamma(order + 1, x))


vjp_of(ops.complex, 0)(lambda seed, *values: real(seed))
vjp_of(ops.complex, 1)(lambda seed, *values: imag(seed))
vjp_of(ops.real)(lambda seed, y, z: astype(seed, z.dtype))
vjp_of(ops.imag)(lambda seed, y, z: apply(ops.complex, constant(0, y.dtype), seed))
