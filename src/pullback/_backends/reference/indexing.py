import numpy as np

from pullback._graph import ops
from pullback._graph.accumulation import needs_float64
from pullback._graph.node import RuleTable
from pullback._graph.types import Array, double_dtype

rules = RuleTable()


def _clamped(indices: Array, x: Array) -> Array:
    return np.asarray(np.clip(indices, 0, len(x) - 1))


@rules.of(ops.checked_index)
def _checked_index(indices: Array, *, size: int, noun: str) -> Array:
    indices = indices.astype(np.int64)
    return np.where(indices < 0, indices + size, indices)


@rules.of(ops.gather)
def _gather(x: Array, indices: Array) -> Array:
    return np.asarray(x[_clamped(indices, x)])


@rules.of(ops.scatter)
def _scatter(x: Array, indices: Array, updates: Array) -> Array:
    result = x.copy()
    # Only for flat, forward indices does NumPy assign in order.
    rows = _clamped(indices, x).flatten()
    result[rows] = updates.reshape(len(rows), *x.shape[1:]).copy()
    return result


@rules.of(ops.scatter_add)
def _scatter_add(x: Array, indices: Array, updates: Array) -> Array:
    result = x.astype(double_dtype(x.dtype) if needs_float64(x.dtype, indices.size) else x.dtype)
    np.add.at(result, _clamped(indices, x), updates.astype(result.dtype, copy=False))
    return result
