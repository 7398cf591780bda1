"""Slicing, padding and scattering along axes that are given by number."""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from pullback._graph import ops
from pullback._graph.types import Shape, int64, is_float
from pullback._tensor.applying import apply
from pullback._tensor.arguments import as_axes
from pullback._tensor.creation import arange, constant, ones_like
from pullback._tensor.elementwise import maximum, minimum, where
from pullback._tensor.indexing import checked
from pullback._tensor.ordering import argsort
from pullback._tensor.padding import pad
from pullback._tensor.shape import (
    broadcast_to,
    concat,
    expand_dims,
    reshape,
)
from pullback._tensor.tensor import Tensor


def sliced(x: Tensor, axes: Sequence[int], slices: Sequence[Any]) -> Tensor:
    chosen = dict(zip(as_axes(axes, x.shape), slices, strict=True))
    return x[tuple(chosen.get(axis, slice(None)) for axis in range(x.ndim))]


def resized(
    x: Tensor, widths: Sequence[tuple[int, int]], mode: str = "constant", fill: Any = 0
) -> Tensor:
    """Pad each axis before and after. A negative width crops."""
    crops = [slice(max(-before, 0), min(after, 0) or None) for before, after in widths]
    margins = [(max(before, 0), max(after, 0)) for before, after in widths]
    if not any(map(any, margins)):
        return x[tuple(crops)]
    if mode == "constant":  # One side's crop may reach into the other side's margin.
        return pad(x, margins, constant_values=fill)[tuple(crops)]
    return pad(x[tuple(crops)], margins, mode)


Combination: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]


def grid(shape: Shape) -> list[Tensor]:
    rank = len(shape)
    return [arange(n).reshape(n, *[1] * (rank - 1 - axis)) for axis, n in enumerate(shape)]


def with_other_axes(indices: Tensor, axis: int) -> list[Tensor]:
    key = grid(indices.shape)
    key[axis] = indices
    return key


def scattered(x: Tensor, key: Sequence[Tensor], updates: Tensor, how: Combination) -> Tensor:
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
