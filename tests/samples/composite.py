import itertools

import numpy as np

from pullback._graph.ops import composite
from pullback._graph.types import float32
from tests.samples.table import FLOATS, _add, ordinary

_EXTREMES = np.array([-1e30, -200, -50, -20, -1e-9, 0, 20, 50, 200, 1e30, np.inf, np.nan], float32)

for op, attributes in [
    (composite.sigmoid, {}),
    (composite.softplus, {}),
    (composite.gelu, {"approximate": False}),
    (composite.gelu, {"approximate": True}),
]:
    for dtype in FLOATS:
        _add(op, ordinary((3, 11), dtype, -5, 5), smooth=True, **attributes)
    _add(op, _EXTREMES, **attributes)

for dtype in FLOATS:
    _add(composite.safe_sqrt, ordinary((3, 11), dtype, 1, 5), smooth=True)
_add(composite.safe_sqrt, _EXTREMES)

for (shape, axes), centred in itertools.product(
    [((3, 17), (1,)), ((4, 3, 5), (0, 1)), ((2, 3, 2, 4), (1, 3))], (True, False)
):
    for dtype in FLOATS:
        x = ordinary(shape, dtype)
        _add(composite.normalize, x, axes=axes, centred=centred, eps=1e-3, smooth=True)
_add(composite.normalize, ordinary((0, 4), float32), axes=(1,), centred=True, eps=1e-5)
