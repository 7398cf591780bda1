import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback._backends.reference import elementwise
from pullback._graph import ops
from pullback._graph.node import RuleTable
from pullback._graph.ops import attention
from pullback._graph.types import Array, Shape

rules = RuleTable()


@rules.of(attention.attention_weights)
def _weights(q: Array, k: Array, *masks: Array, causal: bool, scale: float) -> Array:
    dtype = np.promote_types(q.dtype, np.float32)
    scores = q.astype(dtype) @ k.astype(dtype).mT * scale
    queries, keys = scores.shape[-2:]
    for mask in (*masks, *([np.tri(queries, keys, keys - queries, bool)] if causal else [])):
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    peak = scores.max(-1, keepdims=True)
    shares = np.exp(scores - peak)
    return np.where(peak == -np.inf, 0, shares / shares.sum(-1, keepdims=True))


@rules.of(attention.dropout_mask)
def _dropout_mask(key: Array, threshold: Array, *, shape: Shape) -> Array:
    counters = np.arange(math.prod(shape), dtype=np.uint64).reshape(shape)
    return np.asarray(elementwise.rules[ops.threefry](key, counters) < threshold)


def _dropped(x: Array, draw: Sequence[Array]) -> Array:
    return np.where(_dropout_mask(*draw, shape=x.shape), x, 0) if draw else x


@rules.of(attention.attention)
def _attention(
    q: Array, k: Array, v: Array, *others: Array, dropout: bool = False, **attributes: Any
) -> Array:
    masks, draw = attention.masks_and_draw(others, dropout)
    return _dropped(_weights(q, k, *masks, **attributes), draw) @ v


@rules.of(attention.attention_gradients)
def _gradients(
    seed: Array,
    y: Array,
    q: Array,
    k: Array,
    v: Array,
    *others: Array,
    causal: bool,
    scale: float,
    dropout: bool = False,
) -> list[Array]:
    masks, draw = attention.masks_and_draw(others, dropout)
    weights = _weights(q, k, *masks, causal=causal, scale=scale)
    scores = weights * (_dropped(seed @ v.mT, draw) - (seed * y).sum(-1, keepdims=True))
    return [scores @ k * scale, scores.mT @ q * scale, _dropped(weights, draw).mT @ seed]
