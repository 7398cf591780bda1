"""Linear systems, inverses, determinants and rank."""

import math
from typing import NamedTuple

from pullback._base.errors import ShapeError
from pullback._graph.node import Op
from pullback._graph.ops import linalg
from pullback._graph.ops.requirements import broadcast_shapes
from pullback._graph.types import HALVES, complex128, float32, float64, is_complex, real_dtype
from pullback._runtime.context import context
from pullback._tensor.applying import apply, apply_several
from pullback._tensor.creation import as_float, asarray, astype, eye, promote
from pullback._tensor.elementwise import conj, squared_size
from pullback._tensor.following import followed
from pullback._tensor.inspection import finfo
from pullback._tensor.patterns import tril, triu
from pullback._tensor.reduction import count_nonzero
from pullback._tensor.shape import broadcast_to, moveaxis, reshape
from pullback._tensor.tensor import Operand, Tensor
from pullback.linalg._factorisations import svdvals
from pullback.linalg._failures import checked

_SINGULAR = (
    "Cannot solve with or invert a matrix that is singular, or so nearly that the result "
    "overflows. linalg.pinv gives the least-squares answer."
)


class LstsqResult(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


@followed
def solve(x1: Operand, x2: Operand, /, *, check: bool = True) -> Tensor:
    """Return the `y` for which `x1 @ y` is `x2`.

    `x2` is one vector `(n,)`, or matrices `(..., n, k)` whose batch broadcasts with that of `x1`.
    A singular matrix is an error. Without `check`, it gives NaN.
    """
    return _solved(linalg.solve, x1, x2, check)


@followed
def solve_triangular(
    a: Operand, b: Operand, /, upper: bool = False, *, check: bool = True
) -> Tensor:
    """Return `solve(tril(a), b)`, or with `upper` `solve(triu(a), b)`, by substitution."""
    return _solved(linalg.solve_triangular, a, b, check, upper=bool(upper))


@followed
def cholesky_solve(
    factor: Operand, b: Operand, /, upper: bool = False, *, check: bool = True
) -> Tensor:
    """Return `solve(a, b)`, given the `factor` that `cholesky(a, upper=upper)` gave."""
    factor, b = promote(factor, b)
    linalg.require_matrices("cholesky_solve", factor.shape, square=True)
    if b.ndim == 1:
        return cholesky_solve(factor, b[:, None], upper, check=check)[..., 0]
    lower, transposed = (conj(factor.mT), factor) if upper else (factor, conj(factor.mT))
    half = solve_triangular(lower, b, check=check)
    return solve_triangular(transposed, half, upper=True, check=check)


@followed
def inv(x: Operand, /, *, check: bool = True) -> Tensor:
    """Return the inverse. A singular matrix is an error. Without `check`, it gives NaN."""
    x = as_float(x)
    linalg.require_matrices("inv", x.shape, square=True)
    return solve(x, eye(x.shape[-1], dtype=x.dtype), check=check)


def pinv(x: Operand, /, *, rtol: "Operand | None" = None) -> Tensor:
    """Return the pseudoinverse. `rtol` decides which singular values count, as in `matrix_rank`."""
    x = as_float(x)
    return apply(linalg.pinv, x, _tolerances("pinv", x, rtol))


def lstsq(a: Operand, b: Operand, /, *, rtol: "Operand | None" = None) -> LstsqResult:
    """Return the shortest `solution` that minimises the length of `a @ solution - b`.

    `b` is as in `solve`. `residuals` holds that squared length for each right side, whatever the
    `rank`. `rtol` is as in `matrix_rank`, but the work is in double precision, so by default it
    drops only what the rounding of `a` hides, however many rows there are.
    """
    a, b = map(as_float, promote(a, b))
    linalg.require_matrices("lstsq", a.shape)
    _require_right_side(a, b)
    dtype, real = a.dtype, real_dtype(a.dtype)
    if rtol is None:
        rounding = finfo(dtype).eps * (1 if dtype in HALVES else min(a.shape[-2:]))
        rtol = max(rounding, finfo(float64).eps * max(a.shape[-2:]))
    a, columns = in_double(a), in_double(b[:, None] if b.ndim == 1 else b)
    with context.changed(products_in=None):  # As in any solver, mixed precision narrows nothing.
        inverse = pinv(a, rtol=rtol)
        solution = inverse @ columns
        # A product with an inverse leaves a residual that grows with the condition number.
        solution = solution + inverse @ (columns - a @ solution)
        residuals = squared_size(a @ solution - columns).sum(axis=-2)
    if b.ndim == 1:
        solution, residuals = solution[..., 0], residuals[..., 0]
    rank, values = matrix_rank(a, rtol=rtol), astype(svdvals(a), real)
    return LstsqResult(astype(solution, dtype), astype(residuals, real), rank, values)


def matrix_rank(x: Operand, /, *, rtol: "Operand | None" = None) -> Tensor:
    """Return how many singular values exceed `rtol` times the largest.

    `rtol` is a number, or one for each matrix. It defaults to the dtype's epsilon times the length
    of the longer side. In half precision, where that would soon exceed 1, it is just epsilon.
    """
    x = as_float(x)
    tolerances, values = _tolerances("matrix_rank", x, rtol), svdvals(x)
    return count_nonzero(values > tolerances[..., None] * values[..., :1], axis=-1)


def det(x: Operand, /) -> Tensor:
    """Return the determinant. Its derivatives are right at singular matrices too."""
    return apply(linalg.det, as_float(x))


def slogdet(x: Operand, /) -> SlogdetResult:
    """Return the determinant's sign and the log of its magnitude, or 0 and -inf if it is zero."""
    return SlogdetResult(*apply_several(linalg.slogdet, as_float(x)))


def in_double(x: Tensor) -> Tensor:
    return astype(x, complex128 if is_complex(x.dtype) else float64, copy=False)


def _solved(op: Op, x1: Operand, x2: Operand, check: bool, **attributes: bool) -> Tensor:
    a, b = map(as_float, promote(x1, x2))
    linalg.require_matrices(op.name, a.shape, square=True)
    _require_right_side(a, b)
    if b.ndim == 1:
        return _solved(op, a, b[:, None], check, **attributes)[..., 0]
    if a.ndim == 2:  # All the right sides share one factorisation.
        columns = moveaxis(b, -2, 0)
        joined = reshape(columns, (len(a), math.prod(columns.shape[1:])))
        solution = moveaxis(reshape(apply(op, a, joined, **attributes), columns.shape), 0, -2)
    else:
        batch = broadcast_shapes(op.name, a.shape[:-2], b.shape[:-2])
        solution = apply(op, *(broadcast_to(x, batch + x.shape[-2:]) for x in (a, b)), **attributes)
    if not check:
        return solution
    if op is linalg.solve_triangular:
        a = triu(a) if attributes["upper"] else tril(a)
    return checked(solution, a, b, message=_SINGULAR)


def _require_right_side(a: Tensor, b: Tensor) -> None:
    if b.ndim == 0 or b.shape[-min(2, b.ndim)] != a.shape[-2]:
        raise ShapeError(
            f"Cannot solve matrices of shape {a.shape} for a right side of shape {b.shape}.",
            hint="For a batch of vectors b, pass b[..., None]." if b.ndim > 1 else "",
        )


def _tolerances(name: str, x: Tensor, rtol: "Operand | None") -> Tensor:
    linalg.require_matrices(name, x.shape)
    if rtol is None:
        computed_in = float32 if x.dtype in HALVES else x.dtype
        rtol = max(max(x.shape[-2:]) * finfo(computed_in).eps, finfo(x.dtype).eps)
    return broadcast_to(asarray(rtol, dtype=real_dtype(x.dtype)), x.shape[:-2])
