"""Ops whose positions are data. They index the first axis, and clamp what is out of range."""

from pullback._base.errors import DtypeError, IndexRangeError, ShapeError
from pullback._graph.node import Node, Op, op, op_with
from pullback._graph.ops import elementwise
from pullback._graph.ops.requirements import (
    ANY,
    ARITHMETIC,
    INTEGERS,
    require_dtype,
    require_shape,
)
from pullback._graph.ops.shape import filled
from pullback._graph.types import TensorType, int64


@op
def checked_index(indices: TensorType, *, size: int, noun: str) -> TensorType:
    """Indices into `size` things. The program that holds one out of range fails.

    An "index" may count from the end. Anything else, such as a "label", may not.
    """
    require_dtype(f"An {noun}" if noun == "index" else f"A {noun}", INTEGERS, indices)
    if size == 0 and indices.size > 0:
        raise IndexRangeError(f"No {noun} is in range of an axis of size 0.")
    return TensorType(indices.shape, int64)


@checked_index.decomposes
def _counted_from_the_start(indices: Node, *, size: int, noun: str) -> Node:
    indices = elementwise.convert(indices, dtype=int64)
    from_end = elementwise.less(indices, filled(0, int64))
    return elementwise.where(from_end, elementwise.add(indices, filled(size, int64)), indices)


@op_with(moves=True)
def gather(x: TensorType, indices: TensorType) -> TensorType:
    """`x[indices]`."""
    if indices.dtype != int64:
        raise DtypeError(f"gather takes int64 indices, but got {indices}.")
    if not x.shape or (x.shape[0] == 0 and indices.size > 0):
        raise ShapeError(f"Shape {x.shape} has no rows for indices of shape {indices.shape}.")
    return TensorType(indices.shape + x.shape[1:], x.dtype)


def _scatter(name: str, kinds: str, moves: bool = False) -> Op:
    def schema(x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        require_dtype(name, kinds, x, updates)
        require_shape(name, updates, gather.schema(x, indices).shape)
        return x

    return Op(name, schema, moves=moves)


# `x` with `x[indices] = updates`. Of equal indices, the last wins.
scatter = _scatter("scatter", ANY, moves=True)
# `x` with each update added to its row, in order. Many are added in float64.
scatter_add = _scatter("scatter_add", ARITHMETIC)
