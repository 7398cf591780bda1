"""Norms of vectors and of matrices. Where a norm is zero, so is its gradient."""

import math
from numbers import Real
from typing import Literal

from pullback._base.errors import ArgumentError
from pullback._base.habits import checks_keywords
from pullback._graph import ops
from pullback._graph.ops import composite
from pullback._graph.ops.linalg import require_matrices
from pullback._graph.types import Shape, float64, is_complex
from pullback._tensor.applying import apply
from pullback._tensor.arguments import as_axes
from pullback._tensor.creation import as_float, astype, constant, widened
from pullback._tensor.elementwise import abs, isfinite, where
from pullback._tensor.reduction import max, min, sum
from pullback._tensor.shape import expand_dims
from pullback._tensor.tensor import Axes, Operand, Tensor
from pullback.linalg._factorisations import svdvals


@checks_keywords
def vector_norm(
    x: Operand, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """Return `sum(abs(x) ** ord) ** (1 / ord)` over some axes, or over all.

    An `ord` of `inf` or `-inf` gives the greatest or least size, and 0 counts the nonzero elements.
    """
    x = as_float(x)
    axes = as_axes(axis, x.shape)
    if not isinstance(ord, Real) or math.isnan(ord):
        raise ArgumentError(f"The ord of a vector norm must be a number, not {ord!r}.")
    x = abs(x) if is_complex(x.dtype) else x
    # In float16, the square of 256 already overflows.
    norm = astype(_norm(widened(x), axes, float(ord)), x.dtype)
    return expand_dims(norm, axes) if keepdims else norm


@checks_keywords
def matrix_norm(
    x: Operand, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] | None = "fro"
) -> Tensor:
    """Return a norm of each matrix.

    "fro" is the 2-norm of the elements, and "nuc" the sum of the singular values. 1, 2 and `inf`
    give the greatest absolute column sum, singular value and absolute row sum, and their negatives
    the least.
    """
    x = as_float(x)
    require_matrices("matrix_norm", x.shape)
    match ord:
        case "fro" | None:
            norm = vector_norm(x, axis=(-2, -1))
        case "nuc":
            norm = sum(svdvals(x), axis=-1)
        case 2 | -2:
            norm = vector_norm(svdvals(x), axis=-1, ord=float(ord) * math.inf)
        case _ if ord in (1, -1, math.inf, -math.inf):
            sums = sum(abs(x), axis=-1 if math.isinf(ord) else -2)
            norm = vector_norm(sums, axis=-1, ord=ord * math.inf)
        case _:
            raise ArgumentError(
                f"The ord of a matrix norm must be 'fro', 'nuc', or 1, 2 or inf with either sign, "
                f"not {ord!r}."
            )
    return norm[..., None, None] if keepdims else norm


def _norm(x: Tensor, axes: Shape, ord: float) -> Tensor:
    if ord == 0:
        return sum(x != 0, axis=axes, dtype=x.dtype)
    of_zeros = 0 if ord > 0 else math.inf  # What zero becomes, to the power `ord` or `1 / ord`.
    if x.size == 0:
        return sum(x, axis=axes) + of_zeros
    if ord == 1:
        return sum(abs(x), axis=axes)
    if math.isinf(ord):
        return (max if ord > 0 else min)(abs(x), axis=axes)
    if ord == 2:
        unit = _unit_for_squares(x, axes)
        scaled = x * expand_dims(1 / unit, axes)
        total = sum(scaled * scaled, axis=axes)
        return unit * apply(composite.safe_sqrt, total)
    # A high power of even modest elements would overflow. No derivative depends on the unit.
    unit = apply(ops.without_derivative, _norm(x, axes, ord * math.inf))
    unit = where(isfinite(unit) & (unit != 0), unit, 1)
    powers = abs(x / expand_dims(unit, axes)) ** ord
    if ord < 2:  # At zero, the slope of this power or of its derivative is infinite.
        powers = where(x == 0, of_zeros, powers)
    total = sum(powers, axis=axes)
    return where(total == 0, of_zeros, unit * total ** (1 / ord))


def _unit_for_squares(x: Tensor, axes: Shape) -> Tensor:
    """Return 1, or where the squares would overflow or vanish, a power of two that prevents it."""
    limit, unit = (2.0**400, 2.0**608) if x.dtype == float64 else (2.0**50, 2.0**76)
    largest = max(abs(apply(ops.without_derivative, x)), axis=axes)
    large, small, one = (constant(each, x.dtype) for each in (unit, 1 / unit, 1))
    return where(largest > limit, large, where((largest < 1 / limit) & (largest > 0), small, one))
