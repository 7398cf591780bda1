"""Cutting a graph into stages, each of which runs on one device."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pullback._graph import ops
from pullback._graph.graph import Graph, subgraph
from pullback._graph.node import Node, new_node
from pullback._graph.ops import collective, placement
from pullback._graph.places import HOST, Place, infer

_VIEWS = {ops.reshape, ops.transpose, ops.broadcast}
_SMALL = 64
_AMONG_RANKS = " among ranks"  # After a device's name, it makes a home with stages of its own.


class Stage(NamedTuple):
    """A graph, with the numbered slots that hold its inputs and that take its outputs."""

    device: str
    graph: Graph
    reads: list[int]
    writes: list[int]
    is_collective: bool  # Whether it is nothing but reductions over the ranks, on an XLA device.


class _StageKey(NamedTuple):
    """Stages run in this order. `depth` is 0 for the last, and one less for each crossing."""

    depth: int
    is_remote: bool
    device: str

    @staticmethod
    def on(device: str, depth: int = 0) -> "_StageKey":
        return _StageKey(depth, device != HOST, device)


def settled(graph: Graph, given: Sequence[Place]) -> Graph:
    """Write each node's place into it, and drop the ops that only place."""
    places = infer(graph.nodes, dict(zip(graph.parameters, given, strict=True)))

    def rule(node: Node, inputs: list[Node]) -> Node:
        if node.op in (placement.to_device, placement.beside):
            return inputs[0]
        return new_node(
            node.op, tuple(inputs), node.attributes, node.type, node.source, places[node]
        )

    return graph.rewrite(rule)


def cut(
    graph: Graph,
    given: Sequence[Place],
    destinations: Sequence[Place],
    default: str,
    needs_host: Callable[[Node], bool],
) -> tuple[list[Stage], list[int]]:
    """Return a settled graph's stages in order, and the slots of its outputs.

    The graph's parameters have the first slots. Each node runs as late as it can.
    """
    homes = _homes(graph, default, needs_host)
    following = _following(graph, given, needs_host)
    readers: defaultdict[Node, set[_StageKey]] = defaultdict(set)
    given_by: dict[Node, _StageKey] = {}
    for node, place in zip(graph.outputs, destinations, strict=True):
        if node in homes and node not in given_by:
            given_by[node] = _StageKey.on(place if place and node in following else homes[node])
            readers[node].add(given_by[node])

    members: defaultdict[_StageKey, list[Node]] = defaultdict(list)
    results: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in reversed(graph.nodes):
        keys = readers[node]
        if node.op is ops.result:  # It goes wherever the node that it comes from goes.
            results[node.inputs[0]].append(node)
        else:
            if node not in following:
                home = homes[node]
                own = _StageKey.on(home, min(x.depth - (x.device != home) for x in keys))
                values = results.get(node, [node])
                given_by |= {x: own for x in values if x in given_by or readers[x] != {own}}
                keys = {own}
            for key in keys:
                members[key] += [*results.get(node, ()), node]
        for operand in node.inputs:
            readers[operand] |= keys

    slots = {node: slot for slot, node in enumerate([*graph.parameters, *given_by])}
    stages = []
    for key, nodes in sorted(members.items()):
        nodes.reverse()
        work = subgraph(nodes, [node for node in nodes if given_by.get(node) == key])
        reads, writes = ([slots[node] for node in each] for each in (work.inputs, work.outputs))
        device = key.device.removesuffix(_AMONG_RANKS)
        stages.append(Stage(device, Graph(work), reads, writes, device != key.device))
    return stages, [slots[node] for node in graph.outputs]


def _homes(graph: Graph, default: str, needs_host: Callable[[Node], bool]) -> dict[Node, str]:
    homes: dict[Node, str] = {}
    for node in graph.nodes:
        if node.op is ops.result:
            homes[node] = homes[node.inputs[0]]
        elif node.op is collective.all_reduce and (node.device or default) != HOST:
            homes[node] = (node.device or default) + _AMONG_RANKS
        else:
            homes[node] = HOST if needs_host(node) else node.device or default
    return homes


def _following(
    graph: Graph, given: Sequence[Place], needs_host: Callable[[Node], bool]
) -> set[Node]:
    """Return the nodes that each of their readers computes for itself.

    Views are among them, so that a value and its transpose cross as one copy. So is work on small
    unplaced inputs, such as a dropout mask that is drawn from a key.
    """
    pairs = zip(graph.parameters, given, strict=True)
    light = {node for node, place in pairs if place is None and node.type.size <= _SMALL}
    for node in graph.nodes:
        if light.issuperset(node.inputs) and not needs_host(node):
            light.add(node)
    views = {node for node in graph.nodes if node.op in _VIEWS}
    reduced = {x for node in graph.nodes if node.op is collective.all_reduce for x in node.inputs}
    return (light | views) - reduced
