"""Ops that hold graphs, and one that can fail a program.

A node that holds a graph has several values, and a `result` node stands for each.
"""

from pullback._errors import ShapeError
from pullback._graph.graph import Graph
from pullback._graph.node import op
from pullback._graph.ops.requirements import FLOATS, listed, require_dtype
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


@op
def checked_finite(x: TensorType, *, noun: str) -> TensorType:
    """`x` itself. The program in which it is NaN or infinite fails. No back end meets this op."""
    require_dtype("checked_finite", FLOATS, x)
    return x
