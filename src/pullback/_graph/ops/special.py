"""The gamma and error functions. Every back end computes them by these formulas.

The coefficients are those of Chebyshev interpolants, found in 50 digits.
"""

import functools
import math
from collections.abc import Callable

from pullback._base.errors import ArgumentError
from pullback._graph.node import Node, Op
from pullback._graph.ops.formulas import (
    Formula,
    erf,
    exp,
    log,
    minimum,
    nearest,
    negated_by,
    polynomial,
    sin,
    sqrt,
    where,
)
from pullback._graph.ops.requirements import FLOATS, require_dtype
from pullback._graph.types import TensorType

HIGHEST_ORDER = 20
# The Bernoulli numbers B(2), B(4) and so on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
# `lgamma(2 + t) / t`, for `t` up to 1/2 in size.
_NEAR_TWO = (
    0.42278433509846713, 0.32246703342411326, -0.0673523010531981,
    0.02058080842778038, -0.0073855510286719986, 0.002890510331034267,
    -0.0011927539118428156, 0.0005096695154115458, -0.00022315475400520507,
    9.945767355819498e-05, -4.49263133791557e-05, 2.0505590755833454e-05,
    -9.438715099211532e-06, 4.38470440459836e-06, -2.0439048107029907e-06,
    9.200527894968101e-07, -4.3252393445604814e-07, 2.78740805211359e-07,
    -1.3219945666117874e-07,
)  # fmt: skip
_NEAR_TWO_SINGLE = (
    0.422784335, 0.322467018, -0.0673522941, 0.0205816254, -0.00738592088,
    0.00287886868, -0.00118748481, 0.00057025125, -0.000250562021,
)  # fmt: skip
# `(1 + 2 * x) * exp(x * x) * erfc(x)`, in `(x - 3.75) / (x + 3.75)` (Shepherd and Laframboise).
_SCALED_ERFC = (
    1.2375126308378275, -0.14024059858554697, 0.003585415485463775,
    0.08227673849014516, -0.10880393014171785, 0.09230432116037876,
    -0.058693398590212366, 0.028362277418940665, -0.009746579552504244,
    0.0017556258530017257, 0.0002937136342850081, -0.0002901540809795271,
    5.1649211390702855e-05, 2.2384240314224437e-05, -1.1444412439171722e-05,
    -9.735619015182663e-07, 1.752057970166318e-06, -5.721597255990987e-08,
    -2.591069687796658e-07, 2.3261913276696566e-08, 3.8965452548985966e-08,
    -3.743568033634583e-09, -5.28428697963142e-09, 3.110310719839165e-10,
    4.434959070009628e-10,
)  # fmt: skip
_SCALED_ERFC_SINGLE = (
    1.23751262, -0.140240608, 0.0035863101, 0.0822774176, -0.108814585,
    0.092296368, -0.0586459829, 0.0283964821, -0.00984549109, 0.00168866223,
    0.000396704638, -0.000228747234,
)  # fmt: skip
# `erfinv(y) / (y * s)` to single precision, in `(s - 4.171875) / 2.171875`, where `s * s` is
# `4 - log(1 - y * y)`.
_SCALED_ERFINV = (
    0.83846524, 0.161618416, -0.127037779, 0.0915252999, -0.0622697639,
    0.0378459597, -0.0146333193, -0.0102115866, 0.0382235514, -0.0599535169,
    0.0444071008, -0.00446780254, 0.0325209446, -0.0606998881, -0.123893924,
    0.274311224, 0.0176825667, -0.314284005, 0.103486136, 0.156066057,
    -0.0810188158, -0.0298320699, 0.0190996238,
)  # fmt: skip


def _special(formula: Callable[[Formula], Formula]) -> Op:
    def schema(x: TensorType) -> TensorType:
        require_dtype(op.name, FLOATS, x)
        return x

    op = Op(formula.__name__.lstrip("_"), schema)
    op.decomposes(lambda x: formula(Formula(x)).node)
    return op


def _lgamma(x: Formula) -> Formula:
    """Below 8, factors bring the argument near 2. From there on it is Stirling's series."""
    is_reflected = x < -0.5
    y = where(is_reflected, -x, x)
    whole = nearest(y)
    t = y - whole
    factors = where(whole < 0.5, abs(y * (1 + y)), where(whole < 1.5, y, 1))
    for n in range(2, 8):
        factors = where(whole > n, factors * (t + n), factors)
    logarithm = log(where(y < 8, factors, y))
    near = t * polynomial(t, _NEAR_TWO if x.is_double else _NEAR_TWO_SINGLE)
    near = where(whole < 1.5, near - logarithm, near + logarithm)
    series = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_bernoulli(x), 1)]
    inverse = 1 / y
    far = polynomial(inverse * inverse, series) * inverse + (math.log(math.tau) - 1) / 2
    value = where(y < 8, near, (y - 0.5) * (logarithm - 1) + far)
    reflected = log(math.pi / abs(y * sin(math.pi * t))) - value
    return where(is_reflected, where(t.equals(0) | y.equals(math.inf), math.inf, reflected), value)


def _bernoulli(like: Formula) -> tuple[float, ...]:
    return _BERNOULLI if like.is_double else _BERNOULLI[:4]


def _erfc(x: Formula) -> Formula:
    y = minimum(abs(x), 28)
    coefficients = _SCALED_ERFC if x.is_double else _SCALED_ERFC_SINGLE
    scaled = polynomial((y - 3.75) / (y + 3.75), coefficients) / (1 + 2 * y)
    # The square of `high` is exact. Rounding all of the square would cost hundreds of last places.
    high = nearest(y * 128) * (1 / 128)
    tail = scaled * exp((high - y) * (high + y)) * exp(-high * high)
    return where(abs(x) < 0.5, 1 - erf(x), where(x < 0, 2 - tail, tail))


def _erfinv(signed: Formula) -> Formula:
    y = abs(signed)
    s = sqrt(4 - log((1 - y) * (1 + y)))
    x = y * s * polynomial((s - 4.171875) * (1 / 2.171875), _SCALED_ERFINV)
    if y.is_double:  # One step of Halley's method triples the digits.
        excess = where(y < 0.5, erf(x) - y, (1 - y) - Formula(erfc(x.node)))
        step = excess * exp(x * x) * (math.sqrt(math.pi) / 2)
        x = x - step / (1 + x * step)
    return negated_by(signed, where(y.equals(1), math.inf, x))


lgamma, erfc, erfinv = map(_special, (_lgamma, _erfc, _erfinv))


def _polygamma(x: TensorType, *, order: int) -> TensorType:
    require_dtype("polygamma" if order else "digamma", FLOATS, x)
    if not 0 <= order <= HIGHEST_ORDER:
        raise ArgumentError(f"polygamma takes an order from 0 to {HIGHEST_ORDER}, not {order}.")
    return x


# A derivative of `lgamma`. That of `order` 0 is the first.
polygamma = Op("polygamma", _polygamma)
FUNCTIONS = (lgamma, polygamma, erfc, erfinv)


@polygamma.decomposes
def _shifted_series(node: Node, *, order: int) -> Node:
    """The recurrence moves the argument up to where the asymptotic series has converged."""
    x, sign, factorial = Formula(node), (-1) ** (order + 1), math.factorial
    y, steps = where(x < 0, 1 - x, x), (10 if x.is_double else 5) + 2 * order
    inverse = 1 / (y + steps)
    series = [
        b * factorial(2 * k + order - 1) / factorial(2 * k) for k, b in enumerate(_bernoulli(x), 1)
    ]
    square = inverse * inverse
    total = polynomial(square, series) * square + inverse * (factorial(order) / 2)
    if order:
        total = (total + factorial(order - 1)) * _power(inverse, order)
    for n in reversed(range(steps)):
        total = total + _power(1 / (y + n if n else y), order + 1) * factorial(order)
    value = total * sign if order else log(y + steps) - total
    t = x - nearest(x)
    cotangent = sin(math.pi * (0.5 - abs(t))) / sin(math.pi * t)
    reflected = value * -sign - polynomial(cotangent, _cotangents_derivative(order))
    pole = math.inf if order % 2 else math.nan
    return where(x < 0, where(t.equals(0), pole, reflected), value).node


def _power(x: Formula, exponent: int) -> Formula:
    return functools.reduce(Formula.__mul__, [x] * exponent)


def _cotangents_derivative(order: int) -> list[float]:
    """Return a derivative of `pi * cot(pi * x)`, as a polynomial in that cotangent."""
    coefficients = [0, math.pi]
    for _ in range(order):
        slopes = [n * each for n, each in enumerate(coefficients)][1:]
        pairs = zip([*slopes, 0, 0], [0, 0, *slopes], strict=True)
        coefficients = [-math.pi * (a + b) for a, b in pairs]
    return coefficients
