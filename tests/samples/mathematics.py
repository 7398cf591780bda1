import numpy as np

from pullback._graph import ops
from pullback._graph.ops import fourier, linalg, special
from pullback._graph.types import float64
from tests.samples.table import FLOATS, _add, ordinary

for _dtype in FLOATS:
    # Without `smooth`, these are not also run in half precision, which has no complex dtype.
    for _op in (ops.complex, ops.real, ops.imag):
        _add(_op, ordinary((3, 5), _dtype), ordinary(5, _dtype), smooth=_dtype == float64)
    for _shape in [(1,), (12,), (3, 5), (2, 2, 2), (2, 29)]:
        _half = (*_shape[:-1], _shape[-1] // 2 + 1)
        _add(fourier.fft, ordinary(_shape, _dtype), ordinary(_shape, _dtype), smooth=True)
        _add(fourier.rfft, ordinary(_shape, _dtype), smooth=True)
        _parts = ordinary(_half, _dtype), ordinary(_half, _dtype)
        _add(fourier.irfft, *_parts, length=_shape[-1], smooth=True)
    _x = np.array([-3.3, -0.6, -0.2, 0.3, 0.7, 1.2, 2.4, 4.6, 7.7, 8.2, 20], _dtype)
    _add(special.lgamma, _x, smooth=True)
    _add(special.erfc, _x / 2, smooth=True)
    _add(special.erfinv, ordinary((3, 5), _dtype, -0.95, 0.95), smooth=True)
    for _order in (0, 1):
        _add(special.polygamma, _x, order=_order, smooth=True)

# The vectors of real eigenvalues are real, and so have no phase that might turn.
for _shape in [(1, 1), (2, 3, 3)]:
    _spread = np.diag(np.arange(1.0, _shape[-1] + 1))
    _add(linalg.eig, ordinary(_shape, float64, -0.2, 0.2) + _spread, smooth=True)
_add(linalg.eig, np.array([[[0.0, 2], [-1, 0]], [[np.nan, 0], [0, 1]]]))
