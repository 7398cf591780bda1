"""Norms, activations and attention."""

import functools
import math
import operator

from pullback._graph import ops
from pullback._graph.node import Node
from pullback._graph.ops import attention, composite
from pullback._graph.traced_sizes import shortcut
from pullback._graph.types import HALVES, Shape, boolean, float32
from pullback._tensor.applying import apply
from pullback._tensor.creation import arange
from pullback._tensor.elementwise import where
from pullback._tensor.tensor import Tensor
from pullback.onnx._export.builder import Builder, Permuted, Value
from pullback.onnx._export.layers import layer_norm
from pullback.onnx._export.rules.elementwise import each
from pullback.onnx._export.table import EXPANSIONS, RULES, WIDENED, expands

RULES[composite.sigmoid] = functools.partial(each, "Sigmoid")
RULES[composite.softplus] = functools.partial(each, "Softplus")
WIDENED.update([composite.sigmoid, composite.softplus, composite.gelu, composite.normalize])


@RULES.of(composite.gelu)
def _gelu(builder: Builder, x: Value, *, approximate: bool) -> Permuted:
    return each("Gelu", builder, x, approximate="tanh" if approximate else "none")


@EXPANSIONS.of(composite.normalize)
def _unless_a_layer_norm(x: Node, *, axes: Shape, centred: bool, eps: float) -> list[Node] | None:
    rank = len(x.shape)
    if centred and axes and axes == tuple(range(rank - len(axes), rank)) and x.dtype == float32:
        return None
    assert composite.normalize.decomposition
    decomposed: list[Node] = composite.normalize.decomposition(
        x, axes=axes, centred=centred, eps=eps
    )
    return decomposed


@RULES.of(composite.normalize)
def _normalize(builder: Builder, x: Value, *, axes: Shape, centred: bool, eps: float) -> list[str]:
    ones = builder("Expand", builder.constant(1, x.dtype), builder.integers(x.shape[axes[0] :]))
    mean = builder("ReduceMean", x, builder.integers(axes))
    deviations = builder("Sub", x, mean)
    variance = builder("ReduceMean", builder("Mul", deviations, deviations), builder.integers(axes))
    return [layer_norm(builder, x, ones, axes=axes, eps=eps), mean, variance]


@expands(attention.attention_weights)
def _attention_weights(q: Tensor, k: Tensor, *masks: Tensor, causal: bool, scale: float) -> Tensor:
    scores = (q @ k.mT).astype(float32 if q.dtype in HALVES else q.dtype) * scale
    queries, keys = scores.shape[-2:]
    order = [arange(keys) <= arange(queries)[:, None] + (keys - queries)] if causal else []
    for mask in (*masks, *order):
        scores = where(mask, scores, -math.inf) if mask.dtype == boolean else scores + mask
    weights = apply(ops.softmax, scores, axis=scores.ndim - 1)
    if masks or (causal and not shortcut(operator.le, queries, keys)):  # A query may see no key.
        weights = where(scores.max(-1, keepdims=True) == -math.inf, 0, weights)
    return weights.astype(q.dtype)
