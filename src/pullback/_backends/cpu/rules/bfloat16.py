"""Products and convolutions of bfloat16, on processors that have instructions for them.

For one that multiplies pairs, each operand is folded in half along the summed axis, so that a
32-bit element holds a pair. It is then an op like any of float32, but for its innermost
instruction. A matrix unit takes widened operands, and narrows them as it packs them.
"""

import math
from collections.abc import Mapping

from pullback._backends.cpu import matrix_unit
from pullback._backends.cpu.rules import contraction, convolution
from pullback._backends.cpu.rules.reduction import along
from pullback._backends.cpu.target import Target
from pullback._backends.cpu.tiles import Method
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node, Op, derived_from
from pullback._graph.passes import decompose, with_bodies
from pullback._graph.sizes import ceiling, span
from pullback._graph.types import bfloat16, float32, uint16, uint32

# The axis of each operand that the op sums over.
_SUMMED = {
    ops.matmul: (-1, -2),
    ops.convolution: (-1, -2),
    ops.convolution_input_gradient: (-1, -1),
    ops.convolution_weight_gradient: (0, 0),
}
_LEAST_ELEMENTS = 1024


def with_products_of_bfloat16(graph: Graph, target: Target) -> Graph:
    """What this leaves is widened, and runs on the kernels of float32."""

    def special(node: Node, inputs: list[Node]) -> Node | None:
        on_unit = _on_matrix_unit(node, inputs, target) if target.has_matrix_unit else None
        return on_unit or (_in_pairs(node, inputs) if target.multiplies_pairs else None)

    def rule(node: Node, inputs: list[Node]) -> Node:
        with derived_from(node):
            return (_suits(node) and special(node, inputs)) or with_bodies(
                node, inputs, lambda body: with_products_of_bfloat16(body, target)
            )

    is_needed = (target.has_matrix_unit or target.multiplies_pairs) and any(
        _suits(node) or ops.bodies(node) for node in graph.nodes
    )
    return graph.rewrite(rule) if is_needed else graph


def _suits(node: Node) -> bool:
    if node.op not in _SUMMED or node.dtype != bfloat16 or node.type.size == 0:
        return False
    is_grouped = node.op is not ops.matmul and node["geometry"].groups > 1
    return not is_grouped and math.prod(x.type.size for x in node.inputs) >= _LEAST_ELEMENTS**2


def _in_pairs(node: Node, inputs: list[Node]) -> Node | None:
    pairs = [
        _folded(x, axis % len(x.shape)) for x, axis in zip(inputs, _SUMMED[node.op], strict=True)
    ]
    graph = _expanded(node, pairs)
    if any(each.op is ops.multiply for each in graph.nodes):  # It is too thin for a product.
        return None
    return _evaluated(graph, pairs, dict.fromkeys(_products(graph), contraction.product_of_pairs))


def _on_matrix_unit(node: Node, inputs: list[Node], target: Target) -> Node | None:
    wide = [ops.convert(x, dtype=float32) for x in inputs]
    graph = _expanded(node, wide)
    chosen = {
        x: contraction.product_of_bfloat16
        for x in _products(graph)
        if matrix_unit.suits(Method.ONE_PIECE, x.inputs[0].shape, x.inputs[1].shape, target)
    }
    return _evaluated(graph, wide, chosen) if chosen else None


def _expanded(node: Node, operands: list[Node]) -> Graph:
    """Return the node's op on such operands, as products."""
    parameters = [ops.parameter(type=x.type) for x in operands]
    graph = Graph.between(parameters, [node.op(*parameters, **dict(node.attributes))])
    return decompose(graph, contraction.expansions | convolution.expansions)


def _products(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op is contraction.product]


def _evaluated(graph: Graph, operands: list[Node], other_ops: Mapping[Node, Op]) -> Node:
    def copied(node: Node, inputs: list[Node]) -> Node:
        return other_ops[node](*inputs) if node in other_ops else node.with_inputs(tuple(inputs))

    return ops.convert(graph.evaluate(operands, copied)[0], dtype=bfloat16)


def _folded(x: Node, axis: int) -> Node:
    if x.op is ops.transpose:  # Folding in the order of memory keeps the loads whole vectors.
        return ops.transpose(_folded(x.inputs[0], x["axes"][axis]), axes=x["axes"])
    half = ceiling(x.shape[axis], 2)
    if x.shape[axis] % 2:
        shape = (*x.shape[:axis], 2 * half, *x.shape[axis + 1 :])
        x = ops.pad(x, ops.filled(0, x.dtype), ranges=tuple(map(span, x.shape)), shape=shape)
    low, high = (
        ops.convert(ops.bitcast(along(x, axis, part), dtype=uint16), dtype=uint32)
        for part in (span(half), span(half, 2 * half))
    )
    both = ops.bitwise_or(low, ops.left_shift(high, ops.filled(16, uint32)))
    return ops.bitcast(both, dtype=float32)
