import jax.numpy as jnp

from pullback._graph import ops
from pullback._graph.node import RuleTable

rules = RuleTable(
    {
        ops.sum: lambda x, axes: jnp.sum(x, axes, x.dtype),
        ops.max: lambda x, axes: jnp.max(x, axes),
        ops.min: lambda x, axes: jnp.min(x, axes),
        ops.argmax: jnp.argmax,
    }
)
