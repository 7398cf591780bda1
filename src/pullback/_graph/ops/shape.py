"""Ops that make, move or rearrange elements without arithmetic."""

import math
from typing import Any

import numpy as np

from pullback._base.errors import ShapeError
from pullback._graph.node import OPS, Node, op_with
from pullback._graph.ops.requirements import (
    ANY,
    broadcast_shapes,
    listed,
    require_axes,
    require_dtype,
    require_shape,
    require_sizes,
)
from pullback._graph.sizes import is_size, length_of
from pullback._graph.types import Dtype, Shape, TensorType, int64


@op_with(moves=True)
def constant(*, bits: bytes, dtype: Dtype, shape: Shape) -> TensorType:
    """One number everywhere. It is held as bytes, so that NaN equals NaN and -0 is not 0."""
    require_sizes(shape)
    return TensorType(shape, dtype)


@op_with(moves=True)
def size(*, value: float, dtype: Dtype, shape: Shape) -> TensorType:
    """A `constant` whose value is a size that varies. It becomes one when that is known."""
    require_sizes(shape)
    return TensorType(shape, dtype)


del OPS[size.name]


def filled(value: Any, dtype: Dtype, shape: Shape = ()) -> Node:
    if is_size(value):
        return size(value=value, dtype=dtype, shape=shape)
    return constant(bits=np.asarray(value, dtype).tobytes(), dtype=dtype, shape=shape)


@op_with(moves=True)
def iota(*, shape: Shape) -> TensorType:
    """0, 1, 2 and so on, in row-major order."""
    require_sizes(shape)
    return TensorType(shape, int64)


@op_with(moves=True)
def reshape(x: TensorType, *, shape: Shape) -> TensorType:
    require_sizes(shape)
    if math.prod(shape) != x.size:
        raise ShapeError(f"Cannot reshape {x.shape}, which has {x.size} elements, to {shape}.")
    return TensorType(shape, x.dtype)


@op_with(moves=True)
def transpose(x: TensorType, *, axes: Shape) -> TensorType:
    if sorted(axes) != list(range(len(x.shape))):
        raise ShapeError(f"{axes} is not an order of the axes of shape {x.shape}.")
    return TensorType(tuple(x.shape[axis] for axis in axes), x.dtype)


@op_with(moves=True)
def broadcast(x: TensorType, *, shape: Shape) -> TensorType:
    require_sizes(shape)
    if broadcast_shapes("broadcast_to", x.shape, shape) != shape:
        raise ShapeError(f"Cannot broadcast shape {x.shape} to {shape}.")
    return TensorType(shape, x.dtype)


@op_with(moves=True)
def slice(x: TensorType, *, ranges: tuple[range, ...]) -> TensorType:
    """The elements at the given positions of each axis."""
    _require_within(ranges, x.shape)
    return TensorType(tuple(map(length_of, ranges)), x.dtype)


@op_with(moves=True)
def pad(x: TensorType, fill: TensorType, *, ranges: tuple[range, ...], shape: Shape) -> TensorType:
    """The inverse of `slice`: `x` at the given positions of `shape`, and `fill` elsewhere."""
    require_dtype("pad", ANY, x, fill)
    require_shape("pad", fill, ())
    require_shape("pad", x, tuple(map(length_of, ranges)))
    _require_within(ranges, shape)
    return TensorType(shape, x.dtype)


@op_with(moves=True)
def concatenate(*parts: TensorType, axis: int) -> TensorType:
    require_dtype("concat", ANY, *parts)
    shapes = [part.shape for part in parts]
    require_axes("concat", parts[0], [axis])
    others = [(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes]
    if others.count(others[0]) < len(others):
        raise ShapeError(f"Cannot join shapes {listed(shapes)} along axis {axis}.")
    length = sum(shape[axis] for shape in shapes)
    return TensorType((*shapes[0][:axis], length, *shapes[0][axis + 1 :]), parts[0].dtype)


def _require_within(ranges: tuple[range, ...], shape: Shape) -> None:
    require_sizes(shape)
    if len(ranges) != len(shape) or not all(map(_is_within, ranges, shape)):
        raise ShapeError(f"{ranges} does not lie within shape {shape}.")


def _is_within(positions: range, length: int) -> bool:
    if type(positions) is range and not positions:
        return True
    low, high = (0, -1) if positions.step > 0 else (-1, 0)
    return (positions[low] >= 0 and positions[high] < length) or not positions
