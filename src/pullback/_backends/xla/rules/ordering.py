import jax.numpy as jnp

from pullback._graph.node import RuleTable
from pullback._graph.ops import ordering

rules = RuleTable(
    {
        ordering.argsort: lambda x, axis: jnp.argsort(x, axis, stable=True),
        ordering.cumulative_sum: lambda x, axis: jnp.cumsum(x, axis, x.dtype),
        ordering.cumulative_prod: lambda x, axis: jnp.cumprod(x, axis, x.dtype),
    }
)
