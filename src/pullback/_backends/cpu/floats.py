"""What the transcendental functions are built from: exact sums and products, and fitted series."""

import decimal
import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from pullback._backends.cpu.code import Code, Number, Value
from pullback._graph.types import Dtype, float32, float64, int32, int64

PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459")
LOG_2, LOG_10 = (Fraction(decimal.Context(prec=60).ln(decimal.Decimal(n))) for n in (2, 10))


class FloatFormat(NamedTuple):
    dtype: Dtype
    integer: Dtype
    fraction_bits: int
    bias: int

    @property
    def rounder(self) -> float:
        """Adding this rounds a float to an integer, and leaves that integer in the low bits."""
        return math.ldexp(1.5, self.fraction_bits)

    def bits_of(self, number: float) -> int:
        return int(np.asarray(number, self.dtype).view(self.integer))

    def pair(self, number: Fraction) -> tuple[float, float]:
        """Return the nearest float, and what that lacks."""
        high = float(self.dtype.type(float(number)))
        return high, float(number - Fraction(high))


def format_of(x: Value) -> FloatFormat:
    if x.dtype == float32:
        return FloatFormat(float32, int32, 23, 127)
    return FloatFormat(float64, int64, 52, 1023)


def parts(number: Fraction, *places: int) -> list[float]:
    """Cut a constant at some binary places, so that each part but the last has exact multiples."""
    found = []
    for place in places:
        found.append(part := Fraction(round(number * 2**place), 2**place))
        number -= part
    return [float(part) for part in (*found, number)]


def exact_sum(larger: Value, smaller: Value) -> tuple[Value, Value]:
    """Return the rounded sum, and what rounding lost."""
    total = larger + smaller
    return total, (larger - total) + smaller


def exact_product(code: Code, x: Value, y: Number) -> tuple[Value, Value]:
    """Return the rounded product, and what rounding lost."""
    x, y = code.alike(x, y)
    product = x * y
    if code.target.has_fused_multiply_add:
        return product, code.multiply_add(x, y, -product)
    # Dekker's method: the products of halves are exact.
    form = format_of(x)
    mask = -(2 ** (form.fraction_bits // 2 + 1))
    a, c = (code.reinterpret(code.reinterpret(z, form.integer) & mask, x.dtype) for z in (x, y))
    b, d = x - a, y - c
    return product, a * c - product + a * d + b * c + b * d


def horner(code: Code, x: Value, coefficients: Sequence[float]) -> Value:
    total = code.constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = code.multiply_add(total, x, coefficient)
    return total


@functools.cache
def fitted(
    function: Callable[[decimal.Decimal], decimal.Decimal], low: float, high: float, degree: int
) -> list[float]:
    """Return the polynomial that meets a function at Chebyshev's points, from its constant up.

    It is worked out in decimals, so that every machine gets the same coefficients.
    """
    angles = [math.pi * (n + 0.5) / (degree + 1) for n in range(degree + 1)]
    with decimal.localcontext(decimal.Context(prec=70)):
        points = [
            decimal.Decimal(f"{low + (high - low) * math.sin(x / 2) ** 2:.5g}") for x in angles
        ]
        differences = [function(point) for point in points]
        for order in range(1, degree + 1):
            for n in range(degree, order - 1, -1):
                rise = differences[n] - differences[n - 1]
                differences[n] = rise / (points[n] - points[n - order])
        series, zero = list[decimal.Decimal](), decimal.Decimal(0)
        for point, difference in zip(points[::-1], differences[::-1], strict=True):
            pairs = zip([difference, *series], [*series, zero], strict=True)
            series = [lower - point * same for lower, same in pairs]
        return [float(coefficient) for coefficient in series]
