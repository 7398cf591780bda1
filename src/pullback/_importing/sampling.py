"""Sampling an image at places that are known while tracing."""

import math

import numpy as np

from pullback._graph.types import Array, int64
from pullback._tensor.indexing import take
from pullback._tensor.tensor import Tensor


def taken(x: Tensor, positions: Array, axis: int) -> Tensor:
    return take(x, positions.clip(0, x.shape[axis] - 1).astype(int64), axis=axis)


def _filter(places: Array, stretch: float, cubic: float | None) -> tuple[Array, Array]:
    """Return the positions around each place, and their weights by a tent or by Keys's cubic."""
    reach = math.ceil((1 if cubic is None else 2) / stretch)
    taps = np.floor(places)[:, None] + np.arange(1 - reach, reach + 1)
    distance = abs(taps - places[:, None]) * stretch
    if cubic is None:
        return taps, np.maximum(1 - distance, 0)
    near = np.polyval([cubic + 2, -cubic - 3, 0, 1], distance)
    far = cubic * np.polyval([1, -5, 8, -4], distance)
    return taps, np.select([distance <= 1, distance < 2], [near, far])


def interpolated(
    x: Tensor, places: Array, axis: int, stretch: float, cubic: float | None, only_inside: bool
) -> Tensor:
    """Sample an axis between its elements. A `stretch` below 1 widens the filter."""
    taps, weights = _filter(places, stretch, cubic)
    weights *= (taps >= 0) & (taps < x.shape[axis]) | (not only_inside)
    with np.errstate(invalid="ignore"):
        weights /= weights.sum(1, keepdims=True)
    weights = weights.reshape(*weights.shape, *[1] * (x.ndim - 1 - axis)).astype(x.dtype)
    return (taken(x, taps, axis) * weights).sum(axis + 1)
