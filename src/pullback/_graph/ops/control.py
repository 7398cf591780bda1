"""Ops that hold graphs, and one that can fail a program.

A node that holds a graph has several values, and a `result` node stands for each. A graph reads
nothing but its parameters.
"""

from collections.abc import Sequence

from pullback._base.errors import ShapeError
from pullback._graph.graph import Graph
from pullback._graph.node import Node, op_with
from pullback._graph.ops.requirements import INEXACT, listed, require_dtype
from pullback._graph.types import TensorType, boolean

Types = tuple[TensorType, ...]
Label = tuple[str, tuple[tuple[str, bool | int | float | str | None], ...]]
_TRUTH = TensorType((), boolean)


def applied(graph: Graph, operands: Sequence[TensorType]) -> Types:
    """Return the types that a graph gives for these operands, which it must take."""
    _require_types("The graph takes", [node.type for node in graph.parameters], operands)
    return tuple(node.type for node in graph.outputs)


def _require_types(what: str, expected: Sequence[TensorType], got: Sequence[TensorType]) -> None:
    if tuple(expected) != tuple(got):
        raise ShapeError(f"{what} {listed(expected)}, but got {listed(got)}.")


@op_with(has_several_results=True, takes_halves=True)
def call(*operands: TensorType, graph: Graph, label: Label | None = None) -> Types:
    """`graph(*operands)`. A `label`, `(name, ((detail, value), ...))`, says what it computes."""
    return applied(graph, operands)


@op_with(has_several_results=True, takes_halves=True)
def checkpoint(*operands: TensorType, graph: Graph) -> Types:
    """A call whose VJP computes it again, instead of keeping its values."""
    return applied(graph, operands)


@op_with(has_several_results=True, takes_halves=True)
def opaque(*operands: TensorType) -> Types:
    """The operands. Nothing made from them is mistaken for, or done with, earlier work."""
    return operands


@op_with(has_several_results=True, takes_halves=True)
def cond(predicate: TensorType, *operands: TensorType, if_true: Graph, if_false: Graph) -> Types:
    """One of two graphs on the same operands."""
    _require_types("cond chooses by", [_TRUTH], [predicate])
    results = applied(if_true, operands)
    _require_types("One branch gives", results, applied(if_false, operands))
    return results


@op_with(has_several_results=True, takes_halves=True)
def scan(
    *operands: TensorType, body: Graph, carries: int, sliced: int, length: int, reverse: bool
) -> Types:
    """Runs `body` `length` times, which is at least once.

    The operands are `carries` first values, then `sliced` ones, of which each iteration sees one
    row, then constants. The body gives the next carries, then a row of each stacked result. With
    `reverse`, rows are both read and written from the last to the first.
    """
    if min(carries, sliced) < 0 or length < 1 or carries + sliced > len(operands):
        raise ShapeError(f"scan cannot run {length} times on {carries} and {sliced} operands.")
    whole = operands[carries : carries + sliced]
    if any(x.shape[:1] != (length,) for x in whole):
        raise ShapeError(f"scan needs {length} rows of each input, but got {listed(whole)}.")
    rows = [TensorType(x.shape[1:], x.dtype) for x in whole]
    results = applied(body, [*operands[:carries], *rows, *operands[carries + sliced :]])
    _require_types("The loop carries", operands[:carries], results[:carries])
    stacked = [TensorType((length, *y.shape), y.dtype) for y in results[carries:]]
    return (*results[:carries], *stacked)


@op_with(has_several_results=True, takes_halves=True)
def while_loop(*operands: TensorType, body: Graph) -> Types:
    """Runs `body` for as long as the first carry is true.

    The operands are the first values of the carries, one for each output of the body, and then
    constants. The results are the last values of the carries.
    """
    results = applied(body, operands)
    _require_types("while_loop goes on by", [_TRUTH], results[:1])
    _require_types("The loop carries", operands[: len(results)], results)
    return results


@op_with(takes_halves=True, is_private=True)
def result(values: TensorType, *, index: int, type: TensorType) -> TensorType:
    return type


def results(node: Node) -> list[Node]:
    """Return a node for each value of an op that has several."""
    return [result(node, index=index, type=type) for index, type in enumerate(node.result_types)]


def bodies(node: Node) -> dict[str, Graph]:
    """Return the graphs that a node holds, by their attributes' names."""
    return {name: value for name, value in node.attributes if isinstance(value, Graph)}


@op_with(takes_halves=True)
def checked_finite(x: TensorType, *, noun: str) -> TensorType:
    """`x` itself. The program in which it is NaN or infinite fails. No back end meets this op."""
    require_dtype("checked_finite", INEXACT, x)
    return x


@op_with(takes_halves=True)
def checked(x: TensorType, holds: TensorType, *, message: str) -> TensorType:
    """`x` itself. The program in which any of `holds` is false fails. No back end meets this op."""
    _require_types("checked takes", [TensorType(holds.shape, boolean)], [holds])
    return x
