import numpy as np

from pullback._graph.ops import linalg
from pullback._graph.types import float32, float64
from tests.samples.table import _add, ordinary


def _regular(shape, dtype=float64):
    return ordinary(shape, dtype, -0.5, 0.5) + 3 * np.eye(shape[-1], dtype=dtype)


def _with_nan(a):
    a[0, 0, -1] = np.nan
    return a


for _shape in [(1, 1), (4, 4), (2, 3, 3)]:
    _add(linalg.solve, _regular(_shape), ordinary((*_shape[:-1], 2), float64), smooth=True)
    _b = ordinary((*_shape[:-1], 3), float64)
    _add(linalg.solve, _regular(_shape), _b, transposed=True, smooth=True)
    _add(linalg.cholesky, _regular(_shape), smooth=True)
    for _op in (linalg.det, linalg.cofactors, linalg.slogdet, linalg.eigh):
        _add(_op, ordinary(_shape, float64), smooth=True)

# The identity, whose singular values tie, and matrices of each lower rank.
_RANKS = np.stack([np.eye(3), np.arange(9.0).reshape(3, 3), np.ones((3, 3)), np.zeros((3, 3))])
_add(linalg.det, _RANKS, smooth=True)
_add(linalg.cofactors, _RANKS, smooth=True)

for _shape in [(3, 3), (2, 5, 2), (2, 2, 5), (4, 3), (3, 4), (2, 1)]:
    _add(linalg.pinv, ordinary(_shape, float64), np.full(_shape[:-2], 1e-3), smooth=True)
    for _op in (linalg.qr, linalg.svd):
        _add(_op, ordinary(_shape, float64), complete=False, smooth=True)
        # Two or more spare vectors may turn among themselves in any way.
        _add(_op, ordinary(_shape, float64), complete=True, smooth=5 not in _shape)
_add(linalg.pinv, np.eye(3, 2), np.array(1e-3), smooth=True)

for _a in [_regular((3, 3), float32), _with_nan(_regular((2, 3, 3), float32))]:
    _add(linalg.solve, _a, ordinary(_a.shape, float32))
    _add(linalg.pinv, _a, np.full(_a.shape[:-2], 1e-3, float32))
    for _op in (linalg.det, linalg.cofactors, linalg.slogdet, linalg.cholesky, linalg.eigh):
        _add(_op, _a)
    for _op in (linalg.qr, linalg.svd):
        _add(_op, _a, complete=False)

for _shape in [(1, 1), (4, 4), (2, 3, 3), (9, 9), (16, 16)]:
    for _upper, _dtype in [(False, float64), (True, float64), (True, float32)]:
        _a, _b = _regular(_shape, _dtype), ordinary((*_shape[:-1], 5), _dtype)
        _add(linalg.solve_triangular, _a, _b, upper=_upper, smooth=True)
_a = np.stack([np.diag([1.0, 0, 2]), _regular((3, 3))])
_add(linalg.solve_triangular, _a, ordinary((2, 3, 1), float64), upper=False)
