"""Ops that hold graphs. Such a node has several values, and a `result` node stands for each."""

from pullback._errors import ShapeError
from pullback._graph.graph import Graph
from pullback._graph.node import op
from pullback._graph.ops.requirements import listed
from pullback._graph.types import TensorType, boolean

NO_SINGLE_VALUE = TensorType((), boolean)


@op
def call(*operands: TensorType, graph: Graph) -> TensorType:
    expected = tuple(node.type for node in graph.parameters)
    if operands != expected:
        raise ShapeError(f"The graph takes {listed(expected)}, but got {listed(operands)}.")
    return NO_SINGLE_VALUE


@op
def result(values: TensorType, *, index: int, type: TensorType) -> TensorType:
    return type
