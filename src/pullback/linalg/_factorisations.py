"""Factorisations, and the values that come from them."""

from typing import Literal, NamedTuple

from pullback._graph.ops import linalg
from pullback._tensor.applying import apply, apply_several
from pullback._tensor.creation import as_float
from pullback._tensor.following import followed
from pullback._tensor.ordering import require_choice
from pullback._tensor.tensor import Operand, Tensor
from pullback.linalg._failures import checked


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


@followed
def cholesky(x: Operand, /, *, upper: bool = False, check: bool = True) -> Tensor:
    """Return the lower triangular `L` for which `L @ L.mT` is `x`, or with `upper` its transpose.

    `x` is read as `(x + x.mT) / 2`. It is an error if that is not positive definite. Without
    `check`, such a matrix gives NaN.
    """
    x = as_float(x)
    message = (
        "cholesky got a matrix that is not positive definite. If rounding is the cause, add a "
        "small multiple of the identity or use float64."
    )
    lower = apply(linalg.cholesky, x)
    lower = checked(lower, x, message=message) if check else lower
    return lower.mT if upper else lower


def eigh(x: Operand, /) -> EighResult:
    """Return the ascending eigenvalues of `(x + x.mT) / 2`, and its eigenvectors as columns."""
    return EighResult(*apply_several(linalg.eigh, as_float(x)))


def eigvalsh(x: Operand, /) -> Tensor:
    """Return the ascending eigenvalues of `(x + x.mT) / 2`."""
    return eigh(x).eigenvalues


def qr(x: Operand, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """Return `Q`, with orthonormal columns, and the upper triangular `R` for which `Q @ R` is `x`.

    For an `(m, n)` matrix, `Q` has `min(m, n)` columns, or `m` if `mode` is "complete".
    """
    require_choice("mode", mode, "reduced", "complete")
    return QRResult(*apply_several(linalg.qr, as_float(x), complete=mode == "complete"))


def svd(x: Operand, /, *, full_matrices: bool = True) -> SVDResult:
    """Return the left vectors as columns, the descending singular values, and the right as rows.

    For an `(m, n)` matrix there are `m` and `n` vectors, or without `full_matrices` `min(m, n)`
    of each, so that `U * S[..., None, :] @ Vh` is `x`.
    """
    return SVDResult(*apply_several(linalg.svd, as_float(x), complete=bool(full_matrices)))


def svdvals(x: Operand, /) -> Tensor:
    """Return the singular values, in descending order."""
    return svd(x, full_matrices=False).S
