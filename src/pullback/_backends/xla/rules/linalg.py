"""Factorisations, in float64 as on the host. `pinv` and `cofactors` run there."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pullback._graph.node import Op, RuleTable
from pullback._graph.ops import linalg


def _total(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give NaN for each matrix that is not finite. A solver might never return from one."""

    def rule(a: Array, *others: Array, **attributes: Any) -> Any:
        bad = ~jnp.isfinite(a).all(axis=(-2, -1))
        stand_in = jnp.eye(a.shape[-2], a.shape[-1])
        a = jnp.where(bad[..., None, None], stand_in, _wide(a))
        found = function(a, *map(_wide, others), **attributes)
        return jax.tree.map(lambda x: _spoilt(x, bad), found)

    return rule


def _wide(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float64))


def _spoilt(x: Array, bad: Array) -> Array:
    return jnp.where(jnp.expand_dims(bad, range(bad.ndim, x.ndim)), jnp.nan, x)


def _solve(a: Array, b: Array, transposed: bool = False) -> Array:
    factors, pivots = jax.scipy.linalg.lu_factor(a)
    is_singular = (jnp.linalg.diagonal(factors) == 0).any(axis=-1)
    return _spoilt(jax.scipy.linalg.lu_solve((factors, pivots), b, int(transposed)), is_singular)


def _cholesky(a: Array) -> Array:
    lower = jnp.linalg.cholesky(a)
    return _spoilt(lower, jnp.isnan(lower).any(axis=(-2, -1)))


_FUNCTIONS: dict[Op, Callable[..., Any]] = {
    linalg.solve: _solve,
    linalg.det: jnp.linalg.det,
    linalg.slogdet: jnp.linalg.slogdet,
    linalg.cholesky: _cholesky,
    linalg.eigh: jnp.linalg.eigh,
    linalg.qr: lambda a, complete: jnp.linalg.qr(a, "complete" if complete else "reduced"),
    linalg.svd: lambda a, complete: jnp.linalg.svd(a, full_matrices=complete),
}
rules = RuleTable({op: _total(function) for op, function in _FUNCTIONS.items()})


@rules.of(linalg.solve_triangular)
def _solve_triangular(a: Array, b: Array, *, upper: bool) -> Array:
    x = jax.lax.linalg.triangular_solve(_wide(a), _wide(b), left_side=True, lower=not upper)
    return _spoilt(x, (jnp.linalg.diagonal(a) == 0).any(axis=-1))
