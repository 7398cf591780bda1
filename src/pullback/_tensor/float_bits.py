"""Functions of how a float is stored."""

import math

import numpy as np

from pullback._graph import ops
from pullback._tensor.applying import apply
from pullback._tensor.creation import as_float, constant, promote
from pullback._tensor.elementwise import isfinite, isnan, where
from pullback._tensor.tensor import Operand, Tensor


def signbit(x: Operand, /) -> Tensor:
    """Return whether the sign bit is set, which tells -0 from 0."""
    bits = _bits(as_float(x))
    return bits < constant(0, bits.dtype)


def copysign(x1: Operand, x2: Operand, /) -> Tensor:
    """Return the magnitude of `x1` with the sign of `x2`, element by element."""
    x1, x2 = map(as_float, promote(x1, x2))
    return where(signbit(x1) == signbit(x2), x1, -x1)


def nextafter(x1: Operand, x2: Operand, /) -> Tensor:
    """Return the float next to `x1` in the direction of `x2`. Its gradient goes to `x1`."""
    x1, x2 = map(as_float, promote(x1, x2))
    zero, bits = constant(0, x1.dtype), _bits(x1)
    one = constant(1, bits.dtype)
    moved = where((x1 < x2) == (x1 > zero), bits + one, bits - one)
    moved = where(x1 == zero, _bits(copysign(zero, x2)) + one, moved)
    moved = apply(ops.bitcast, where(x1 == x2, _bits(x2), moved), dtype=x1.dtype)
    # Subtracting a zero that has a slope changes nothing, not even -0.
    finite = where(isfinite(x1), x1, zero)
    moved = moved - (apply(ops.without_derivative, finite) - finite)
    return where(isnan(x1) | isnan(x2), constant(math.nan, x1.dtype), moved)


def _bits(x: Tensor) -> Tensor:
    return apply(ops.bitcast, x, dtype=np.dtype(f"i{x.dtype.itemsize}"))
