"""Functions that repeat, shift or blank out elements in a regular pattern."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback._base.errors import ArgumentError, DtypeError, ShapeError
from pullback._base.habits import checks_keywords
from pullback._base.system import machine
from pullback._graph import ops
from pullback._graph.ops.linalg import require_matrices
from pullback._graph.sizes import hint_of, is_size, larger
from pullback._graph.traced_sizes import coincide
from pullback._graph.types import boolean, int64
from pullback._tensor.applying import apply
from pullback._tensor.arguments import as_axis, as_integer, as_integers
from pullback._tensor.creation import as_tensor, astype, constant, eye, promote
from pullback._tensor.elementwise import where
from pullback._tensor.following import followed
from pullback._tensor.indexing import take
from pullback._tensor.shape import (
    along,
    broadcast_arrays,
    broadcast_to,
    concat,
    expand_dims,
    reshape,
)
from pullback._tensor.tensor import Axes, Operand, Tensor


@followed
def tile(x: Operand, repetitions: int | Sequence[int], /) -> Tensor:
    """Repeat the whole tensor along each axis. `repetitions` aligns with the last axes."""
    x, counts = as_tensor(x), as_integers(repetitions, "A count of repetitions", least=0)
    x = reshape(x, (1,) * (len(counts) - x.ndim) + x.shape)
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        x = _repeated(x, axis, count, new_axis=axis)
    return x


@checks_keywords
def repeat(x: Operand, repeats: Operand, /, *, axis: int | None = None) -> Tensor:
    """Repeat each element along an axis. With None, `x` is flattened first.

    `repeats` is one count, or one for each element. A tensor of counts is read.
    """
    x, counts = as_tensor(x), np.asarray(hint_of(repeats))
    if axis is None:
        x, axis = reshape(x, x.size), 0
    axis = as_axis(axis, x.shape)
    if counts.size and counts.dtype.kind not in "iu":
        raise DtypeError(f"repeat takes integers as counts, but got {counts.dtype}.")
    if counts.shape not in [(), (1,), (x.shape[axis],)]:
        raise ShapeError(f"Counts of shape {counts.shape} do not fit axis {axis} of {x.shape}.")
    if is_size(repeats):
        return _repeated(x, axis, as_integer(repeats, "A count of repeats", least=0), axis + 1)
    as_integer(counts.astype(object).min(initial=0), "A count of repeats", least=0)
    if counts.size == 1:
        return _repeated(x, axis, counts.item(), new_axis=axis + 1)
    machine.require_memory(int64.itemsize * sum(counts.tolist()), "The result of repeat")
    return take(x, np.repeat(np.arange(len(counts)), counts.astype(int64)), axis=axis)


@followed
def roll(x: Operand, /, shift: int | Sequence[int], *, axis: Axes = None) -> Tensor:
    """Shift elements towards the end, and those that fall off to the start.

    With no `axis` they move in row-major order.
    """
    x = +as_tensor(x)
    if axis is None:
        return reshape(roll(reshape(x, x.size), shift, axis=0), x.shape)
    shifts, axes = as_integers(shift, "A shift"), as_integers(axis, "An axis")
    shifts = shifts * len(axes) if len(shifts) == 1 else shifts
    axes = axes * len(shifts) if len(axes) == 1 else axes
    if len(shifts) != len(axes):
        raise ShapeError(f"roll needs one shift, or one for each of axes {axes}, not {shifts}.")
    for steps, each in zip(shifts, axes, strict=True):
        each = as_axis(each, x.shape)
        if not coincide([cut := -steps % larger(1, x.shape[each])], [0]):
            x = concat([along(x, each, slice(cut, None)), along(x, each, slice(cut))], axis=each)
    return x


def meshgrid(*arrays: Operand, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Return each vector's coordinate at every point of their grid.

    With "ij" the n-th vector runs along the n-th axis, and "xy" swaps the first two.
    """
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f'indexing must be "xy" or "ij", not {indexing!r}.')
    vectors, axes = [as_tensor(x) for x in arrays], list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    return broadcast_arrays(
        *(
            reshape(x, (x.size,) + (1,) * (len(axes) - 1 - axis))
            for x, axis in zip(vectors, axes, strict=True)
        )
    )


@followed
def tril(x: Operand, /, *, k: int = 0) -> Tensor:
    """Zero what lies above the `k`-th diagonal of each matrix. A positive `k` is to the right."""
    x = as_tensor(x)
    diagonals, chosen = _diagonals("tril", x, k)
    return where(diagonals <= chosen, x, constant(0, x.dtype))


@followed
def triu(x: Operand, /, *, k: int = 0) -> Tensor:
    """Zero what lies below the `k`-th diagonal of each matrix. A positive `k` is to the right."""
    x = as_tensor(x)
    diagonals, chosen = _diagonals("triu", x, k)
    return where(diagonals >= chosen, x, constant(0, x.dtype))


@followed
def diag(x: Operand, /, k: int = 0) -> Tensor:
    """Return the matrix that has a vector on its `k`-th diagonal, or that diagonal of a matrix."""
    x, k = as_tensor(x), as_integer(k, "k")
    if x.ndim == 2:
        return diagonal(x, offset=k)
    if x.ndim != 1:
        raise ShapeError(
            f"diag takes a vector or a matrix, but the shape is {x.shape}.",
            hint="For a batch, use linalg.diagonal(x), or x[..., None] * pb.eye(n).",
        )
    size = x.shape[0] + abs(k)
    row = concat([constant(0, x.dtype, (max(k, 0),)), x, constant(0, x.dtype, (max(-k, 0),))])
    return where(eye(size, k=k, dtype=boolean), row, constant(0, x.dtype))


def diagonal(x: Operand, /, *, offset: int = 0) -> Tensor:
    """Return a diagonal of each matrix. A positive `offset` is above the main one."""
    x, offset = as_tensor(x), as_integer(offset, "offset")
    require_matrices("diagonal", x.shape)
    *batch, rows, columns = x.shape
    row, column = max(-offset, 0), max(offset, 0)
    length = max(min(rows - row, columns - column), 0)
    start, step = row * columns + column, columns + 1
    return reshape(x, (*batch, rows * columns))[..., start : start + length * step : step]


@followed
def one_hot(labels: Operand, /, num_classes: int, *, dtype: Any = None) -> Tensor:
    """Return 1 at each label's place on a new last axis, and 0 elsewhere, as floats by default.

    A label outside `range(num_classes)` is an error.
    """
    count = as_integer(num_classes, "num_classes", least=0)
    places = apply(ops.checked_index, as_tensor(labels), size=count, noun="label")
    is_hot = places[..., None] == apply(ops.iota, shape=(count,))
    return astype(is_hot, float if dtype is None else dtype)


@checks_keywords
def diff(
    x: Operand, /, *, axis: int = -1, n: int = 1, prepend: Any = None, append: Any = None
) -> Tensor:
    """Subtract from each element the one before it, `n` times, after extending the axis."""
    x = as_tensor(x)
    axis, n = as_axis(axis, x.shape), as_integer(n, "n", least=0)
    if n == 0:
        return +x
    if prepend is not None or append is not None:
        edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        parts = promote(*(part for part in (prepend, x, append) if part is not None))
        x = concat([part if part.ndim else broadcast_to(part, edge) for part in parts], axis=axis)
    for _ in range(min(n, x.shape[axis])):
        later, earlier = along(x, axis, slice(1, None)), along(x, axis, slice(-1))
        x = later != earlier if x.dtype == boolean else later - earlier
    return +x


def _repeated(x: Tensor, axis: int, count: int, new_axis: int) -> Tensor:
    if coincide([count], [1]):
        return +x
    copies = broadcast_to(
        expand_dims(x, new_axis), (*x.shape[:new_axis], count, *x.shape[new_axis:])
    )
    return reshape(copies, (*x.shape[:axis], count * x.shape[axis], *x.shape[axis + 1 :]))


def _diagonals(name: str, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the number of each element's diagonal, and `k`."""
    if x.ndim < 2:
        raise ShapeError(f"{name} takes matrices, but the shape is {x.shape}.")
    rows, columns = x.shape[-2:]
    diagonals = apply(ops.iota, shape=(columns,)) - apply(ops.iota, shape=(rows, 1))
    return diagonals, constant(max(-(2**62), min(as_integer(k, "k"), 2**62)), int64)
