"""The meaning of float16 and bfloat16: each op computes in float32, and rounds its result once.

A back end therefore only has to move 16-bit floats, and to convert them to and from float32.
"""

from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node, derived_from
from pullback._graph.passes import selecting
from pullback._graph.types import HALVES, Dtype, float32


def computes_in_float32(node: Node) -> bool:
    """Whether this node's half-precision inputs are widened before its op sees them."""
    return any(x.dtype in HALVES for x in node.inputs) and not node.op.takes_halves


def widened(graph: Graph) -> Graph:
    """Write the conversions out. Graphs that nodes hold are left as they are."""

    @selecting
    def rule(node: Node, inputs: list[Node]) -> Node | list[Node]:
        with derived_from(node):
            if node.op is ops.convert:
                return _converted(inputs[0], node.dtype)
            if not computes_in_float32(node):
                return node.with_inputs(tuple(inputs))
            wide = [_converted(x, float32) if x.dtype in HALVES else x for x in inputs]
            value = node.op(*wide, **dict(node.attributes))
            if not node.op.has_several_results:
                return _converted(value, node.dtype)
            pairs = zip(ops.results(value), node.result_types, strict=True)
            return [_converted(result, type.dtype) for result, type in pairs]

    has_halves = any(node.dtype in HALVES for node in (*graph.parameters, *graph.nodes))
    return graph.rewrite(rule) if has_halves else graph


def _converted(x: Node, dtype: Dtype) -> Node:
    if x.dtype == dtype:
        return x
    if float32 not in (x.dtype, dtype) and (x.dtype in HALVES or dtype in HALVES):
        x = ops.convert(x, dtype=float32)
    return ops.convert(x, dtype=dtype)
