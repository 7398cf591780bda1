"""Ops that follow the order along an axis: sorts and running totals."""

from pullback._base.errors import ShapeError
from pullback._graph.node import Node, Op, op
from pullback._graph.ops.elementwise import subtract
from pullback._graph.ops.requirements import ARITHMETIC, ORDERED, require_axes, require_dtype
from pullback._graph.ops.shape import filled, slice
from pullback._graph.sizes import counted, span
from pullback._graph.types import TensorType, int64


def _argsort(x: TensorType, *, axis: int) -> TensorType:
    require_dtype("argsort", ORDERED, x)
    require_axes("argsort", x, [axis])
    return TensorType(x.shape, int64)


def _running(name: str) -> Op:
    def schema(x: TensorType, *, axis: int) -> TensorType:
        require_dtype(name, ARITHMETIC, x)
        require_axes(name, x, [axis])
        return x

    return Op(name, schema, on_host=True)


# The positions in ascending order. Equal elements keep their order, -0 equals 0, and NaN is last.
argsort = Op("argsort", _argsort, on_host=True)
# Each total includes its own element.
cumulative_sum = _running("cumulative_sum")
cumulative_prod = _running("cumulative_prod")


@op
def top_positions(x: TensorType, *, axis: int, count: int, largest: bool) -> TensorType:
    """The first `count` positions of a stable sort, which descends if `largest`."""
    require_dtype("top_positions", ORDERED, x)
    require_axes("top_positions", x, [axis])
    if not 0 <= count <= x.shape[axis]:
        raise ShapeError(f"Cannot take {count} elements from axis {axis} of shape {x.shape}.")
    return TensorType((*x.shape[:axis], count, *x.shape[axis + 1 :]), int64)


@top_positions.decomposes
def _top_positions(x: Node, *, axis: int, count: int, largest: bool) -> Node:
    def along(x: Node, positions: range) -> Node:
        ranges = (positions if n == axis else span(size) for n, size in enumerate(x.shape))
        return slice(x, ranges=tuple(ranges))

    if not largest:
        return along(argsort(x, axis=axis), span(count))
    # Reversing both before and after the sort leaves equal elements in their order.
    backwards, first = (counted(x.shape[axis] - 1, n, -1) for n in (x.shape[axis], count))
    from_end = along(argsort(along(x, backwards), axis=axis), first)
    return subtract(filled(x.shape[axis] - 1, int64), from_end)
