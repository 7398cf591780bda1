"""Whether a graph is worth compiling."""

import math

from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node

# Compiling pays when NumPy would touch this many elements, plus so many for each node.
_HEAVY, _HEAVY_PER_NODE = 2**22, 2**13


def is_heavy(graph: Graph) -> bool:
    return sum(node.type.size for node in graph.parameters) + _gain(graph) > _HEAVY


def _gain(graph: Graph) -> float:
    elements = 0.0
    for node in graph.nodes:
        if node.op is ops.call:
            elements += _gain(node["graph"])
        elif node.op.has_several_results and ops.bodies(node):
            return math.inf
        elif node.op is not ops.result or node.inputs[0].op is not ops.call:
            elements += node.type.size + _multiplications(node) // 8 - _HEAVY_PER_NODE
    return elements


def _multiplications(node: Node) -> int:
    if node.op is ops.matmul:
        return node.type.size * node.inputs[0].shape[-1]
    if node.op is ops.convolution:
        return node.type.size * math.prod(node.inputs[1].shape[:-1])
    return 0
