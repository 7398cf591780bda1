"""Ops that hold graphs, and one that can fail a program.

A node that holds a graph has several values, and a `result` node stands for each.
"""

from pullback._errors import ShapeError
from pullback._graph.graph import Graph
from pullback._graph.node import Node, op, op_with_several_results
from pullback._graph.ops.requirements import FLOATS, listed, require_dtype
from pullback._graph.types import TensorType


@op_with_several_results
def call(*operands: TensorType, graph: Graph) -> tuple[TensorType, ...]:
    expected = tuple(node.type for node in graph.parameters)
    if operands != expected:
        raise ShapeError(f"The graph takes {listed(expected)}, but got {listed(operands)}.")
    return tuple(node.type for node in graph.outputs)


@op
def result(values: TensorType, *, index: int, type: TensorType) -> TensorType:
    return type


def results(node: Node) -> list[Node]:
    """Return a node for each value of an op that has several."""
    return [result(node, index=index, type=type) for index, type in enumerate(node.result_types)]


@op
def checked_finite(x: TensorType, *, noun: str) -> TensorType:
    """`x` itself. The program in which it is NaN or infinite fails. No back end meets this op."""
    require_dtype("checked_finite", FLOATS, x)
    return x
