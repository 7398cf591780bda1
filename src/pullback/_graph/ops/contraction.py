"""Sums of products: matrix multiplication, and convolution with its two gradients.

A convolution takes `(batch, *space, channels)` and a weight of `(*kernel, channels / groups, out)`.
The derivatives of each of the three convolution ops are the other two.
"""

from typing import NamedTuple

from pullback._base.errors import ShapeError
from pullback._graph.node import op
from pullback._graph.ops.requirements import ARITHMETIC, FLOATS, require_dtype, require_shape
from pullback._graph.ops.window import Window, window_counts
from pullback._graph.types import Shape, TensorType


class Geometry(NamedTuple):
    """How a convolution's kernel meets its input."""

    windows: tuple[Window, ...]
    groups: int = 1


@op
def matmul(x: TensorType, y: TensorType) -> TensorType:
    """`(*batch, m, k)` times `(*batch, k, n)`."""
    require_dtype("matmul", ARITHMETIC, x, y)
    if min(len(x.shape), len(y.shape)) < 2 or (*x.shape[:-2], x.shape[-1]) != y.shape[:-1]:
        raise ShapeError(f"matmul cannot multiply shapes {x.shape} and {y.shape}.")
    return TensorType((*x.shape[:-1], y.shape[-1]), x.dtype)


@op
def convolution(x: TensorType, weight: TensorType, *, geometry: Geometry) -> TensorType:
    require_dtype("convolution", FLOATS, x, weight)
    windows, groups = geometry
    counts = window_counts("convolution", x.shape, windows)
    if (
        weight.shape[:-2] != tuple(window.size for window in windows)
        or len(weight.shape) != len(x.shape)
        or groups < 1
        or weight.shape[-2] * groups != x.shape[-1]
        or weight.shape[-1] % groups
    ):
        raise ShapeError(
            f"A weight of {weight.shape} in {groups} groups does not fit an input of {x.shape}."
        )
    return TensorType((x.shape[0], *counts, weight.shape[-1]), x.dtype)


@op
def convolution_input_gradient(
    seed: TensorType, weight: TensorType, *, geometry: Geometry, shape: Shape
) -> TensorType:
    x = TensorType(shape, seed.dtype)
    require_shape("convolution", seed, convolution.schema(x, weight, geometry=geometry).shape)
    return x


@op
def convolution_weight_gradient(
    x: TensorType, seed: TensorType, *, geometry: Geometry, shape: Shape
) -> TensorType:
    weight = TensorType(shape, seed.dtype)
    require_shape("convolution", seed, convolution.schema(x, weight, geometry=geometry).shape)
    return weight
