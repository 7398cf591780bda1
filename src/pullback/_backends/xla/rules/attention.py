"""cuDNN's fused attention. Only what `tensor_cores` leaves whole arrives here, as halves."""

import functools
from typing import Any

import jax
from jax import Array

from pullback._graph.node import RuleTable
from pullback._graph.ops import attention

rules = RuleTable()


@rules.of(attention.attention)
def _attention(q: Array, k: Array, v: Array, *, causal: bool, scale: float) -> Array:
    def by_time(x: Array) -> Array:
        """`(batch, time, heads, width)`, which undoes the transpose that a layer has just made."""
        return x.reshape(-1, x.shape[-3] if x.ndim > 2 else 1, *x.shape[-2:]).swapaxes(1, 2)

    y: Array = jax.nn.dot_product_attention(
        by_time(q), by_time(k), by_time(v), scale=scale, is_causal=causal, implementation="cudnn"
    )
    return y.swapaxes(1, 2).reshape(q.shape)


@rules.of(attention.attention_gradients)
def _gradients(seed: Array, y: Array, q: Array, k: Array, v: Array, **attributes: Any) -> Any:
    # This runs the forward kernel again, for the row totals that the backward one needs.
    return jax.vjp(functools.partial(_attention, **attributes), q, k, v)[1](seed)
