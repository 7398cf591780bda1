"""Samples of the attention family."""

import numpy as np

from pullback._graph.ops import attention
from pullback._graph.types import boolean, float32, float64, uint64
from tests.samples.table import _add, ordinary

_ONE_SEES_NOTHING = np.array([[[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0]]], bool)
_DRAW = np.array(12345, uint64), np.array(3 << 62, uint64)

for dtype, batch, queries, keys, masks, causal in [
    (float32, (2, 3), 5, 17, [], False),
    (float32, (2, 2), 9, 9, [ordinary((2, 1, 1, 9), boolean)], True),
    (float64, (), 2, 5, [], True),
    (float64, (2,), 4, 3, [], True),
    (float64, (2,), 3, 4, [_ONE_SEES_NOTHING], False),
    (float64, (2,), 3, 4, [ordinary((1, 3, 4), float64)], False),
]:
    q, k, v = (
        ordinary((*batch, *shape), dtype, -1, 1) for shape in [(queries, 4), (keys, 4), (keys, 3)]
    )
    _add(attention.attention, q, k, v, *masks, causal=causal, scale=0.7, smooth=True)
    _add(attention.attention_weights, q, k, *masks, causal=causal, scale=0.7, smooth=True)
    seed, y = (ordinary((*batch, queries, 3), dtype, -1, 1) for _ in range(2))
    shared = {"causal": causal, "scale": 0.7, "smooth": True}
    _add(attention.attention_gradients, seed, y, q, k, v, *masks, **shared)
    if batch and not causal:
        _add(attention.attention, q, k, v, *masks, *_DRAW, dropout=True, **shared)
        _add(
            attention.attention_gradients, seed, y, q, k, v, *masks, *_DRAW, dropout=True, **shared
        )

_add(attention.dropout_mask, *_DRAW, shape=(3, 35))
