"""Ops whose positions are data."""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from pullback._graph import ops
from pullback._graph.types import Array, Shape, int64, is_float
from pullback._tensor.applying import apply
from pullback._tensor.arguments import as_axis
from pullback._tensor.creation import arange, astype, constant, ones_like
from pullback._tensor.elementwise import maximum, minimum, where
from pullback._tensor.indexing import checked, take, take_along_axis
from pullback._tensor.ordering import argsort
from pullback._tensor.shape import broadcast_to, concat, expand_dims, moveaxis, reshape, unstack
from pullback._tensor.tensor import Tensor
from pullback.onnx._import.rules.shape import sliced
from pullback.onnx._import.table import Value, imports, tensor_of

Combination: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]


@imports("Gather")
def _gather(x: Tensor, indices: Value, *, axis: int = 0) -> Tensor:
    if isinstance(indices, np.ndarray) and not indices.shape:
        return sliced(x, [axis], [indices.item()])
    return take(x, tensor_of(indices), axis=axis)


@imports("GatherElements")
def _gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x[tuple(_with_other_axes(indices, axis))]


@imports("GatherND")
def _gather_points(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return x[(*_grid(indices.shape[:-1])[:batch_dims], *unstack(indices, axis=-1))]


@imports("ScatterElements", "Scatter")
def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Combination = "none"
) -> Tensor:
    return _scattered(x, _with_other_axes(indices, axis), updates, reduction)


@imports("ScatterND")
def _scatter_points(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Combination = "none"
) -> Tensor:
    return _scattered(x, unstack(indices, axis=-1), updates, reduction)


def _grid(shape: Shape) -> list[Tensor]:
    rank = len(shape)
    return [arange(n).reshape(n, *[1] * (rank - 1 - axis)) for axis, n in enumerate(shape)]


def _with_other_axes(indices: Tensor, axis: int) -> list[Tensor]:
    key = _grid(indices.shape)
    key[axis] = indices
    return key


def _scattered(x: Tensor, key: Sequence[Tensor], updates: Tensor, how: Combination) -> Tensor:
    row = x.shape[len(key) :]
    numbers = constant(0, int64)
    for indices, size in zip(key, x.shape, strict=False):
        numbers = numbers * size + checked(indices, size)
    numbers = broadcast_to(numbers, updates.shape[: updates.ndim - len(row)])
    numbers, updates = reshape(numbers, numbers.size), reshape(updates, (numbers.size, *row))
    rows = reshape(x, (math.prod(x.shape[: len(key)]), *row))
    if how == "mean":
        counts = apply(ops.scatter_add, ones_like(rows), numbers, ones_like(updates))
        totals = apply(ops.scatter_add, rows, numbers, updates)
        return reshape(totals / counts if is_float(x.dtype) else totals // counts, x.shape)
    if how not in ("none", "add"):
        numbers, updates = _running_within_rows(rows, numbers, updates, how)
    return reshape(
        apply(ops.scatter_add if how == "add" else ops.scatter, rows, numbers, updates), x.shape
    )


def _running_within_rows(
    rows: Tensor, numbers: Tensor, updates: Tensor, how: str
) -> tuple[Tensor, Tensor]:
    """Sort the updates by row and accumulate them, so that each row's last one is its result."""
    combine = {"mul": Tensor.__mul__, "max": maximum, "min": minimum}[how]
    order = argsort(numbers)
    numbers, updates, reach = numbers[order], updates[order], 1
    while reach < len(numbers):
        same = expand_dims(numbers[reach:] == numbers[:-reach], range(1, rows.ndim))
        later = where(same, combine(updates[reach:], updates[:-reach]), updates[reach:])
        updates, reach = concat([updates[:reach], later]), 2 * reach
    return numbers, combine(rows[numbers], updates)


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
    written = _scattered(moveaxis(cache, axis, 1), key, moveaxis(update, axis, 1), "none")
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
    times = _grid(x.shape)[as_axis(time_axis, x.shape)]
    lengths = expand_dims(lengths, [axis for axis in range(x.ndim) if axis != batch_axis])
    return take_along_axis(x, where(times < lengths, lengths - 1 - times, times), axis=time_axis)


@imports("NonZero")
def _nonzero(x: Array) -> Array:
    return np.argwhere(x).T.astype(int64)


@imports("Compress")
def _compress(x: Tensor, condition: Array, *, axis: int | None = None) -> Tensor:
    return take(x, np.flatnonzero(condition), axis=axis)
