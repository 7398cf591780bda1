"""Taking half-precision products and attention to the units that are made for them.

By now every op on halves has been widened to float32. Here the widening is taken back.
"""

import functools
from collections.abc import Callable
from typing import Any

from pullback._backends.xla.hardware import XlaTarget
from pullback._backends.xla.rules.attention import needs_bias
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node, Op
from pullback._graph.ops import attention
from pullback._graph.types import HALVES, Dtype, float32

_VIEWS = {ops.reshape, ops.transpose, ops.broadcast, ops.slice}
PRODUCTS = {
    ops.matmul,
    ops.convolution,
    ops.convolution_input_gradient,
    ops.convolution_weight_gradient,
}
_ATTENTION = (attention.attention, attention.attention_gradients)


def expansions(target: XlaTarget) -> dict[Op, Callable[..., Any]]:
    """Attention is left whole where cuDNN can take it."""

    def expand(op: Op, *inputs: Node, **attributes: Any) -> Any:
        assert op.decomposition
        # The gradient's first two inputs are the seed and the result.
        q, k, v, *others = inputs if op is attention.attention else inputs[2:]
        if target.kind == "xla-cpu" or (half := _common_half([q, k, v])) is None:
            return op.decomposition(*inputs, **attributes)
        has_bias = bool(others) or needs_bias(q.shape[-2], k.shape[-2], attributes["causal"])
        if _fits_cudnn(target, q, v, has_bias):
            return None

        def matmul(x: Node, y: Node) -> Node:
            """The weights and their cotangents are rounded first, as a fused kernel rounds them."""
            return ops.matmul(_rounded(x, half), _rounded(y, half))

        return op.decomposition(*inputs, matmul=matmul, **attributes)

    return {op: functools.partial(expand, op) for op in _ATTENTION}


def narrowed(graph: Graph) -> Graph:
    """Give products their operands as halves. The nodes keep float32 as their own dtype."""

    def rule(node: Node, inputs: list[Node]) -> Node:
        if node.op in _ATTENTION:
            dtype = _half_of(inputs[2])  # The values, or the gradient's queries.
            assert dtype is not None
            inputs = [_as_half(x, dtype) if x.dtype == float32 else x for x in inputs]
        elif node.op in PRODUCTS and (dtype := _common_half(inputs)) is not None:
            inputs = [_as_half(x, dtype) for x in inputs]
        return node.with_inputs(tuple(inputs))

    return graph.rewrite(rule)


def _fits_cudnn(target: XlaTarget, q: Node, v: Node, has_bias: bool) -> bool:
    width, queries = q.shape[-1], q.shape[-2]
    return (
        target.capability >= (8, 0)
        # JAX always asks for the bias's gradient, which Blackwell cannot sum in a fixed order.
        and not (has_bias and target.capability >= (10, 0))
        and v.shape[-1] == width
        and width % 8 == 0
        and 0 < width <= 128
        and queries > 1
        and q.type.size > 0
    )


def _common_half(nodes: list[Node]) -> Dtype | None:
    dtypes = set(map(_half_of, nodes))
    return dtypes.pop() if len(dtypes) == 1 else None


def _half_of(node: Node) -> Dtype | None:
    """Return the half-precision dtype from which a float32 value was widened, if it was."""
    while node.op in _VIEWS:
        node = node.inputs[0]
    is_widening = node.op is ops.convert and node.dtype == float32
    return node.inputs[0].dtype if is_widening and node.inputs[0].dtype in HALVES else None


def _rounded(node: Node, dtype: Dtype) -> Node:
    if (half := _half_of(node)) is not None and half == dtype:
        return node
    return ops.convert(ops.convert(node, dtype=dtype), dtype=float32)


def _as_half(node: Node, dtype: Dtype) -> Node:
    if (half := _half_of(node)) is None or half != dtype:
        return ops.convert(node, dtype=dtype)
    if node.op in _VIEWS:
        return node.op(_as_half(node.inputs[0], dtype), **dict(node.attributes))
    return node.inputs[0]
