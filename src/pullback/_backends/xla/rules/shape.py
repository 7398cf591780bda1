import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pullback._backends.reference.shape import as_slices
from pullback._graph import ops
from pullback._graph.node import RuleTable
from pullback._graph.types import Dtype, Shape

rules = RuleTable(
    {
        ops.iota: lambda shape: lax.iota(jnp.int64, math.prod(shape)).reshape(shape),
        ops.reshape: lambda x, shape: lax.reshape(x, shape),
        ops.transpose: lambda x, axes: lax.transpose(x, axes),
        ops.broadcast: lambda x, shape: jnp.broadcast_to(x, shape),
        ops.slice: lambda x, ranges: x[as_slices(ranges)],
        ops.concatenate: lambda *parts, axis: jnp.concatenate(parts, axis),
    }
)


@rules.of(ops.constant)
def _constant(*, bits: bytes, dtype: Dtype, shape: Shape) -> Array:
    return lax.full(shape, np.frombuffer(bits, dtype).reshape(()), dtype)


@rules.of(ops.pad)
def _pad(x: Array, fill: Array, *, ranges: tuple[range, ...], shape: Shape) -> Array:
    if x.size == 0:
        return jnp.broadcast_to(fill, shape)
    x = lax.rev(x, [axis for axis, places in enumerate(ranges) if places.step < 0])
    forward = [places if places.step > 0 else places[::-1] for places in ranges]
    margins = [
        (places[0], size - 1 - places[-1], places.step - 1 if len(places) > 1 else 0)
        for places, size in zip(forward, shape, strict=True)
    ]
    return lax.pad(x, fill, margins)
