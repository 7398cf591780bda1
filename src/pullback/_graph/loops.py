"""Rewrites of branches and loops that change which values they take and give."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from pullback._graph import ops
from pullback._graph.graph import Graph, uncomputed
from pullback._graph.node import Node, derived_from

CONTROL = {ops.cond, ops.scan, ops.while_loop}


def carry_count(node: Node) -> int:
    if node.op is ops.while_loop:
        return len(node["body"].outputs)
    return node["carries"] if node.op is ops.scan else 0


def with_every_value_stacked(scan: Node) -> tuple[Node, list[int]]:
    """Return a scan that stacks all the values of its body, and where the old results are.

    A derivative repeats a scan to keep more of its values. In this form the two are equal, so they
    merge, and `pruned` then drops what neither needs.
    """
    body, carries = scan["body"], scan["carries"]
    values = [x for x in body.parameters + body.nodes if not x.op.has_several_results]
    full = Graph.between(body.parameters, body.outputs[:carries] + values)
    positions = {node: position for position, node in enumerate(values, carries)}
    return (
        ops.scan(*scan.inputs, **(dict(scan.attributes) | {"body": full})),
        [*range(carries), *(positions[node] for node in body.outputs[carries:])],
    )


def pruned(graph: Graph) -> Graph:
    """Drop the results that nothing reads from branches and loops, with what only they need."""
    if not any(node.op in CONTROL for node in graph.nodes):
        return graph
    needed, read = set(graph.outputs), defaultdict[Node, set[int]](set)
    smaller: dict[Node, _Pruned] = {}
    for node in reversed(graph.nodes):
        if node not in needed:
            continue
        if node.op is ops.result:
            read[node.inputs[0]].add(node["index"])
        if node.op in CONTROL:
            smaller[node] = _Pruned(node, read[node])
            needed.update(node.inputs[position] for position in smaller[node].needed_operands)
        else:
            needed.update(node.inputs)

    def rule(node: Node, inputs: list[Any]) -> Any:
        if node not in needed:
            return None
        if node.op is ops.result and isinstance(inputs[0], dict):
            return inputs[0][node["index"]]
        return smaller[node].on(inputs) if node in smaller else node.with_inputs(tuple(inputs))

    return graph.rewrite(rule)


class _Pruned:
    """A branch or a loop that gives only the results that are `read`."""

    def __init__(self, node: Node, read: Collection[int]) -> None:
        self.node, self.carries = node, carry_count(node)
        self.sliced = range(self.carries, self.carries + dict(node.attributes).get("sliced", 0))
        bodies = ops.bodies(node)
        # Stacking the rows of an operand gives that operand.
        self.passed = {
            position: number
            for number in self.sliced
            for position in read
            if position >= self.carries
            and node["body"].outputs[position] is node["body"].parameters[number]
        }
        results = {*read, *([0] if node.op is ops.while_loop else [])} - self.passed.keys()
        while True:  # A carry that the kept results depend on is kept too.
            self.results = sorted(results)
            kept = {
                name: pruned(Graph.between(x.parameters, [x.outputs[n] for n in self.results]))
                for name, x in bodies.items()
            }
            used = {number for body in kept.values() for number in _used_parameters(body)}
            if (carried := {number for number in used if number < self.carries}) <= results:
                break
            results |= carried
        parameters = sorted(used | {number for number in results if number < self.carries})
        self.bodies = {
            name: Graph.between([body.parameters[n] for n in parameters], body.outputs)
            for name, body in kept.items()
        }
        self.operands = [0, *(n + 1 for n in parameters)] if node.op is ops.cond else parameters
        self.needed_operands = [*self.operands, *self.passed.values()]

    def on(self, inputs: Sequence[Node]) -> dict[int, Node]:
        """Return the results, by their old positions."""
        attributes = dict(self.node.attributes) | self.bodies
        if self.node.op is ops.scan:
            attributes["carries"] = sum(number < self.carries for number in self.operands)
            attributes["sliced"] = sum(number in self.sliced for number in self.operands)
        with derived_from(self.node):
            made = ops.results(self.node.op(*(inputs[n] for n in self.operands), **attributes))
        passed = {position: inputs[number] for position, number in self.passed.items()}
        return dict(zip(self.results, made, strict=True)) | passed


def _used_parameters(graph: Graph) -> list[int]:
    used = set(uncomputed(graph.outputs))
    return [number for number, node in enumerate(graph.parameters) if node in used]
