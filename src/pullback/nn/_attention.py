"""Scaled dot-product attention, as a function."""

import contextlib
import math

from pullback._base.errors import ArgumentTypeError, ShapeError
from pullback._graph.ops import attention as ops
from pullback._graph.ops.requirements import broadcast_shapes
from pullback._graph.types import float32, is_float, uint64
from pullback._tensor.applying import apply
from pullback._tensor.creation import arange, as_float, as_tensor, astype, constant, promote
from pullback._tensor.elementwise import ceil, minimum, where
from pullback._tensor.following import followed
from pullback._tensor.generator import current
from pullback._tensor.shape import broadcast_to, reshape
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn._arguments import as_number
from pullback.nn._cache import KeyValueCache


@followed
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

    A mask with three axes that starts with the batch size is ambiguous, and is an error. Pass
    `mask[:, None]` for the batch, or `mask[None]` for the heads.

    On a GPU, this is cuDNN's fused kernel if the GPU has compute capability 8.0 or more, the inputs
    are in half precision, there is more than one query, and the width is a multiple of 8 up to 128.
    Otherwise the attention weights are stored. A mask, an odd number of keys, or `causal` with
    unequal lengths is passed to cuDNN as a bias of 2 bytes for each query and key, times the mask's
    batch and heads. Dropout needs 4 bytes for each query, key, head and sample, doubles the matrix
    products, and drops the same weights as on `cpu`. One layer at a time holds its bias and a
    gradient of that size. From compute capability 10.0 on, attention that needs a bias stores its
    weights instead.
    """
    q, k, v = map(as_float, promote(q, k, v))
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise ShapeError(
            f"attention takes (batch, heads, time, width), not {q.shape}, {k.shape} and {v.shape}."
        )
    mask = None if mask is None else _unambiguous(as_tensor(mask), q)
    scale = 1 / math.sqrt(q.shape[-1] or 1) if scale is None else as_number(scale, "scale")
    if cache is None:
        return _attended(q, k, v, mask, causal, scale, dropout)
    if not isinstance(cache, KeyValueCache):
        raise ArgumentTypeError(f"cache must be a KeyValueCache, not a {type(cache).__name__}.")
    with cache._appending(k, v) as (keys, values, length):
        ends = length + arange(1 - q.shape[-2], 1)[:, None] if causal else length
        mask = restricted(mask, arange(cache.capacity) < ends)
        return _attended(q, keys, values, mask, False, scale, dropout)


def _attended(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, dropout: float
) -> Tensor:
    k, v = _grouped(k, q), _grouped(v, q)
    # Where they do not broadcast, the op says which does not fit.
    with contextlib.suppress(ShapeError):
        batch = broadcast_shapes("attention", *(x.shape[:-2] for x in (q, k, v)))
        q, k, v = (broadcast_to(x, batch + x.shape[-2:]) for x in (q, k, v))
    masks = [] if mask is None else [_aligned(mask, q)]
    if not dropout:
        return apply(ops.attention, q, k, v, *masks, causal=bool(causal), scale=scale)
    kept = 1.0 - as_number(dropout, "dropout", 0, 1)
    # The weights that `random.bernoulli(kept)` would keep: it compares the top 24 bits.
    top = astype(ceil(astype(as_float(kept), float32) * constant(2**24, float32)), uint64)
    threshold = minimum(top, constant(2**24 - 1, uint64)) << constant(40, uint64)
    operands = q, k, v, *masks, current.generator.next_key(), threshold
    y = apply(ops.attention, *operands, causal=bool(causal), scale=scale, dropout=True)
    return y * (1 / kept if kept else 0.0)


def _unambiguous(mask: Tensor, q: Tensor) -> Tensor:
    if mask.ndim == 3 < q.ndim and mask.shape[0] == q.shape[0] > 1:
        raise either_batch_or_heads(mask)
    return mask


def either_batch_or_heads(mask: Tensor) -> ShapeError:
    return ShapeError(
        f"The first axis of a mask of shape {mask.shape} could be the batch or the heads.",
        hint="Pass mask[:, None] for the batch, or mask[None] for the heads.",
    )


def restricted(mask: Tensor | None, visible: Tensor) -> Tensor:
    if mask is None:
        return visible
    if mask.shape[-1:] not in ((), (1,), (places := visible.shape[-1],)):
        raise ShapeError(f"A mask of shape {mask.shape} must end in the cache's {places} places.")
    return where(visible, mask, constant(-math.inf if is_float(mask.dtype) else 0, mask.dtype))


def _grouped(x: Tensor, q: Tensor) -> Tensor:
    """Repeat each head of keys or values for the group of the queries' heads that it serves."""
    if min(x.ndim, q.ndim) < 4 or not 1 < x.shape[-3] < q.shape[-3] or q.shape[-3] % x.shape[-3]:
        return x
    *batch, heads, time, width = x.shape
    groups = (*batch, heads, q.shape[-3] // heads, time, width)
    return reshape(broadcast_to(x[..., None, :, :], groups), (*batch, q.shape[-3], time, width))


def _aligned(mask: Tensor, q: Tensor) -> Tensor:
    mask = astype(mask, q.dtype) if is_float(mask.dtype) else mask
    return reshape(mask, (1,) * (q.ndim - mask.ndim) + mask.shape)
