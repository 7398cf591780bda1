"""cuDNN's fused attention. Only what `tensor_cores` leaves whole arrives here, as halves.

cuDNN takes a mask as a bias on the scores. Its own dropout has a seed that is fixed in the program,
so ours becomes part of that bias too.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pullback._backends.xla.rules import elementwise
from pullback._graph import ops
from pullback._graph.node import RuleTable
from pullback._graph.ops import attention

rules = RuleTable()

# The bias that hides a key. These are JAX's, which warns that cuDNN goes wrong with lower ones.
_HIDDEN = {"bfloat16": -(2.0**41), "float16": -(2.0**15)}


@rules.of(attention.attention)
def _attention(*operands: Array, **attributes: Any) -> Array:
    return _with_pullback(*operands, **attributes)[0]


@rules.of(attention.attention_gradients)
def _gradients(seed: Array, y: Array, *operands: Array, **attributes: Any) -> Any:
    return _with_pullback(*operands, **attributes)[1](seed)


def _with_pullback(
    q: Array, k: Array, v: Array, *others: Array, dropout: bool = False, **attributes: Any
) -> tuple[Array, Callable[[Array], Any]]:
    """Both passes make the same call for the result and the row totals, which XLA merges."""
    masks, draw = attention.masks_and_draw(others, dropout)
    attend = functools.partial(_attended, masks=masks, draw=draw, **attributes)
    if others:  # A bias is made again for the gradient, so that no layer holds one meanwhile.
        attend = jax.checkpoint(attend, policy=_is_cudnns)  # type: ignore[assignment]
    return jax.vjp(attend, q, k, v)


def _is_cudnns(primitive: Any, *_: Any, **__: Any) -> bool:
    return "dot_product_attention" in primitive.name


def _attended(
    q: Array,
    k: Array,
    v: Array,
    *,
    masks: Sequence[Array],
    draw: Sequence[Array],
    causal: bool,
    scale: float,
) -> Array:
    queries, keys = q.shape[-2], k.shape[-2]
    if not (masks or draw or needs_bias(queries, keys, causal)):
        return _fused(q, k, v, None, causal, scale)
    hidden = _HIDDEN[q.dtype.name]
    bias = jnp.zeros((1,) * q.ndim, jnp.float32)  # XLA would be slow to fold a large constant.
    for mask in (*masks, *([jnp.tri(queries, keys, keys - queries, bool)] if causal else [])):
        bias = jnp.where(mask, bias, -jnp.inf) if mask.dtype == bool else bias + mask
    # A row that lies wholly near `hidden` is lifted, which leaves its softmax as it is.
    peak = bias.max(-1, keepdims=True)
    sees_none = peak == -jnp.inf
    bias = jnp.where(sees_none, 0, bias - jnp.where(peak < hidden / 2, peak, 0))
    bias = jnp.maximum(bias, hidden).astype(q.dtype)
    bias = jnp.broadcast_to(bias, (*bias.shape[:-2], queries, keys))
    if draw:
        # A dropped weight goes to a twin of its key with a value of zero, so it stays in the total.
        kept = _kept(draw[0], draw[1], (*q.shape[:-1], keys))
        bias = jnp.concat([jnp.where(kept, bias, hidden), jnp.where(kept, hidden, bias)], axis=-1)
        k, v = jnp.concat([k, k], axis=-2), jnp.concat([v, jnp.zeros_like(v)], axis=-2)
    y = _fused(q, k, v, bias, causal and queries == k.shape[-2] and not draw, scale)
    return jnp.where(sees_none, 0, y)


def needs_bias(queries: int, keys: int, causal: bool) -> bool:
    """cuDNN aligns a causal mask at the first query. Without one, it would see a padded key."""
    return queries != keys if causal else keys % 2 == 1


def _kept(key: Array, threshold: Array, shape: tuple[int, ...]) -> Array:
    """The same as `dropout_mask`."""
    counters = jnp.arange(math.prod(shape), dtype=jnp.uint64).reshape(shape)
    kept: Array = elementwise.rules[ops.threefry](key, counters) < threshold
    return kept


def _fused(q: Array, k: Array, v: Array, bias: Array | None, causal: bool, scale: float) -> Array:
    def by_head(x: Array) -> Array:
        return x.reshape(-1, x.shape[-3] if x.ndim > 2 else 1, *x.shape[-2:])

    if bias is not None:
        if math.prod(bias.shape[:-3]) > 1:
            bias = jnp.broadcast_to(bias, (*q.shape[:-3], *bias.shape[-3:]))
        bias = _even(_even(by_head(bias), 3, _HIDDEN[q.dtype.name]), 2)
    # `(batch, time, heads, width)` undoes the transpose that a layer has just made.
    query, key, value = (_even(by_head(x), 2).swapaxes(1, 2) for x in (q, k, v))
    y: Array = jax.nn.dot_product_attention(
        query, key, value, bias, scale=scale, is_causal=causal, implementation="cudnn"
    )
    return y[:, : q.shape[-2]].swapaxes(1, 2).reshape(q.shape)


def _even(x: Array, axis: int, fill: float = 0) -> Array:
    """JAX refuses to differentiate cuDNN's attention for an odd number of queries or keys."""
    padding = [(0, size % 2 * (n == axis), 0) for n, size in enumerate(x.shape)]
    return jax.lax.pad(x, jnp.asarray(fill, x.dtype), padding)
