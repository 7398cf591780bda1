from collections.abc import Sequence
from typing import Any

from pullback._graph.ops import attention
from pullback._tensor.applying import apply, apply_several
from pullback._tensor.creation import constant, zeros_like
from pullback._tensor.elementwise import where
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.table import joint_vjp_of, without_slope

without_slope(attention.dropout_mask)


@joint_vjp_of(attention.attention)
def _attention(
    seeds: Sequence[Tensor],
    results: Sequence[Tensor],
    inputs: Sequence[Tensor],
    wanted: Sequence[int],
    **attributes: Any,
) -> dict[int, Tensor]:
    (seed,), (y,), (q, k, v, *others) = seeds, results, inputs
    if max(wanted) < 3:
        found = apply_several(attention.attention_gradients, seed, y, *inputs, **attributes)
        return dict(enumerate(found))
    masks, draw = attention.masks_and_draw(others, attributes.pop("dropout", False))
    # Where attention is decomposed, this merges with the forward pass's own weights.
    weights = apply(attention.attention_weights, q, k, *masks, **attributes)
    # The weighted mean of `seed @ v.mT` over the keys is a shorter sum over the width.
    scores = weights * (_dropped(seed @ v.mT, draw) - (seed * y).sum(-1, keepdims=True))
    of_q, of_k = _of_queries_and_keys(scores, q, k, attributes["scale"])
    return dict(enumerate([of_q, of_k, _dropped(weights, draw).mT @ seed, *[scores] * len(masks)]))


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


@joint_vjp_of(attention.attention_gradients)
def _gradients(
    seeds: Sequence[Tensor | None],
    results: Sequence[Tensor],
    inputs: Sequence[Tensor],
    wanted: Sequence[int],
    **attributes: Any,
) -> dict[int, Tensor]:
    (seed, y, q, k, v, *others), scale = inputs, attributes["scale"]
    masks, draw = attention.masks_and_draw(others, attributes.pop("dropout", False))
    on_q, on_k, on_v = (
        zeros_like(result) if each is None else each
        for each, result in zip(seeds, results, strict=True)
    )
    weights = apply(attention.attention_weights, q, k, *masks, **attributes)
    centred = _dropped(seed @ v.mT, draw) - (seed * y).sum(-1, keepdims=True)
    on_scores = (on_q @ k.mT + q @ on_k.mT) * scale
    on_centred = on_scores * weights
    on_weights = on_scores * centred + _dropped(seed @ on_v.mT, draw)
    on_mean = -on_centred.sum(-1, keepdims=True)
    directly = _of_queries_and_keys(weights * centred, on_q, on_k, scale)
    through_weights = _weights([on_weights], [weights], [q, k, *masks], wanted, **attributes)
    return {
        0: _dropped(on_centred, draw) @ v + on_mean * y + _dropped(weights, draw) @ on_v,
        1: on_mean * seed,
        2: directly[0] + through_weights[0],
        3: directly[1] + through_weights[1],
        4: _dropped(on_centred, draw).mT @ seed,
        **{5 + number: through_weights[2 + number] for number in range(len(masks))},
    }


def _dropped(x: Tensor, draw: Sequence[Tensor]) -> Tensor:
    if not draw:
        return x
    return where(apply(attention.dropout_mask, *draw, shape=x.shape), x, constant(0, x.dtype))


def _of_queries_and_keys(seed: Tensor, q: Tensor, k: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    return seed @ k * scale, seed.mT @ q * scale
