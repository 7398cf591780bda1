"""Scaled dot-product attention.

Queries are `(*batch, queries, width)`, keys `(*batch, keys, width)` and values
`(*batch, keys, any)`. The optional mask has as many axes, and broadcasts to the scores. A boolean
one is true where a query may see a key, and a float one is added to the scores. `causal` aligns the
last query with the last key. A query that sees no key has weights of zero.

With `dropout`, the last two operands are those of `dropout_mask`. The weights that it does not keep
become zero, and the others are not scaled.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pullback._base.errors import DtypeError, ShapeError
from pullback._graph.node import Node, op, op_with_several_results
from pullback._graph.ops import contraction, elementwise, reduction
from pullback._graph.ops.requirements import FLOATS, require_dtype, require_shape
from pullback._graph.ops.shape import filled, iota, transpose
from pullback._graph.sizes import same
from pullback._graph.types import Shape, TensorType, boolean, float32, int32, uint64

_Operand = TypeVar("_Operand")


def masks_and_draw(
    others: Sequence[_Operand], dropout: bool
) -> tuple[Sequence[_Operand], Sequence[_Operand]]:
    """Split the operands after the values into the masks and those of `dropout_mask`."""
    return (others[:-2], others[-2:]) if dropout else (others, ())


@op
def dropout_mask(key: TensorType, threshold: TensorType, *, shape: Shape) -> TensorType:
    """Whether the random bits that `key` gives each element are below `threshold`."""
    for each in (key, threshold):
        if each != TensorType((), uint64):
            raise DtypeError(f"dropout_mask takes single numbers of uint64, not {each}.")
    return TensorType(iota.schema(shape=shape).shape, boolean)


@op
def attention_weights(
    q: TensorType, k: TensorType, *masks: TensorType, causal: bool, scale: float
) -> TensorType:
    """`softmax(scale * q @ k.mT)` over the keys that each query sees."""
    require_dtype("attention", FLOATS, q, k)
    if min(len(q.shape), len(k.shape)) < 2 or (*q.shape[:-2], q.shape[-1]) != (
        *k.shape[:-2],
        k.shape[-1],
    ):
        raise ShapeError(f"Queries of shape {q.shape} do not fit keys of shape {k.shape}.")
    if k.shape[-2] == 0:
        raise ShapeError(f"attention needs at least one key, but the keys are {k.shape}.")
    shape = (*q.shape[:-1], k.shape[-2])
    for mask in masks:
        if mask.dtype not in (boolean, q.dtype):
            raise DtypeError(
                f"attention's mask must be boolean or {q.dtype}, not {mask.dtype}.",
                hint="For a mask of zeros and ones, pass mask != 0.",
            )
        if len(mask.shape) != len(shape) or any(
            not same(size, 1) and size not in (whole, 1)
            for size, whole in zip(mask.shape, shape, strict=True)
        ):
            raise ShapeError(
                f"A mask of shape {mask.shape} does not fit scores of shape {shape}, which is "
                "(batch, heads, queries, keys).",
                hint="For a mask of (batch, keys), pass mask[:, None, None].",
            )
    return TensorType(shape, q.dtype)


@op
def attention(
    q: TensorType,
    k: TensorType,
    v: TensorType,
    *others: TensorType,
    causal: bool,
    scale: float,
    dropout: bool = False,
) -> TensorType:
    """`attention_weights(q, k, mask) @ v`."""
    masks, draw = masks_and_draw(others, dropout)
    weights = attention_weights.schema(q, k, *masks, causal=causal, scale=scale)
    if dropout:
        dropout_mask.schema(*draw, shape=weights.shape)
    require_dtype("attention", FLOATS, q, v)
    if v.shape[:-1] != k.shape[:-1]:
        raise ShapeError(f"Values of shape {v.shape} do not fit keys of shape {k.shape}.")
    return TensorType((*weights.shape[:-1], v.shape[-1]), q.dtype)


@op_with_several_results
def attention_gradients(
    seed: TensorType,
    y: TensorType,
    q: TensorType,
    k: TensorType,
    v: TensorType,
    *others: TensorType,
    causal: bool,
    scale: float,
    dropout: bool = False,
) -> tuple[TensorType, ...]:
    """The cotangents of `q`, `k` and `v` for `y = attention(q, k, v, *others)`.

    It is one op so that a fused kernel can take it, and never store the weights.
    """
    require_dtype("attention", FLOATS, seed, y, q)
    result = attention.schema(q, k, v, *others, causal=causal, scale=scale, dropout=dropout)
    for each in (seed, y):
        require_shape("attention", each, result.shape)
    return q, k, v


@dropout_mask.decomposes
def _dropout_mask(key: Node, threshold: Node, *, shape: Shape) -> Node:
    counters = elementwise.convert(iota(shape=shape), dtype=uint64)
    return elementwise.less(elementwise.threefry(key, counters), threshold)


def _dropped(x: Node, draw: Sequence[Node]) -> Node:
    if not draw:
        return x
    return elementwise.where(dropout_mask(*draw, shape=x.shape), x, filled(0, x.dtype))


@attention_gradients.decomposes
def _gradients(
    seed: Node,
    y: Node,
    q: Node,
    k: Node,
    v: Node,
    *others: Node,
    dropout: bool = False,
    matmul: Callable[[Node, Node], Node] = contraction.matmul,
    **attributes: Any,
) -> list[Node]:
    multiply = elementwise.multiply
    masks, draw = masks_and_draw(others, dropout)
    weights = attention_weights(q, k, *masks, **attributes)  # This merges with the forward pass's.
    # The weighted mean of `seed @ v.mT` over the keys is a shorter sum over the width.
    mean = reduction.keeping_axes(reduction.sum, multiply(seed, y), (len(y.shape) - 1,))
    on_weights = _dropped(matmul(seed, _flipped(v)), draw)
    scores = multiply(weights, elementwise.subtract(on_weights, mean))
    scale = filled(attributes["scale"], q.dtype)
    return [
        multiply(matmul(scores, k), scale),
        multiply(matmul(_flipped(scores), q), scale),
        matmul(_flipped(_dropped(weights, draw)), seed),
    ]


def _flipped(x: Node) -> Node:
    last = len(x.shape) - 1
    return transpose(x, axes=(*range(last - 1), last, last - 1))


@attention.decomposes
def _attention(
    q: Node,
    k: Node,
    v: Node,
    *others: Node,
    dropout: bool = False,
    matmul: Callable[[Node, Node], Node] = contraction.matmul,
    **attributes: Any,
) -> Node:
    masks, draw = masks_and_draw(others, dropout)
    return matmul(_dropped(attention_weights(q, k, *masks, **attributes), draw), v)


@attention_weights.decomposes
def _weights(q: Node, k: Node, *masks: Node, causal: bool, scale: float) -> Node:
    last = len(q.shape) - 1
    dtype = float32 if q.dtype.itemsize < 4 else q.dtype  # Halves are too coarse for a softmax.
    zero, one, never = (filled(number, dtype) for number in (0, 1, -math.inf))
    scores = contraction.matmul(q, _flipped(k))
    scores = elementwise.multiply(elementwise.convert(scores, dtype=dtype), filled(scale, dtype))
    for mask in (*masks, *([causal_mask(*scores.shape[-2:])] if causal else [])):
        if mask.dtype == boolean:
            scores = elementwise.where(mask, scores, never)
        else:
            scores = elementwise.add(scores, elementwise.convert(mask, dtype=dtype))

    peak = reduction.keeping_axes(reduction.max, scores, (last,))
    sees_none = elementwise.equal(peak, never)
    shares = elementwise.exp(elementwise.subtract(scores, elementwise.where(sees_none, zero, peak)))
    total = reduction.keeping_axes(reduction.sum, shares, (last,))
    weights = elementwise.multiply(
        shares, elementwise.where(sees_none, zero, elementwise.divide(one, total))
    )
    return elementwise.convert(weights, dtype=q.dtype)


def causal_mask(queries: int, keys: int) -> Node:
    rows, columns = (
        elementwise.convert(iota(shape=shape), dtype=int32) for shape in ((queries, 1), (keys,))
    )
    return elementwise.less_equal(columns, elementwise.add(rows, filled(keys - queries, int32)))
