"""Products and convolutions of bfloat16, on processors that multiply two pairs at once.

Each operand is folded in half along the axis that is summed, so that one 32-bit element holds a
pair. From there on it is an op like any of float32, except for its innermost instruction.
"""

import math

from pullback._backends.cpu.rules import contraction, convolution
from pullback._backends.cpu.rules.reduction import along
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node, derived_from
from pullback._graph.passes import decompose, with_bodies
from pullback._graph.types import bfloat16, float32, uint16, uint32

# The axis of each operand that the op sums over.
_SUMMED = {
    ops.matmul: (-1, -2),
    ops.convolution: (-1, -2),
    ops.convolution_input_gradient: (-1, -1),
    ops.convolution_weight_gradient: (0, 0),
}
_LEAST_ELEMENTS = 1024


def with_products_of_pairs(graph: Graph) -> Graph:
    def rule(node: Node, inputs: list[Node]) -> Node:
        with derived_from(node):
            return (_suits(node) and _in_pairs(node, inputs)) or with_bodies(
                node, inputs, with_products_of_pairs
            )

    is_needed = any(_suits(node) or ops.bodies(node) for node in graph.nodes)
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
    parameters = [ops.parameter(type=x.type) for x in pairs]
    graph = Graph.between(parameters, [node.op(*parameters, **dict(node.attributes))])
    graph = decompose(graph, contraction.expansions | convolution.expansions)
    if any(each.op is ops.multiply for each in graph.nodes):  # It is too thin for a product.
        return None

    def copied(each: Node, operands: list[Node]) -> Node:
        is_product = each.op is contraction.product
        return (
            contraction.product_of_pairs(*operands)
            if is_product
            else each.with_inputs(tuple(operands))
        )

    return ops.convert(graph.evaluate(pairs, copied)[0], dtype=bfloat16)


def _folded(x: Node, axis: int) -> Node:
    if x.op is ops.transpose:  # Folding in the order of memory keeps the loads whole vectors.
        return ops.transpose(_folded(x.inputs[0], x["axes"][axis]), axes=x["axes"])
    half = math.ceil(x.shape[axis] / 2)
    if x.shape[axis] % 2:
        shape = (*x.shape[:axis], 2 * half, *x.shape[axis + 1 :])
        x = ops.pad(x, ops.filled(0, x.dtype), ranges=tuple(map(range, x.shape)), shape=shape)
    low, high = (
        ops.convert(ops.bitcast(along(x, axis, part), dtype=uint16), dtype=uint32)
        for part in (range(half), range(half, 2 * half))
    )
    both = ops.bitwise_or(low, ops.left_shift(high, ops.filled(16, uint32)))
    return ops.bitcast(both, dtype=float32)
