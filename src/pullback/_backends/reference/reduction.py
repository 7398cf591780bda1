import numpy as np

from pullback._graph import ops
from pullback._graph.node import RuleTable
from pullback._graph.types import Array, Shape, double_dtype

rules = RuleTable(
    {
        ops.max: lambda x, axes: np.max(x, axes),
        ops.min: lambda x, axes: np.min(x, axes),
        ops.argmax: np.argmax,
    }
)


@rules.of(ops.sum)
def _sum(x: Array, *, axes: Shape) -> Array:
    # Along an outer axis NumPy adds one element at a time, which float32 cannot bear for long.
    return np.asarray(np.sum(x, axes, double_dtype(x.dtype) if x.dtype.kind in "fc" else x.dtype))


@rules.of(ops.softmax)
def _softmax(x: Array, *, axis: int) -> Array:
    weights = np.exp(x - x.max(axis, keepdims=True))
    return np.asarray(weights / weights.sum(axis, keepdims=True))


@rules.of(ops.log_softmax)
def _log_softmax(x: Array, *, axis: int) -> Array:
    shifted = x - x.max(axis, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)))
