import jax.numpy as jnp
from jax import Array, lax

from pullback._graph import ops
from pullback._graph.node import RuleTable

rules = RuleTable()


def _clamped(indices: Array, x: Array) -> Array:
    return jnp.clip(indices, 0, len(x) - 1).astype(jnp.int32 if len(x) < 2**31 else jnp.int64)


@rules.of(ops.gather)
def _gather(x: Array, indices: Array) -> Array:
    return x.at[_clamped(indices, x)].get(mode="promise_in_bounds", wrap_negative_indices=False)


@rules.of(ops.scatter)
def _scatter(x: Array, indices: Array, updates: Array) -> Array:
    rows = _clamped(indices, x).reshape(-1)
    updates = updates.reshape(len(rows), *x.shape[1:])
    if len(rows) == 1:
        return lax.dynamic_update_slice_in_dim(x, updates, rows[0], axis=0)
    # XLA lets any of several updates of one row win, so all but the last are dropped first.
    order = jnp.arange(len(rows))
    last = jnp.zeros(len(x), order.dtype).at[rows].max(order)
    return x.at[jnp.where(last[rows] == order, rows, len(x))].set(updates, mode="drop")


@rules.of(ops.scatter_add)
def _scatter_add(x: Array, indices: Array, updates: Array) -> Array:
    rows = x.at[_clamped(indices, x)]
    return rows.add(updates, mode="promise_in_bounds", wrap_negative_indices=False)
