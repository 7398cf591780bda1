"""Graphs, and the subgraphs by which they are recognised without being built."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from pullback._graph.node import Node, op_with
from pullback._graph.types import TensorType


@op_with(takes_halves=True, is_private=True)
def parameter(*, type: TensorType) -> TensorType:
    """A value that comes from outside: an input of a graph, or data."""
    return type


def uncomputed(roots: Iterable[Node], boundary: Container[Node] = ()) -> list[Node]:
    """Return the nodes that must run to compute `roots`, in the order in which they were made."""
    found: dict[Node, None] = {}  # Unlike a set it is nearly in order, and so quick to sort.
    stack = list(roots)
    while stack:
        node = stack.pop()
        if node.value is None and node not in found and node not in boundary:
            found[node] = None
            stack += node.inputs
    return sorted(found, key=attrgetter("serial"))


class Subgraph(NamedTuple):
    """Some nodes, and what they read from outside.

    Two subgraphs have equal keys when they compute the same function of their inputs. Values and
    source lines are no part of the key.
    """

    inputs: list[Node]
    nodes: Sequence[Node]
    outputs: Sequence[Node]
    key: Hashable


def subgraph(
    nodes: Sequence[Node], outputs: Sequence[Node], first: Sequence[Node] = ()
) -> Subgraph:
    """Describe `nodes`. Its inputs are `first`, then the others in order of use."""
    inputs = list(first)
    numbers = {node: ~position for position, node in enumerate(first)}
    key: list[Any] = []
    for position, node in enumerate(nodes, 1):
        key += node.op, node.attributes, node.device
        for operand in node.inputs:
            if operand not in numbers:
                numbers[operand] = ~len(inputs)
                inputs.append(operand)
            key.append(numbers[operand])
        numbers[node] = position
    for node in outputs:
        if node not in numbers:
            numbers[node] = ~len(inputs)
            inputs.append(node)
    key.append(tuple([numbers[node] for node in outputs]))
    key += [node.type for node in inputs]
    return Subgraph(inputs, nodes, outputs, tuple(key))


class Work(NamedTuple):
    """All that some nodes need. `numbers` has each node, breadth first from the distinct outputs.

    Equal keys mean the same function of the inputs, whatever order the nodes were made in.
    """

    outputs: Sequence[Node]
    inputs: list[Node]
    numbers: dict[Node, int]
    key: Hashable


def collected(outputs: Sequence[Node]) -> Work:
    """Walk from `outputs` back to computed values. Every step that is not bound pays for this."""
    order = list(dict.fromkeys(outputs))
    numbers = dict(zip(order, range(len(order)), strict=True))
    key: list[Any] = [*map(numbers.__getitem__, outputs)]
    inputs, add, count = [], key.append, len(order)
    for node in order:
        if node.value is not None:
            inputs.append(node)
            add(node.type)
            continue
        add(node.form or (node.op, node.attributes, node.device))
        for operand in node.inputs:
            add(number := numbers.setdefault(operand, count))
            if number == count:
                order.append(operand)
                count += 1
    return Work(outputs, inputs, numbers, tuple(key))


class _Structure:
    """Stands for a subgraph's key, so that graphs hash and compare in constant time."""


_structures: weakref.WeakValueDictionary[Hashable, _Structure] = weakref.WeakValueDictionary()


class Graph:
    """A pure function from `parameters` to `outputs`. Graphs of one structure are equal."""

    def __init__(self, subgraph: Subgraph) -> None:
        self.parameters = [parameter(type=node.type) for node in subgraph.inputs]
        copies = dict(zip(subgraph.inputs, self.parameters, strict=True))
        for node in subgraph.nodes:
            copies[node] = node.with_inputs(tuple([copies[operand] for operand in node.inputs]))
        self.nodes = [copies[node] for node in subgraph.nodes]
        self.outputs = [copies[node] for node in subgraph.outputs]
        # What transformations have made of this graph. It carries this graph's source lines.
        self.derived: dict[Hashable, Any] = {}
        self._structure = _structures.setdefault(subgraph.key, _Structure())

    @staticmethod
    def between(parameters: Sequence[Node], outputs: Sequence[Node]) -> Graph:
        """Return the graph of what `outputs` need, which leaves dead code behind."""
        return Graph(subgraph(uncomputed(outputs, set(parameters)), outputs, parameters))

    def evaluate(
        self, arguments: Sequence[Any], rule: Callable[[Node, list[Any]], Any]
    ) -> list[Any]:
        """Give each node the value `rule(node, its inputs' values)`, and return the outputs'."""
        values = dict(zip(self.parameters, arguments, strict=True))
        last_reader = {operand: node for node in self.nodes for operand in node.inputs}
        for output in self.outputs:
            last_reader.pop(output, None)
        for node in self.nodes:
            values[node] = rule(node, [values[operand] for operand in node.inputs])
            for operand in node.inputs:
                if last_reader.get(operand) is node:
                    values.pop(operand, None)
        return [values[node] for node in self.outputs]

    def rewrite(self, rule: Callable[[Node, list[Any]], Any]) -> Graph:
        """Return the graph with each node replaced by `rule(node, its replaced inputs)`."""
        return Graph.between(self.parameters, self.evaluate(self.parameters, rule))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self._structure is other._structure

    def __hash__(self) -> int:
        return id(self._structure)

    def __repr__(self) -> str:
        return f"<graph of {len(self.nodes)} nodes>"

    def __str__(self) -> str:
        names = {node: f"v{number}" for number, node in enumerate(self.parameters + self.nodes)}
        lines = [f"graph({', '.join(f'{names[node]}: {node.type}' for node in self.parameters)}):"]
        for node in self.nodes:
            arguments = [names[operand] for operand in node.inputs]
            arguments += [f"{name}={value!r}" for name, value in node.attributes]
            lines.append(f"  {names[node]}: {node.type} = {node.op.name}({', '.join(arguments)})")
        return "\n".join([*lines, f"  return {', '.join(names[node] for node in self.outputs)}"])
