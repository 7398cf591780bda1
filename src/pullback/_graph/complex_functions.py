"""Complex arithmetic and elementary functions, as formulas for the real and the imaginary part.

Branch cuts are C's, and on a cut the sign of zero chooses the side. The inverse functions follow
Kahan's "Branch cuts for complex elementary functions" (1987).
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from pullback._graph import ops
from pullback._graph.node import Op
from pullback._graph.ops import formulas as real
from pullback._graph.ops.formulas import Formula, negated_by, where

Pair: TypeAlias = tuple[Formula, Formula]


def multiply(z: Pair, w: Pair) -> Pair:
    (a, b), (c, d) = z, w
    return a * c - b * d, a * d + b * c


def _divide(z: Pair, w: Pair) -> Pair:
    """Smith's method, in which no square overflows."""
    (a, b), (c, d) = z, w
    is_wide = abs(c) >= abs(d)
    large, small = where(is_wide, c, d), where(is_wide, d, c)
    ratio = where(small.equals(0), 0, small / large)
    size = large + small * ratio
    return (
        where(is_wide, a + b * ratio, a * ratio + b) / size,
        where(is_wide, b - a * ratio, b * ratio - a) / size,
    )


def _is_zero(z: Pair) -> Formula:
    return z[0].equals(0) & z[1].equals(0)


def _chain(seed: Pair, slope: Pair) -> Pair:
    a, b = multiply(seed, slope)
    return where(_is_zero(seed), 0, a), where(_is_zero(seed), 0, b)


def _sqrt(z: Pair) -> Pair:
    a, b = z
    # A power of four keeps the sum below from overflowing, and its half from losing digits.
    is_large = real.maximum(abs(a), abs(b)) > 1
    x, y = (where(is_large, each * 0.25, each * 2.0**64) for each in z)
    root = real.sqrt((abs(x) + real.hypot(x, y)) * 0.5)
    root = where(is_large, root * 2, root * 2.0**-32)
    other = where(root.equals(0), 0, abs(b) / (2 * root))
    other = where(abs(b).equals(math.inf), math.inf, other)
    return where(a < 0, other, root), negated_by(b, where(a < 0, root, other))


def _times_sine(size: Formula, angle: Formula) -> Formula:
    """On the real axis it is zero, even where the size has overflowed."""
    return where(angle.equals(0), negated_by(size, angle), size * real.sin(angle))


def _exp(z: Pair) -> Pair:
    size, angle = real.exp(z[0]), z[1]
    return size * real.cos(angle), _times_sine(size, angle)


def _expm1(z: Pair) -> Pair:
    half = real.sin(z[1] * 0.5)
    return real.expm1(z[0]) * real.cos(z[1]) - 2 * half * half, _exp(z)[1]


def _log(z: Pair) -> Pair:
    a, b = z
    large, small = real.maximum(abs(a), abs(b)), real.minimum(abs(a), abs(b))
    near_one = real.log1p((large - 1) * (large + 1) + small * small) * 0.5
    size = where((large > 0.5) & (large < 2), near_one, real.log(real.hypot(a, b)))
    return size, real.atan2(b, a)


def _log1p(z: Pair) -> Pair:
    a, b = z
    size, angle = _log((1 + a, b))
    return where(abs(a) + abs(b) < 0.5, real.log1p(a * (2 + a) + b * b) * 0.5, size), angle


def _power(z: Pair, w: Pair) -> Pair:
    a, b = _exp(multiply(w, _log(z)))
    vanishes = _is_zero(z) & (w[0] > 0)
    return where(_is_zero(w), 1, where(vanishes, 0, a)), where(_is_zero(w) | vanishes, 0, b)


def _sinh(z: Pair) -> Pair:
    return real.sinh(z[0]) * real.cos(z[1]), _times_sine(real.cosh(z[0]), z[1])


def _cosh(z: Pair) -> Pair:
    return real.cosh(z[0]) * real.cos(z[1]), _times_sine(real.sinh(z[0]), z[1])


def _tanh(z: Pair) -> Pair:
    a, b = z
    near = real.maximum(real.minimum(a, 20), -20)  # Beyond, the real part is 1 or -1.
    slope, sinh = real.tan(b), real.sinh(near)
    secant = 1 + slope * slope
    size = 1 + secant * sinh * sinh
    fading = real.exp(2 * (abs(near) - abs(a)))
    return secant * sinh * real.cosh(near) / size, slope / size * fading


def _asin(z: Pair) -> Pair:
    (a, b), (c, d) = _sqrt((1 - z[0], -z[1])), _sqrt((1 + z[0], z[1]))
    return real.atan2(z[0], a * c - b * d), real.asinh(a * d - b * c)


def _acos(z: Pair) -> Pair:
    (a, b), (c, d) = _sqrt((1 - z[0], -z[1])), _sqrt((1 + z[0], z[1]))
    return 2 * real.atan2(a, c), real.asinh(b * c - a * d)


def _acosh(z: Pair) -> Pair:
    (a, b), (c, d) = _sqrt((z[0] - 1, z[1])), _sqrt((z[0] + 1, z[1]))
    return real.asinh(a * c + b * d), 2 * real.atan2(b, c)


def _atanh(z: Pair) -> Pair:
    a, b = abs(z[0]), z[1]
    distance = real.hypot(1 - a, b)
    size = real.log1p(4 * (a / distance / distance)) * 0.25
    return negated_by(z[0], size), real.atan2(b, ((1 - a) * (1 + a) - b * b) * 0.5) * 0.5


def _turned(function: Callable[[Pair], Pair]) -> Callable[[Pair], Pair]:
    """Return the function `-1j * function(1j * z)`."""

    def turned(z: Pair) -> Pair:
        a, b = function((-z[1], z[0]))
        return b, -a

    return turned


# Each takes a pair for each input, and gives a pair, or one formula if its result is not complex.
FUNCTIONS: dict[Op, Callable[..., Any]] = {
    ops.real: lambda z: z[0],
    ops.imag: lambda z: z[1],
    ops.equal: lambda z, w: z[0].equals(w[0]) & z[1].equals(w[1]),
    ops.not_equal: lambda z, w: ~(z[0].equals(w[0]) & z[1].equals(w[1])),
    ops.multiply: multiply,
    ops.divide: _divide,
    ops.chain: _chain,
    ops.power: _power,
    ops.sqrt: _sqrt,
    ops.exp: _exp,
    ops.expm1: _expm1,
    ops.log: _log,
    ops.log1p: _log1p,
    ops.sinh: _sinh,
    ops.cosh: _cosh,
    ops.tanh: _tanh,
    ops.sin: _turned(_sinh),
    ops.cos: lambda z: _cosh((-z[1], z[0])),
    ops.tan: _turned(_tanh),
    ops.asin: _asin,
    ops.acos: _acos,
    ops.atan: _turned(_atanh),
    ops.asinh: _turned(_asin),
    ops.acosh: _acosh,
    ops.atanh: _atanh,
}
