"""The Array API's linear algebra. Matrices lie in the last two axes, and the others are a batch.

Integers are converted to the default float where the answer is a float. Every function also takes
complex matrices, for which "symmetric" means Hermitian. The largest element of each complex
eigenvector or singular vector is made real and positive, so that functions of the vectors have a
true gradient.

`cholesky` and `eigh` read `(x + x.mT) / 2`, as JAX does, while NumPy and PyTorch read one triangle.
Their gradients are therefore symmetric, and agree with finite differences. `solve` treats its right
side as a vector only if it has one axis, so pass a batch of vectors as `b[..., None]`.

## Matrices that have no answer

A singular matrix raises a `ValueError` in the solvers, `inv` and a negative `matrix_power`. The
error is raised when the work runs, and in-place changes that depended on the result are undone.
Singular means that elimination met an exact zero or that the answer overflowed. Rounding can hide a
zero, so use `matrix_rank` or `pinv` for a matrix that may be nearly singular. With `check=False`,
the result is NaN for that matrix, or infinite if it overflowed.

A matrix that contains NaN or an infinity gives NaN for that matrix alone, and has rank 0. In a
triangular solve, such values spread as they do in a product.

## Derivatives at special points

- The derivatives of `det` at a singular matrix are exact at every order, as are those of `pb.prod`
  and `pb.cumulative_prod` at zeros. The gradient of a norm at zero is zero.
- `slogdet` has no derivative at a singular matrix, and `qr` has none if the first `min(m, n)`
  columns are dependent. You get NaN, or huge values if rounding hides the dependence.
- `pinv` and `lstsq` are differentiated at constant rank, with the dropped singular values taken as
  zero.
- Where the eigenvalues of `eig` are tied, the gradient is right for a symmetric function of the
  values, if the vectors are independent. Its second derivative is NaN, as is the gradient of a
  function of both values and vectors.
- Tied vectors of `eigh` and `svd` can rotate among themselves, so a function that tells them apart
  has no true gradient, and that rotation is left out. The same goes for the extra vectors of
  `qr(mode="complete")` and `svd(full_matrices=True)`.

Values are tied if they differ by at most 8 epsilons times the largest, using float32's epsilon for
half precision. At a tie, the gradient is right for a function of the values, of the space that the
tied vectors span, or of `U @ Vh`. It is also right for a matrix function, such as a square root or
a logarithm, because the rule takes the limit from the ops that follow the decomposition. If it
cannot see those ops, as when they lie outside a `pb.checkpoint` around it, the gradient is NaN. So
is the derivative of such a limit. In those cases, give the function a `pb.custom_derivative`.

## Cost

- On `cpu`, solvers and factorisations work in float64. Threads share a batch of matrices and the
  right sides of `solve`, but each matrix is factorised by one thread. `solve` notices a triangular
  matrix and only substitutes.
- `qr`, `eig`, `eigh`, `svd`, `pinv` and `lstsq` call LAPACK from outside the compiled code, which
  is slow inside a long loop. So do complex factorisations and solvers other than `solve` and `inv`.
  LAPACK gets one thread, so that results do not depend on the number of cores.
- `eigvals`, `eigvalsh` and `svdvals` compute the vectors too.
- The gradient of `det` costs an inverse on `cpu`, and an SVD at a singular matrix or on another
  device. Its second derivative costs `n` times that. `slogdet` needs only an inverse.
- `expm` uses a Padé approximant with scaling and squaring, and `lstsq` uses the SVD. Both work in
  float64.
"""

import typing as _typing

from pullback._base import habits as _habits
from pullback._tensor.contraction import matmul, vecdot
from pullback._tensor.einsum import tensordot
from pullback._tensor.patterns import diagonal
from pullback._tensor.shape import matrix_transpose
from pullback.linalg._exponential import expm
from pullback.linalg._factorisations import cholesky, eig, eigh, eigvals, eigvalsh, qr, svd, svdvals
from pullback.linalg._norms import matrix_norm, vector_norm
from pullback.linalg._products import cross, matrix_power, outer, trace
from pullback.linalg._solvers import (
    cholesky_solve,
    det,
    inv,
    lstsq,
    matrix_rank,
    pinv,
    slogdet,
    solve,
    solve_triangular,
)

__all__ = [
    "cholesky",
    "cholesky_solve",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "expm",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]

if not _typing.TYPE_CHECKING:  # A type checker would take any misspelt name as defined.
    __getattr__ = _habits.module_getattr(__name__, __all__)
