"""Sampling an image at places that are data."""

import functools
import itertools
import operator
from typing import Literal

from pullback._graph.types import int64
from pullback._tensor import elementwise
from pullback._tensor.creation import arange, ones_like
from pullback._tensor.elementwise import clip, floor, where
from pullback._tensor.tensor import Tensor
from pullback.onnx._import.table import ChannelsLast, Image, imports

_CUBIC = -0.75
Tap = tuple[Tensor, Tensor]  # Positions along one axis, and their weights.


@imports("GridSample")
def _grid_sample(
    x: Image,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> ChannelsLast:
    """The grid's last axis holds coordinates from -1 to 1, for the image's last axis first."""

    def taps(axis: int) -> list[Tap]:
        length, margin = x.shape[axis], 0 if align_corners else 0.5
        extent = length - 1 + 2 * margin

        def inside(places: Tensor) -> Tensor:
            if padding_mode == "reflection" and extent:
                places = extent - abs(extent - (places + margin) % (2 * extent)) - margin
            return clip(places, 0, length - 1)

        places = (grid[..., -axis] + 1) / 2 * extent - margin
        if padding_mode != "zeros" and not mode.endswith("cubic"):
            places = inside(places)
        return [
            (
                inside(at).astype(int64),
                where(at == inside(at), weight, 0) if padding_mode == "zeros" else weight,
            )
            for at, weight in _neighbours(places, mode)
        ]

    samples, terms = arange(len(x)).reshape(-1, *[1] * (x.ndim - 2)), []
    for corner in itertools.product(*map(taps, range(1, x.ndim - 1))):
        positions, weights = zip(*corner, strict=True)
        terms.append(x[samples, *positions] * functools.reduce(operator.mul, weights)[..., None])
    return ChannelsLast(functools.reduce(operator.add, terms).astype(x.dtype))


def _neighbours(places: Tensor, mode: str) -> list[Tap]:
    if mode == "nearest":
        return [(elementwise.round(places), ones_like(places))]
    first = floor(places)
    beyond = places - first
    if mode.endswith("linear"):
        return [(first, 1 - beyond), (first + 1, beyond)]
    near = [((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1 for d in (beyond, 1 - beyond)]
    far = [_CUBIC * (((d - 5) * d + 8) * d - 4) for d in (1 + beyond, 2 - beyond)]
    return [(first - 1, far[0]), (first, near[0]), (first + 1, near[1]), (first + 2, far[1])]
