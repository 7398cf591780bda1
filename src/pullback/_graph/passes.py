"""Rewrites of whole graphs. None changes a bit of any result, and each drops dead code."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node, Op
from pullback._graph.types import Array
from pullback._source import attributed_to

_REARRANGING = {ops.reshape, ops.transpose, ops.broadcast, ops.slice, ops.windows}


def inlining(make: Callable[[Node, list[Any]], Any]) -> Callable[[Node, list[Any]], Any]:
    """Extend a rule for `Graph.evaluate` so that it reaches through calls."""

    @selecting
    def rule(node: Node, inputs: list[Any]) -> Any:
        if node.op is ops.call:
            return node["graph"].evaluate(inputs, rule)
        return make(node, inputs)

    return rule


def selecting(make: Callable[[Node, list[Any]], Any]) -> Callable[[Node, list[Any]], Any]:
    """Extend a rule so that it may give a list for a node that has several results."""

    def rule(node: Node, inputs: list[Any]) -> Any:
        if node.op is ops.result and isinstance(inputs[0], list):
            return inputs[0][node["index"]]
        return make(node, inputs)

    return rule


def decompose(graph: Graph, expansions: dict[Op, Callable[..., Any]]) -> Graph:
    """Replace composite ops by primitives.

    A back end's own `expansions` are tried first. One that returns None leaves its node alone.
    """

    @selecting
    def expand(node: Node, inputs: list[Node]) -> Node | list[Node]:
        expansion = expansions.get(node.op, node.op.decomposition)
        with attributed_to(node.source):
            expanded = expansion and expansion(*inputs, **dict(node.attributes))
        if expanded is None:
            return node.with_inputs(tuple(inputs))
        distinct = list(dict.fromkeys(inputs))
        several = node.op.has_several_results
        found = Graph.between(distinct, expanded if several else [expanded]).evaluate(
            distinct, expand
        )
        return found if several else found[0]

    return graph.rewrite(expand)


def simplify(graph: Graph, compute: Callable[[Node, Sequence[Array]], Array]) -> Graph:
    """Fold constants with `compute`, drop ops that do nothing, and merge equal nodes."""
    known: dict[Hashable, Node] = {}

    def rule(node: Node, inputs: list[Node]) -> Node:
        if _does_nothing(node):
            return inputs[0]
        with attributed_to(node.source):
            node = _fold(node, inputs, compute) or node.with_inputs(tuple(inputs))
        return known.setdefault((node.op, node.attributes, node.inputs), node)

    return graph.rewrite(rule)


def _does_nothing(node: Node) -> bool:
    if node.op in (ops.reshape, ops.broadcast, ops.convert):
        return node.type == node.inputs[0].type
    if node.op is ops.slice:
        return bool(node["ranges"] == tuple(map(range, node.inputs[0].shape)))
    return node.op in (ops.identity, ops.without_derivative)


def _fold(
    node: Node, inputs: list[Node], compute: Callable[[Node, Sequence[Array]], Array]
) -> Node | None:
    if node.type.size == 0:
        return ops.filled(0, node.dtype, node.shape)
    if not inputs or any(operand.op is not ops.constant for operand in inputs):
        return None
    values = [np.frombuffer(operand["bits"], operand.dtype).reshape(()) for operand in inputs]
    if node.op in _REARRANGING:
        return ops.filled(values[0], node.dtype, node.shape)
    # Folding `exp` here would round it differently from a step that is cut before it.
    return ops.filled(compute(node, values), node.dtype, node.shape) if node.op.exact else None
