"""Scatter-adds of many updates. Added one by one in float32, each would lose more than the last."""

from pullback._graph import ops
from pullback._graph.node import Node
from pullback._graph.sizes import typical
from pullback._graph.types import Dtype, complex64, double_dtype, float32, int64

_MOST_IN_FLOAT32 = 1024


def needs_float64(dtype: Dtype, updates: int) -> bool:
    return dtype in (float32, complex64) and updates > _MOST_IN_FLOAT32


def scatter_add_in_float64(x: Node, indices: Node, updates: Node) -> Node | None:
    """The expansion of `scatter_add` for a back end that adds in the dtype that it is given."""
    return in_float64(x, indices, updates) if needs_float64(x.dtype, indices.type.size) else None


def in_float64(x: Node, indices: Node, updates: Node) -> Node:
    wide = double_dtype(x.dtype)
    count, updates = indices.type.size, ops.convert(updates, dtype=wide)
    if typical(x.shape[0]) <= typical(count):
        totals = ops.scatter_add(ops.convert(x, dtype=wide), indices, updates)
        return ops.convert(totals, dtype=x.dtype)
    # A large table is not widened. Each row's total is kept in the place of its last update.
    indices = ops.reshape(indices, shape=(count,))
    updates = ops.reshape(updates, shape=(count, *x.shape[1:]))
    none = ops.broadcast(ops.filled(0, int64), shape=x.shape[:1])
    last = ops.gather(ops.scatter(none, indices, ops.iota(shape=(count,))), indices)
    totals = ops.scatter_add(ops.convert(ops.gather(x, indices), dtype=wide), last, updates)
    return ops.scatter(x, indices, ops.convert(ops.gather(totals, last), dtype=x.dtype))
