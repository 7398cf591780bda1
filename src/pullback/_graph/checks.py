"""Checks of indices and of finite values.

A program never stops at a bad value. It clamps an index, and also returns the lowest and the
highest reading of each check. If one is out of range, the caller throws the results away.
"""

from collections.abc import Iterator, Sequence

from pullback._errors import IndexRangeError, NotFiniteError, PullbackError
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node
from pullback._graph.passes import inlining
from pullback._graph.types import int64


def checks_in(nodes: Sequence[Node]) -> Iterator[tuple[Node, Node]]:
    """Yield each check, with the one of `nodes` that is it or calls it."""
    for node in nodes:
        if node.op is ops.call:
            yield from ((check, node) for check, _ in checks_in(node["graph"].nodes))
        elif _is_check(node):
            yield node, node


def inline_with_checks(graph: Graph) -> Graph:
    """Inline every call, and add two outputs for each check, in the order of `checks_in`."""
    bounds: list[Node] = []

    def copy(node: Node, inputs: list[Node]) -> Node:
        if _is_check(node):
            readings, axes = _readings(node, inputs[0]), tuple(range(len(node.shape)))
            bounds.extend([ops.min(readings, axes=axes), ops.max(readings, axes=axes)])
        return inputs[0] if node.op is ops.checked_finite else node.with_inputs(tuple(inputs))

    outputs = graph.evaluate(graph.parameters, inlining(copy))
    return Graph.between(graph.parameters, outputs + bounds)


def valid_range(check: Node) -> range:
    if check.op is ops.checked_finite:
        return range(1)
    return range(-check["size"] if check["noun"] == "index" else 0, check["size"])


def failure(check: Node, index: int) -> PullbackError:
    if check.op is ops.checked_finite:
        return NotFiniteError(f"The {check['noun']} is NaN or infinite.", source=check.source)
    allowed = valid_range(check)
    return IndexRangeError(
        f"{check['noun'].capitalize()} {index} is out of range: it must be from "
        f"{allowed.start} to {allowed.stop - 1}.",
        source=check.source,
    )


def _is_check(node: Node) -> bool:
    return node.op in (ops.checked_index, ops.checked_finite) and node.type.size > 0


def _readings(check: Node, x: Node) -> Node:
    """Return the indices themselves, or 1 where a value is not finite and 0 elsewhere."""
    if check.op is ops.checked_index:
        return x
    return ops.convert(ops.not_equal(ops.subtract(x, x), ops.filled(0, x.dtype)), dtype=int64)
