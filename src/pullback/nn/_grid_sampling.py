"""Sampling an image at places that are data."""

import functools
import itertools
import operator

from pullback._base.errors import ShapeError
from pullback._graph.types import int64
from pullback._tensor import elementwise
from pullback._tensor.creation import arange, as_float, as_tensor, ones_like, widened
from pullback._tensor.elementwise import clip, floor, isnan, where
from pullback._tensor.following import followed
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn._arguments import as_choice
from pullback.nn._upsampling import SHARPNESS

Tap = tuple[Tensor, Tensor]  # Positions along one axis, and their weights.


@followed
def grid_sample(
    x: Operand,
    grid: Operand,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Tensor:
    """Sample `(batch, *space, channels)` at the coordinates in `grid`, with gradients for both.

    `grid` has the shape `(batch, *new space, axes)`. Coordinates run from -1 to 1, and list the
    last spatial axis first, as in `(x, y)`. `mode` is "bilinear", "nearest" or "bicubic".
    `padding_mode` says what lies outside: "zeros", "border" or "reflection". With `align_corners`,
    -1 and 1 are the centres of the outermost pixels, and not their outer edges.
    """
    x, grid = as_tensor(x), widened(as_float(grid))
    as_choice(mode, "mode", ("bilinear", "nearest", "bicubic"))
    as_choice(padding_mode, "padding_mode", ("zeros", "border", "reflection"))
    if x.ndim < 3 or (grid.ndim, grid.shape[:1], grid.shape[-1:]) != (
        x.ndim,
        x.shape[:1],
        (x.ndim - 2,),
    ):
        raise ShapeError(
            "grid_sample takes images of (batch, height, width, channels) and a grid of (batch, "
            f"rows, columns, 2), or the like at another rank, but got {x.shape} and {grid.shape}."
        )
    x = x if mode == "nearest" else as_float(x)

    def taps(axis: int) -> list[Tap]:
        length, margin = x.shape[axis], 0 if align_corners else 0.5
        extent = length - 1 + 2 * margin

        def inside(places: Tensor) -> Tensor:
            if padding_mode == "reflection" and extent:
                places = extent - abs(extent - (places + margin) % (2 * extent)) - margin
            return clip(places, 0, length - 1)

        def tap(at: Tensor, weight: Tensor) -> Tap:
            within = inside(at)
            if padding_mode == "zeros":
                weight = where(at == within, weight, 0)
            return where(isnan(within), 0, within).astype(int64), where(isnan(at), at, weight)

        places = (grid[..., -axis] + 1) / 2 * extent - margin
        if padding_mode != "zeros" and mode != "bicubic":
            places = inside(places)
        return list(itertools.starmap(tap, _neighbours(places, mode)))

    samples, terms = arange(x.shape[0]).reshape(-1, *[1] * (x.ndim - 2)), list[Tensor]()
    for corner in itertools.product(*map(taps, range(1, x.ndim - 1))):
        positions, weights = zip(*corner, strict=True)
        terms.append(x[samples, *positions] * functools.reduce(operator.mul, weights)[..., None])
    return sum(terms[1:], terms[0]).astype(x.dtype)


def _neighbours(places: Tensor, mode: str) -> list[Tap]:
    if mode == "nearest":
        return [(elementwise.round(places), ones_like(places))]
    first = floor(places)
    beyond = places - first
    if mode == "bilinear":
        return [(first, 1 - beyond), (first + 1, beyond)]
    near = [((SHARPNESS + 2) * d - (SHARPNESS + 3)) * d * d + 1 for d in (beyond, 1 - beyond)]
    far = [SHARPNESS * (((d - 5) * d + 8) * d - 4) for d in (1 + beyond, 2 - beyond)]
    return [(first - 1, far[0]), (first, near[0]), (first + 1, near[1]), (first + 2, far[1])]
