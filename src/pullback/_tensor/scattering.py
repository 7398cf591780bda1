"""Sums into places that are data. Updates are added in their order, so the bits repeat."""

import math

from pullback._base.errors import ShapeError
from pullback._graph import ops
from pullback._graph.ops.requirements import broadcast_shapes
from pullback._graph.types import boolean, int64
from pullback._tensor.applying import apply
from pullback._tensor.arguments import as_axis, as_integer
from pullback._tensor.creation import arange, as_tensor, astype, constant, stored_as
from pullback._tensor.following import followed
from pullback._tensor.indexing import checked
from pullback._tensor.shape import broadcast_to, moveaxis, reshape
from pullback._tensor.tensor import Operand, Tensor


@followed
def segment_sum(values: Operand, segments: Operand, count: int) -> Tensor:
    """Return `count` rows, of which row `k` is the sum of the `values[i]` with `segments[i] == k`.

    The segments may come in any order, and an empty one gives zeros. Booleans are counted.

    On `cpu`, this and `scatter_add` add in the order of the indices, so the result does not depend
    on the threads. More than 1,024 float32 updates are added in float64. A segment or an index out
    of range raises an `IndexError`.
    """
    values, segments = as_tensor(values), as_tensor(segments)
    count = as_integer(count, "count", least=0)
    if values.shape[: segments.ndim] != segments.shape:
        raise ShapeError(
            f"segment_sum needs a segment for each row of the values, but the values are "
            f"{values.shape} and the segments {segments.shape}."
        )
    values = astype(values, int64) if values.dtype == boolean else values
    empty = constant(0, values.dtype, (count, *values.shape[segments.ndim :]))
    return apply(ops.scatter_add, empty, checked(segments, count, "segment"), values)


@followed
def scatter_add(x: Operand, indices: Operand, values: Operand, axis: int = 0) -> Tensor:
    """Return `x` with `values` added at `indices` along an axis. Equal indices add up.

    `values` broadcasts to the shape of `take(x, indices, axis=axis)`, as in PyTorch's `index_add`.
    Where `indices` has as many axes as `x` and `values` has no more, each element has an index
    of its own, as in `take_along_axis` and PyTorch's `scatter_add`.
    """
    x, indices = as_tensor(x), as_tensor(indices)
    axis, values = as_axis(axis, x.shape), stored_as(values, x.dtype)
    indices = checked(indices, x.shape[axis])
    if values.ndim <= indices.ndim == x.ndim > 1:
        return _by_elements(x, indices, values, axis)
    values = broadcast_to(values, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    updates = moveaxis(values, range(axis, axis + indices.ndim), range(indices.ndim))
    return moveaxis(apply(ops.scatter_add, moveaxis(x, axis, 0), indices, updates), 0, axis)


def _by_elements(x: Tensor, indices: Tensor, values: Tensor, axis: int) -> Tensor:
    shape = broadcast_shapes("scatter_add", indices.shape, values.shape)
    if any(n != axis and size != x.shape[n] for n, size in enumerate(shape)):
        raise ShapeError(
            f"Indices of shape {indices.shape} and values of shape {values.shape} must span all "
            f"of {x.shape}, except along axis {axis}."
        )
    places = constant(0, int64, shape)
    for n, size in enumerate(x.shape):
        along = indices if n == axis else reshape(arange(size), (size,) + (1,) * (x.ndim - 1 - n))
        places = places + along * constant(math.prod(x.shape[n + 1 :]), int64)
    sums = apply(ops.scatter_add, reshape(x, x.size), places, broadcast_to(values, shape))
    return reshape(sums, x.shape)
