from typing import Any

import numpy as np

from pullback._graph.node import RuleTable
from pullback._graph.ops import attention
from pullback._graph.types import Array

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


@rules.of(attention.attention)
def _attention(q: Array, k: Array, v: Array, *masks: Array, **attributes: Any) -> Array:
    return _weights(q, k, *masks, **attributes) @ v


@rules.of(attention.attention_gradients)
def _gradients(
    seed: Array, y: Array, q: Array, k: Array, v: Array, *, causal: bool, scale: float
) -> list[Array]:
    weights = _weights(q, k, causal=causal, scale=scale)
    scores = weights * (seed @ v.mT - (seed * y).sum(-1, keepdims=True))
    return [scores @ k * scale, scores.mT @ q * scale, weights.mT @ seed]
