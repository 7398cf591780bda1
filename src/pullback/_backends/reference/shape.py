import math

import numpy as np

from pullback._graph import ops
from pullback._graph.node import RuleTable
from pullback._graph.types import Array, Dtype, Shape

rules = RuleTable(
    {
        ops.iota: lambda shape: np.arange(math.prod(shape)).reshape(shape),
        ops.reshape: lambda x, shape: x.reshape(shape),
        ops.transpose: np.transpose,
        ops.broadcast: np.broadcast_to,
        ops.slice: lambda x, ranges: x[as_slices(ranges)],
        ops.concatenate: lambda *parts, axis: np.concatenate(parts, axis),
    }
)


def as_slices(ranges: tuple[range, ...]) -> tuple[slice, ...]:
    return tuple(
        slice(each.start, each.stop if each.stop >= 0 else None, each.step) if each else slice(0)
        for each in ranges
    )


@rules.of(ops.constant)
def _constant(*, bits: bytes, dtype: Dtype, shape: Shape) -> Array:
    return np.broadcast_to(np.frombuffer(bits, dtype).reshape(()), shape)


@rules.of(ops.pad)
def _pad(x: Array, fill: Array, *, ranges: tuple[range, ...], shape: Shape) -> Array:
    padded = np.full(shape, fill)
    padded[as_slices(ranges)] = x
    return padded
