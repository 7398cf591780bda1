"""A line search for a step that meets the strong Wolfe conditions."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

_DECREASE, _CURVATURE, _MOST_TRIALS = 1e-4, 0.9, 25


class Point(NamedTuple):
    """The objective at a `distance` along the line, and its `slope` along it there."""

    distance: float
    value: float
    slope: float
    gradient: Any


def search(
    probe: Callable[[float], Point], start: Point, distance: float, noise: float
) -> Point | None:
    """Return a lower and flatter point, or else the lowest one found, or None if none is lower.

    Values within `noise` of each other count as equal, and then the slopes decide. A point that is
    not finite is too far.
    """
    low, high = start, None  # A minimum lies between the two, and `low` slopes down towards it.
    for _ in range(_MOST_TRIALS):
        point = probe(distance)
        enough = min(start.value + _DECREASE * distance * start.slope, low.value) + noise
        if not (math.isfinite(point.value + point.slope) and point.value <= enough):
            high = point
        elif abs(point.slope) <= -_CURVATURE * start.slope:
            return point
        elif point.slope > 0:
            high = point
        else:
            low = point
        distance = 4 * distance if high is None else _between(low, high)
    return low if low.value < start.value else None


def _between(low: Point, high: Point) -> float:
    """Return the minimum of the cubic that fits two points, kept well away from both."""
    width = high.distance - low.distance
    first, second = low.slope * width, high.slope * width
    bend = first + second - 3 * (high.value - low.value)
    square = bend * bend - first * second
    share = 0.1
    if 0 <= square < math.inf and (whole := second - first + 2 * math.sqrt(square)):
        share = 1 - (second + math.sqrt(square) - bend) / whole
    elif math.isfinite(square):
        share = 0.5
    return low.distance + width * min(max(share, 0.1), 0.9)
