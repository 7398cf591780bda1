"""Constants, shapes, and ops that rearrange elements."""

import itertools
import math
from typing import Any, Literal

import numpy as np

from pullback._base.errors import ShapeError
from pullback._graph.sizes import vary
from pullback._graph.types import Array, Dtype, float32, float64, int64, is_float
from pullback._importing.indexing import resized, sliced
from pullback._importing.values import ChannelsLast, Value, image_of, tensor_of
from pullback._tensor.arguments import as_axis
from pullback._tensor.creation import arange, asarray, astype, eye
from pullback._tensor.patterns import tile, tril, triu
from pullback._tensor.shape import (
    broadcast_shapes,
    broadcast_to,
    concat,
    expand_dims,
    permute_dims,
    reshape,
    squeeze,
)
from pullback._tensor.tensor import Tensor
from pullback.onnx._import.table import Ints, imports


@imports("Constant")
def _constant(
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Array:
    [array] = [
        np.asarray(given, dtype)
        for given, dtype in [
            *[(value, None), (value_float, float32), (value_floats, float32)],
            *[(value_int, int64), (value_ints, int64)],
        ]
        if given is not None
    ]
    return array


@imports("ConstantOfShape")
def _constant_of_shape(shape: Ints, *, value: Array | None = None) -> Tensor:
    fill = np.zeros((), float32) if value is None else value.reshape(())
    return broadcast_to(tensor_of(fill), shape)


@imports("Shape")
def _shape(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return _measured(x.shape[start:end])


@imports("Size")
def _size(x: Value) -> Value:
    return _measured(math.prod(x.shape))


def _measured(sizes: Any) -> Value:
    """NumPy would fix a size that varies."""
    is_free = vary(*sizes) if isinstance(sizes, tuple) else vary(sizes)
    return asarray(sizes) if is_free else np.array(sizes, int64)


@imports("Range")
def _range(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Tensor:
    wide = float64 if is_float(start.dtype) else int64
    numbers = arange(start.item(), limit.item(), delta.item(), dtype=wide)
    return astype(numbers, wide if start.dtype == object else start.dtype)


@imports("EyeLike")
def _eye(x: Value, *, dtype: Dtype | None = None, k: int = 0) -> Tensor:
    rows, columns = x.shape
    return eye(rows, columns, k=k, dtype=x.dtype if dtype is None else dtype)


@imports("Reshape")
def _reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return reshape(x, [n if n or allowzero else x.shape[axis] for axis, n in enumerate(shape)])


@imports("Flatten")
def _flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@imports("Squeeze")
def _squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    return squeeze(x, axes)


@imports("Unsqueeze")
def _unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    return expand_dims(x, axes)


@imports("Transpose")
def _transpose(x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return x.T if perm is None else permute_dims(x, perm)


@imports("Expand")
def _expand(x: Tensor, shape: Ints) -> Tensor:
    return broadcast_to(x, broadcast_shapes(x.shape, tuple(shape)))


@imports("Tile", since=6)
def _tile(x: Tensor, repeats: Ints) -> Tensor:
    return tile(x, repeats)


@imports("Concat", since=4)
def _concat(*parts: Value, axis: int) -> Value:
    if axis == 1 and any(isinstance(part, ChannelsLast) for part in parts):
        return ChannelsLast(concat(list(map(image_of, parts)), axis=-1))
    return concat(list(map(tensor_of, parts)), axis=axis)


@imports("Split")
def _split(
    x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> list[Tensor]:
    size = x.shape[axis]
    if split and (sum(split) != size or min(split) < 0):
        raise ShapeError(f"Cannot split axis {axis} of {x.shape} into {split}.")
    bounds = itertools.accumulate(split or [-(-size // outputs)] * outputs, initial=0)
    return [sliced(x, [axis], [slice(*each)]) for each in itertools.pairwise(bounds)]


@imports("Slice")
def _slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    axes = list(range(len(starts))) if axes is None else axes
    # Going backwards from before the first element, ONNX starts at the first. Python takes none.
    starts = [max(start, -x.shape[axis]) for start, axis in zip(starts, axes, strict=True)]
    bounds = zip(starts, ends, steps or [1] * len(starts), strict=True)
    return sliced(x, axes, [slice(*each) for each in bounds])


@imports("Pad", since=2)
def _pad(
    x: Tensor,
    pads: Ints,
    value: Tensor | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    widths = [(0, 0)] * x.ndim
    for axis, width in zip(range(x.ndim) if axes is None else axes, pairs(pads), strict=True):
        widths[as_axis(axis, x.shape)] = width
    if isinstance(value, Tensor):
        value = reshape(value, ()) if value.size else None
    return resized(x, widths, mode, False if value is None else value)


def pairs(pads: Ints) -> list[tuple[int, int]]:
    """ONNX lists all the starts, and then all the ends."""
    return list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


@imports("Trilu")
def _triangle(x: Tensor, k: int = 0, *, upper: int = 1) -> Tensor:
    return triu(x, k=k) if upper else tril(x, k=k)


@imports("DepthToSpace")
def _depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    side, depth = blocksize, channels // blocksize**2
    if mode == "DCR":
        x = permute_dims(x.reshape(batch, side, side, depth, height, width), (0, 3, 4, 1, 5, 2))
    else:
        x = permute_dims(x.reshape(batch, depth, side, side, height, width), (0, 1, 4, 2, 5, 3))
    return x.reshape(batch, depth, height * side, width * side)


@imports("SpaceToDepth")
def _space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    side, rows, columns = blocksize, height // blocksize, width // blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    x = permute_dims(x.reshape(batch, channels, rows, side, columns, side), order)
    return x.reshape(batch, channels * side * side, rows, columns)
