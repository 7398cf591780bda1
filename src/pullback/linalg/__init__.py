"""The Array API's linear algebra. Matrices lie in the last two axes, and the others are a batch."""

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
