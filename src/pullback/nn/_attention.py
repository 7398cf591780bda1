"""Scaled dot-product attention, as a function."""

import math

from pullback._errors import ArgumentTypeError, ShapeError
from pullback._graph.ops import attention as ops
from pullback._graph.types import is_float
from pullback._tensor.creation import arange, as_float, as_tensor, astype, constant, promote
from pullback._tensor.elementwise import where
from pullback._tensor.shape import broadcast_to, reshape
from pullback._tensor.tensor import Operand, Tensor, apply
from pullback.nn._cache import KeyValueCache
from pullback.nn._dropout import Dropout


def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    mask: "Operand | None" = None,
    causal: bool = False,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
    cache: KeyValueCache | None = None,
) -> Tensor:
    """`softmax(scale * q @ k.mT) @ v` on `(batch, heads, time, width)`.

    `mask` broadcasts to `(batch, heads, queries, keys)`. It is true where a query may see a key,
    or holds floats to add to the scores. `causal` aligns the last query with the last key, as a
    cache needs. A query that sees no key gives zeros. `k` and `v` may have fewer heads than `q`,
    each serving a group of its heads. `scale` is `1 / sqrt(width)` unless given, and `dropout` is
    the share of the weights to drop.

    A `cache` stores `k` and `v` after those that it already holds, and the queries see all of them.
    The last axis of a mask then has the cache's `capacity`.
    """
    q, k, v = map(as_float, promote(q, k, v))
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise ShapeError(
            f"attention takes (batch, heads, time, width), not {q.shape}, {k.shape} and {v.shape}."
        )
    mask = None if mask is None else as_tensor(mask)
    if cache is not None:
        k, v, mask = _through(cache, q.shape[-2], k, v, mask, causal)
        causal = False
    k, v = _shared_by(q, k), _shared_by(q, v)
    masks = [] if mask is None else [_aligned(mask, q)]
    scale = 1 / math.sqrt(q.shape[-1] or 1) if scale is None else float(scale)
    if not dropout:
        return apply(ops.attention, q, k, v, *masks, causal=bool(causal), scale=scale)
    weights = apply(ops.attention_weights, q, k, *masks, causal=bool(causal), scale=scale)
    return Dropout(dropout)(weights) @ v


def _through(
    cache: KeyValueCache, queries: int, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the whole cache's keys and values, and a mask that also hides its empty places."""
    if not isinstance(cache, KeyValueCache):
        raise ArgumentTypeError(f"cache must be a KeyValueCache, not a {type(cache).__name__}.")
    if mask is not None and mask.shape[-1:] not in ((), (1,), (cache.capacity,)):
        raise ShapeError(f"A mask of {mask.shape} must end in the cache's {cache.capacity} places.")
    k, v = cache._append(k, v)
    ends = cache.length + arange(1 - queries, 1)[:, None] if causal else cache.length
    visible = arange(cache.capacity) < ends
    if mask is None:
        return k, v, visible
    return (
        k,
        v,
        where(visible, mask, constant(-math.inf if is_float(mask.dtype) else 0, mask.dtype)),
    )


def _shared_by(q: Tensor, x: Tensor) -> Tensor:
    """Repeat keys or values along each leading axis that divides that of the queries."""
    pairs = list(zip(q.shape[:-2], x.shape[:-2], strict=False))
    if x.ndim != q.ndim or all(a == b for a, b in pairs) or any(not b or a % b for a, b in pairs):
        return x  # If it does not fit, the op says so.
    if any(b not in (1, a) for a, b in pairs[:-1]):
        return x  # Only heads come in groups.
    *batch, heads, time, width = x.shape
    groups = (*q.shape[:-3], heads, q.shape[-3] // heads, time, width)
    repeated = broadcast_to(reshape(x, (*batch, heads, 1, time, width)), groups)
    return reshape(repeated, (*q.shape[:-2], time, width))


def _aligned(mask: Tensor, q: Tensor) -> Tensor:
    mask = astype(mask, q.dtype) if is_float(mask.dtype) else mask
    return reshape(mask, (1,) * (q.ndim - mask.ndim) + mask.shape)
