from collections.abc import Sequence
from typing import Any

from pullback._autodiff.rules.table import joint_vjp_of
from pullback._graph.ops import attention
from pullback._tensor.tensor import Tensor, apply


@joint_vjp_of(attention.attention)
def _attention(
    seeds: Sequence[Tensor],
    results: Sequence[Tensor],
    inputs: Sequence[Tensor],
    wanted: Sequence[int],
    **attributes: Any,
) -> dict[int, Tensor]:
    (seed,), (y,), (q, k, v, *masks) = seeds, results, inputs
    # Where attention is decomposed, this merges with the forward pass's own weights.
    weights = apply(attention.attention_weights, q, k, *masks, **attributes)
    # The weighted mean of `seed @ v.mT` over the keys is a shorter sum over the width.
    scores = weights * (seed @ v.mT - (seed * y).sum(-1, keepdims=True))
    of_q, of_k = _of_queries_and_keys(scores, q, k, attributes["scale"])
    return dict(enumerate([of_q, of_k, weights.mT @ seed, *[scores] * len(masks)]))


@joint_vjp_of(attention.attention_weights)
def _weights(
    seeds: Sequence[Tensor],
    results: Sequence[Tensor],
    inputs: Sequence[Tensor],
    wanted: Sequence[int],
    **attributes: Any,
) -> dict[int, Tensor]:
    (seed,), (weights,), (q, k, *masks) = seeds, results, inputs
    scores = weights * (seed - (seed * weights).sum(-1, keepdims=True))
    of_q, of_k = _of_queries_and_keys(scores, q, k, attributes["scale"])
    return dict(enumerate([of_q, of_k, *[scores] * len(masks)]))


def _of_queries_and_keys(seed: Tensor, q: Tensor, k: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    return seed @ k * scale, seed.mT @ q * scale
