import functools

import numpy as np

from pullback._graph.node import RuleTable
from pullback._graph.ops import ordering
from pullback._graph.types import Array, double_dtype, is_inexact


def _running(function: np.ufunc, x: Array, *, axis: int) -> Array:
    # A float32 total that grows by one element at a time soon stops growing.
    return function.accumulate(x, axis, double_dtype(x.dtype) if is_inexact(x.dtype) else x.dtype)


def _top_positions(x: Array, *, axis: int, count: int, largest: bool) -> Array:
    order = np.argsort(np.flip(x, axis) if largest else x, axis, stable=True)
    order = x.shape[axis] - 1 - np.flip(order, axis) if largest else order
    return np.take(order, np.arange(count), axis)


rules = RuleTable(
    {
        ordering.argsort: functools.partial(np.argsort, stable=True),
        ordering.top_positions: _top_positions,
        ordering.cumulative_sum: functools.partial(_running, np.add),
        ordering.cumulative_prod: functools.partial(_running, np.multiply),
    }
)
