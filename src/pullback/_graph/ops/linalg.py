"""Factorisations and solvers, of each matrix in the last two axes.

None of them fails. A matrix that an op cannot take, or that is not finite, gives NaN throughout.
Where a factorisation is described with `a.mT`, a complex matrix is also conjugated.
"""

from collections.abc import Callable
from typing import Any

from pullback._base.errors import ShapeError
from pullback._graph.node import Op
from pullback._graph.ops.requirements import INEXACT, require_dtype, require_shape
from pullback._graph.types import Shape, TensorType, complex_dtype, real_dtype


def require_matrices(name: str, shape: Shape, square: bool = False) -> None:
    if len(shape) < 2 or (square and shape[-1] != shape[-2]):
        kind = "square matrices" if square else "matrices"
        raise ShapeError(f"{name} takes {kind} in the last two axes, but got shape {shape}.")


def _op(schema: Callable[..., TensorType]) -> Op:
    return Op(schema.__name__, schema, on_host=True)


def _factorisation(schema: Callable[..., Any]) -> Op:
    return Op(schema.__name__, schema, on_host=True, has_several_results=True)


def _sizes(name: str, a: TensorType, square: bool = False) -> Shape:
    require_dtype(name, INEXACT, a)
    require_matrices(name, a.shape, square)
    return a.shape[-2:]


def _for_each(a: TensorType, *sizes: int) -> TensorType:
    return TensorType(a.shape[:-2] + sizes, a.dtype)


def _real_for_each(a: TensorType, *sizes: int) -> TensorType:
    return TensorType(a.shape[:-2] + sizes, real_dtype(a.dtype))


@_op
def solve(a: TensorType, b: TensorType, *, transposed: bool = False) -> TensorType:
    """The `x` for which `a @ x` is `b`. Both are matrices, with one batch shape.

    `transposed` puts `a.mT` in the place of `a`, and lets a gradient share the factors of `a`.
    """
    _sizes("solve", a, square=True)
    require_dtype("solve", INEXACT, a, b)
    require_shape("solve", b, a.shape[:-1] + _sizes("solve", b)[1:])
    return b


@_op
def solve_triangular(a: TensorType, b: TensorType, *, upper: bool) -> TensorType:
    """`solve` by substitution, which reads one triangle of `a`.

    Only a zero on the diagonal gives NaN throughout. NaN elsewhere spreads as it does in a product.
    """
    _sizes("solve_triangular", a, square=True)
    solved: TensorType = solve.schema(a, b)
    return solved


@_op
def det(a: TensorType) -> TensorType:
    _sizes("det", a, square=True)
    return _for_each(a)


@_op
def cofactors(a: TensorType) -> TensorType:
    """The gradient of the determinant, which a singular matrix has too."""
    _sizes("cofactors", a, square=True)
    return a


@_factorisation
def slogdet(a: TensorType) -> tuple[TensorType, ...]:
    """The determinant's sign, and the logarithm of its absolute value."""
    _sizes("slogdet", a, square=True)
    return _for_each(a), _real_for_each(a)


@_op
def pinv(a: TensorType, rtol: TensorType) -> TensorType:
    """The pseudoinverse. Singular values up to `rtol` times the largest count as zero."""
    rows, columns = _sizes("pinv", a)
    require_dtype("pinv", INEXACT, _real_for_each(a), rtol)
    require_shape("pinv", rtol, a.shape[:-2])
    return _for_each(a, columns, rows)


@_op
def cholesky(a: TensorType) -> TensorType:
    """The lower factor of `(a + a.mT) / 2`."""
    _sizes("cholesky", a, square=True)
    return a


@_factorisation
def eigh(a: TensorType) -> tuple[TensorType, ...]:
    """The ascending eigenvalues of `(a + a.mT) / 2`, and its eigenvectors as columns."""
    size, _ = _sizes("eigh", a, square=True)
    return _real_for_each(a, size), a


@_factorisation
def eig(a: TensorType) -> tuple[TensorType, ...]:
    """The eigenvalues, and as columns their eigenvectors of length 1. Both are complex."""
    size, _ = _sizes("eig", a, square=True)
    vectors = TensorType(a.shape, complex_dtype(a.dtype))
    return _for_each(vectors, size), vectors


@_factorisation
def qr(a: TensorType, *, complete: bool) -> tuple[TensorType, ...]:
    """`q` and `r`. If `complete`, `q` is square."""
    rows, columns = _sizes("qr", a)
    inner = rows if complete else min(rows, columns)
    return _for_each(a, rows, inner), _for_each(a, inner, columns)


@_factorisation
def svd(a: TensorType, *, complete: bool) -> tuple[TensorType, ...]:
    """`u`, the descending singular values, and `vh`. If `complete`, `u` and `vh` are square."""
    rows, columns = _sizes("svd", a)
    inner = min(rows, columns)
    left, right = (rows, columns) if complete else (inner, inner)
    return _for_each(a, rows, left), _real_for_each(a, inner), _for_each(a, right, columns)
