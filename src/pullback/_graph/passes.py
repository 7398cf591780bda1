"""Rewrites of whole graphs. None changes a bit of any result, and each drops dead code."""

from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any

import numpy as np

from pullback._graph import loops, ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node, Op, derived_from, new_node
from pullback._graph.sizes import span
from pullback._graph.types import Array, is_complex

# These only stand for their `graph`, so no back end meets them.
INLINED = {ops.call, ops.checkpoint, ops.custom.with_derivative}
REARRANGING = {ops.reshape, ops.transpose, ops.broadcast, ops.slice, ops.windows}


def inlining(
    make: Callable[[Node, list[Any]], Any], inlined: Container[Op] = INLINED
) -> Callable[[Node, list[Any]], Any]:
    """Extend a rule for `Graph.evaluate` so that it reaches through calls."""

    @selecting
    def rule(node: Node, inputs: list[Any]) -> Any:
        if node.op in inlined:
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


def with_bodies(node: Node, inputs: Sequence[Node], change: Callable[[Graph], Graph]) -> Node:
    """Return the same op on other inputs, with each graph that it holds changed."""
    if not node.op.has_several_results:
        return node.with_inputs(tuple(inputs))
    attributes = [(name, change(x) if isinstance(x, Graph) else x) for name, x in node.attributes]
    return new_node(node.op, tuple(inputs), tuple(attributes), node.type, node.source, node.device)


def decompose(graph: Graph, expansions: dict[Op, Callable[..., Any]]) -> Graph:
    """Replace composite ops by primitives.

    A back end's own `expansions` are tried first. One that returns None leaves its node alone.
    """

    @selecting
    def expand(node: Node, inputs: list[Node]) -> Node | list[Node]:
        expansion = expansions.get(node.op, node.op.decomposition)
        with derived_from(node):
            expanded = expansion and expansion(*inputs, **dict(node.attributes))
        if expanded is None:
            return with_bodies(node, inputs, lambda body: decompose(body, expansions))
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

    def once(node: Node) -> Node:
        return known.setdefault((node.op, node.attributes, node.inputs), node)

    @selecting
    def rule(node: Node, inputs: list[Node]) -> Node | list[Node]:
        if _does_nothing(node):
            return inputs[0]
        with derived_from(node):
            if folded := _fold(node, inputs, compute):
                return once(folded)
            node = with_bodies(node, inputs, lambda body: simplify(body, compute))
            if node.op is not ops.scan:
                return once(node)
            full, positions = loops.with_every_value_stacked(node)
            results = ops.results(once(full))
            return [once(results[position]) for position in positions]

    return loops.pruned(graph.rewrite(rule))


def _does_nothing(node: Node) -> bool:
    if node.op in (ops.reshape, ops.broadcast, ops.convert):
        return node.type == node.inputs[0].type
    if node.op is ops.slice:
        return bool(node["ranges"] == tuple(map(span, node.inputs[0].shape)))
    return node.op in (ops.identity, ops.without_derivative)


def _fold(
    node: Node, inputs: list[Node], compute: Callable[[Node, Sequence[Array]], Array]
) -> Node | None:
    if node.type.size == 0:
        return ops.filled(0, node.dtype, node.shape)
    if not inputs or any(operand.op is not ops.constant for operand in inputs):
        return None
    values = [np.frombuffer(operand["bits"], operand.dtype).reshape(()) for operand in inputs]
    if node.op in REARRANGING:
        return ops.filled(values[0], node.dtype, node.shape)
    if any(is_complex(x.dtype) for x in inputs):  # NumPy's products round in their own way.
        return None
    # Folding `exp` here would round it differently from a step that is cut before it.
    return ops.filled(compute(node, values), node.dtype, node.shape) if node.op.exact else None
