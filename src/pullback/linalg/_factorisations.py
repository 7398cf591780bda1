"""Factorisations, and the values that come from them. For complex matrices, `mT` conjugates."""

from typing import Literal, NamedTuple

from pullback._graph.ops import linalg
from pullback._graph.types import is_complex
from pullback._tensor.applying import apply, apply_several
from pullback._tensor.creation import as_float
from pullback._tensor.elementwise import abs, conj, sign
from pullback._tensor.following import followed
from pullback._tensor.indexing import take_along_axis
from pullback._tensor.ordering import require_choice
from pullback._tensor.shape import concat
from pullback._tensor.tensor import Operand, Tensor
from pullback.linalg._failures import checked


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class EigResult(NamedTuple):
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
    return conj(lower).mT if upper else lower


def eigh(x: Operand, /) -> EighResult:
    """Return the ascending eigenvalues of `(x + x.mT) / 2`, and its eigenvectors as columns."""
    values, vectors = apply_several(linalg.eigh, as_float(x))
    return EighResult(values, vectors * _phases(vectors) if is_complex(vectors.dtype) else vectors)


def eig(x: Operand, /) -> EigResult:
    """Return the eigenvalues, in no set order, and the eigenvectors as columns. Both are complex.

    Each vector has length 1, and its largest element is real and positive.
    """
    values, vectors = apply_several(linalg.eig, as_float(x))
    return EigResult(values, vectors * _phases(vectors))


def eigvals(x: Operand, /) -> Tensor:
    """Return the complex eigenvalues, in no set order."""
    return eig(x).eigenvalues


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
    u, values, vh = apply_several(linalg.svd, as_float(x), complete=bool(full_matrices))
    if is_complex(u.dtype):
        phases, count = _phases(u), values.shape[-1]
        turned = vh[..., :count, :] * conj(phases[..., :count]).mT
        u, vh = u * phases, concat([turned, vh[..., count:, :]], axis=-2)
    return SVDResult(u, values, vh)


def svdvals(x: Operand, /) -> Tensor:
    """Return the singular values, in descending order."""
    return svd(x, full_matrices=False).S


def _phases(vectors: Tensor) -> Tensor:
    """Return the factors that make each column's largest element positive.

    Any phase would do for LAPACK. With one that is set, a function of the vectors has a derivative.
    """
    if not vectors.size:
        return vectors.sum(axis=-2, keepdims=True) + 1
    sizes = abs(vectors)
    # Of elements that are equal but for rounding, take the first.
    is_large = sizes >= sizes.max(axis=-2, keepdims=True) * (1 - 2.0**-16)
    return conj(sign(take_along_axis(vectors, is_large.argmax(-2, keepdims=True), axis=-2)))
