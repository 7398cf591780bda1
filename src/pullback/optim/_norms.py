"""Euclidean norms whose squares neither overflow nor vanish."""

import functools
from collections.abc import Sequence

from pullback._graph import ops
from pullback._graph.types import float64
from pullback._tensor.applying import apply
from pullback._tensor.creation import astype, constant
from pullback._tensor.elementwise import maximum, sqrt, square, where
from pullback._tensor.packing import packed
from pullback._tensor.tensor import Tensor


def norm(parts: Sequence[Tensor]) -> Tensor:
    """Return the joint norm as a float64, in which the square of any narrower float fits."""
    parts = list(map(packed, parts))
    zero, unit = constant(0, float64), constant(1, float64)
    wide = [astype(x, float64, copy=False) for x in parts]
    if peaks := [abs(x).max() for x in parts if x.dtype == float64 and x.size]:
        peak = apply(ops.without_derivative, functools.reduce(maximum, peaks))
        unit = where(peak == zero, unit, peak)
        wide = [x / unit for x in wide]
    return unit * sqrt(sum((square(x).sum() for x in wide), zero))
