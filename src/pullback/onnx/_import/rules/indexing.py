"""Ops whose positions are data."""

from typing import Literal

import numpy as np

from pullback._graph.types import Array, int64
from pullback._importing.indexing import Combination, grid, scattered, sliced, with_other_axes
from pullback._importing.values import Value, tensor_of
from pullback._tensor.arguments import as_axis
from pullback._tensor.creation import arange, astype
from pullback._tensor.elementwise import where
from pullback._tensor.indexing import take, take_along_axis
from pullback._tensor.shape import expand_dims, moveaxis, unstack
from pullback._tensor.tensor import Tensor
from pullback.onnx._import.table import imports


@imports("Gather")
def _gather(x: Tensor, indices: Value, *, axis: int = 0) -> Tensor:
    if isinstance(indices, np.ndarray) and not indices.shape:
        return sliced(x, [axis], [indices.item()])
    return take(x, tensor_of(indices), axis=axis)


@imports("GatherElements")
def _gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x[tuple(with_other_axes(indices, axis))]


@imports("GatherND")
def _gather_points(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return x[(*grid(indices.shape[:-1])[:batch_dims], *unstack(indices, axis=-1))]


@imports("ScatterElements", "Scatter")
def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Combination = "none"
) -> Tensor:
    return scattered(x, with_other_axes(indices, axis), updates, reduction)


@imports("ScatterND")
def _scatter_points(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Combination = "none"
) -> Tensor:
    return scattered(x, unstack(indices, axis=-1), updates, reduction)


@imports("TensorScatter")
def _write_to_cache(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    places = arange(update.shape[axis]) + (0 if starts is None else starts[:, None])
    key = [
        arange(len(cache))[:, None],
        places % cache.shape[axis] if mode == "circular" else places,
    ]
    written = scattered(moveaxis(cache, axis, 1), key, moveaxis(update, axis, 1), "none")
    return moveaxis(written, 1, axis)


@imports("OneHot")
def _one_hot(indices: Tensor, depth: int, values: Tensor, *, axis: int = -1) -> Tensor:
    indices = astype(indices, int64)[..., None]
    is_hot = where(indices < 0, indices + depth, indices) == arange(depth)
    return moveaxis(where(is_hot, values[1], values[0]), -1, axis)


@imports("ReverseSequence")
def reversed_within(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    times = grid(x.shape)[as_axis(time_axis, x.shape)]
    lengths = expand_dims(lengths, [axis for axis in range(x.ndim) if axis != batch_axis])
    return take_along_axis(x, where(times < lengths, lengths - 1 - times, times), axis=time_axis)


@imports("NonZero")
def _nonzero(x: Array) -> Array:
    return np.argwhere(x).T.astype(int64)


@imports("Compress")
def _compress(x: Tensor, condition: Array, *, axis: int | None = None) -> Tensor:
    return take(x, np.flatnonzero(condition), axis=axis)
