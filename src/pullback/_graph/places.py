"""Inferring each node's device from its inputs.

A place is a device's name, or None for a value that nothing has placed. A value that is already
computed keeps its place in `device`. For any other node that is the scope it was made in.
"""

from collections.abc import Sequence
from typing import TypeAlias

from pullback._graph import ops
from pullback._graph.graph import Graph, uncomputed
from pullback._graph.loops import CONTROL
from pullback._graph.node import Node
from pullback._graph.ops import placement
from pullback._graph.passes import INLINED, with_bodies
from pullback._graph.types import is_inexact

Place: TypeAlias = str | None

HOST = "cpu"


def place_of(node: Node) -> Place:
    """Return the place of any node, computed or not."""
    nodes = uncomputed([node])
    given = {x: x.device for each in nodes for x in each.inputs if x.value is not None}
    return infer(nodes, given)[node] if nodes else node.device


def places_of_outputs(graph: Graph, given: Sequence[Place], scope: Place = None) -> list[Place]:
    places = infer(graph.nodes, dict(zip(graph.parameters, given, strict=True)), scope)
    return [places[output] for output in graph.outputs]


def with_scopes(graph: Graph, scope: Place = None) -> Graph:
    """Give the nodes of called graphs the scopes of their calls, which inlining would lose."""

    def rule(node: Node, inputs: list[Node]) -> Node:
        own = node.device or scope
        made = with_bodies(node, inputs, lambda body: with_scopes(body, own))
        made.device = own
        return made

    return graph.rewrite(rule)


def infer(
    nodes: Sequence[Node], given: dict[Node, Place], scope: Place = None
) -> dict[Node, Place]:
    """Return `given`, with the places of `nodes` added."""
    places = dict(given)
    inner: dict[Node, list[Place]] = {}
    for node in nodes:
        inputs = [places[operand] for operand in node.inputs]
        if node.op in INLINED or node.op in CONTROL:
            own, operands = node.device or scope, inputs[node.op is ops.cond :]
            bodies = [node["graph"]] if node.op in INLINED else ops.bodies(node).values()
            found = [places_of_outputs(body, operands, own) for body in bodies]
            inner[node] = [next(filter(None, each), None) for each in zip(*found, strict=True)]
        if node.op is ops.result and node.inputs[0] in inner:
            places[node] = inner[node.inputs[0]][node["index"]]
        elif node.op is placement.to_device:
            places[node] = node["device"]
        elif node.op in (placement.beside, ops.identity, ops.result):
            places[node] = inputs[-1]
        else:
            places[node] = among(node.inputs, inputs) or node.device or scope
    return places


def among(inputs: Sequence[Node], places: Sequence[Place]) -> Place:
    """Choose between the places of an op's inputs.

    Indices, masks and scalars travel first. Then the last input wins, which in `x @ weight + bias`
    takes the activations to the layer.
    """
    placed = [(node, place) for node, place in zip(inputs, places, strict=True) if place]
    placed.sort(key=lambda pair: (bool(pair[0].shape), is_inexact(pair[0].dtype)))
    return placed[-1][1] if placed else None
