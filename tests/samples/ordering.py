import numpy as np

from pullback._graph.ops import ordering
from pullback._graph.types import float32, float64, int8, int64, uint64
from tests.samples.table import STORAGES, _add, ordinary, spoilt, tied

for _dtype in (*STORAGES, uint64):
    _add(ordering.argsort, ordinary((17,), _dtype), axis=0)
    _add(ordering.argsort, tied((2, 33, 3), _dtype), axis=1)
_add(ordering.argsort, spoilt((3, 9), float32), axis=1)
_add(ordering.argsort, np.array([0.0, -0.0, np.nan, 0.0, -np.nan, -0.0], float32), axis=0)
_add(ordering.argsort, ordinary((2, 0), float32), axis=1)
for _largest in (False, True):
    _add(ordering.top_positions, tied((2, 70, 3), float32), axis=1, count=5, largest=_largest)
    _add(ordering.top_positions, ordinary((2, 9), int64), axis=1, count=9, largest=_largest)
    _add(ordering.top_positions, ordinary((2, 9), float64), axis=0, count=0, largest=_largest)

for _op in (ordering.cumulative_sum, ordering.cumulative_prod):
    for _shape, _axis in [((1,), 0), ((9,), 0), ((2, 5, 3), 1), ((3, 4), 1), ((0, 2), 0)]:
        _add(_op, ordinary(_shape, float64), axis=_axis, smooth=True)
    _add(_op, np.array([[2.0, 0, 3, 5], [0, 2, 0, 3], [0, 0, 0, 2]]), axis=1, smooth=True)
    _add(_op, ordinary((7, 2), float32), axis=0)
    _add(_op, spoilt((6, 5), float32), axis=1)
    for _dtype in (int8, int64, uint64):
        _add(_op, ordinary((3, 6), _dtype), axis=1)
