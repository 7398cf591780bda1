"""The tape: a record of the ops that depend on some inputs, and the walk back along it."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from pullback._autodiff.rules import RULES
from pullback._autodiff.rules.table import JOINT
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node
from pullback._graph.types import is_float
from pullback._source import attributed_to
from pullback._tensor.context import context, node_of
from pullback._tensor.reduction import sum as sum_of
from pullback._tensor.shape import reshape
from pullback._tensor.tensor import Tensor, apply, apply_several, call, wrap


class _Entry(NamedTuple):
    node: Node
    inputs: tuple[Node, ...]  # A node forgets these when it is read, but its derivative needs them.
    results: Sequence[Node]


class Tape:
    def __init__(self) -> None:
        self.tracked: set[Node] = set()
        self.adopted: set[Node] = set()
        self._entries: list[_Entry] = []

    def recording(self) -> contextlib.AbstractContextManager[None]:
        return context.changed(tapes=(*context.tapes, self))

    def watch(self, tensor: Tensor) -> Node:
        """Return a fresh node with the tensor's value, which no other use of it is mistaken for."""
        node = apply(ops.identity, tensor)._node
        self.tracked.add(node)
        return node

    def adopt(self, node: Node) -> None:
        """Track a parameter that was created while this tape was recording."""
        if node not in self.tracked:
            self.tracked.add(node)
            self.adopted.add(node)

    def record(self, node: Node, results: Sequence[Node]) -> None:
        if not self.tracked.isdisjoint(node.inputs) and (node.op is ops.call or RULES[node.op]):
            floats = [result for result in results if is_float(result.type.dtype)]
            if floats:
                self.tracked.update(floats)
                self._entries.append(_Entry(node, node.inputs, results))

    def backward(self, seeds: Sequence[tuple[Node, Tensor]]) -> dict[Node, Tensor]:
        """Return the cotangent of each input that the seeded nodes depend on. Zeros are absent."""
        cotangents: dict[Node, Tensor] = {}

        def add(node: Node, cotangent: Tensor) -> None:
            cotangents[node] = cotangents[node] + cotangent if node in cotangents else cotangent

        for node, seed in seeds:
            if node in self.tracked:
                add(node, seed)
        with context.changed(numbers_are_constants=True):
            for entry in reversed(self._entries):
                found = [cotangents.pop(result, None) for result in entry.results]
                if any(seed is not None for seed in found):
                    wanted = [n for n, node in enumerate(entry.inputs) if node in self.tracked]
                    rule = _through_call if entry.node.op is ops.call else _through_op
                    with attributed_to(entry.node.source):
                        for position, cotangent in rule(entry, found, wanted):
                            add(entry.inputs[position], cotangent)
        return cotangents


def _through_op(entry: _Entry, seeds: list[Any], wanted: list[int]) -> list[tuple[int, Tensor]]:
    rules, attributes = RULES[entry.node.op], dict(entry.node.attributes)
    if JOINT in rules:
        results, inputs = (list(map(_unlisted, nodes)) for nodes in (entry.results, entry.inputs))
        found = rules[JOINT](seeds, results, inputs, wanted, **attributes)
        return [(n, _summed_to(found[n], inputs[n].shape)) for n in wanted if n in found]
    values = [seeds[0], *map(_unlisted, (entry.node, *entry.inputs))]
    cotangents = []
    for position in wanted:
        if None in rules:
            cotangent = rules[None](*values, **attributes, input=position)
        elif position in rules:
            cotangent = rules[position](*values, **attributes)
        else:
            continue
        cotangents.append((position, _summed_to(cotangent, entry.inputs[position].shape)))
    return cotangents


def _through_call(entry: _Entry, seeds: list[Any], wanted: list[int]) -> list[tuple[int, Tensor]]:
    """The VJP of a call is another call.

    It repeats the forward pass, and that copy goes when the two are inlined into one program.
    """
    graph: Graph = entry.node["graph"]
    seeded = tuple(position for position, seed in enumerate(seeds) if seed is not None)
    if (key := ("vjp", seeded, tuple(wanted))) not in graph.derived:
        graph.derived[key] = _vjp_graph(graph, seeded, wanted)
    backward, reached = graph.derived[key]
    operands = [node_of(_unlisted(node)) for node in entry.inputs]
    results = call(backward, operands + [node_of(seeds[position]) for position in seeded])
    return list(zip(reached, results, strict=True))


def _vjp_graph(graph: Graph, seeded: Sequence[int], wanted: list[int]) -> tuple[Graph, list[int]]:
    """Return a graph from the inputs and seeds to cotangents, and which inputs those are for."""

    def replay(node: Node, inputs: list[Any]) -> Any:
        with attributed_to(node.source):
            if node.op is ops.call:
                return call(node["graph"], [tensor._node for tensor in inputs])
            if node.op is ops.result:
                return inputs[0][node["index"]]
            return (apply_several if node.op.has_several_results else apply)(
                node.op, *inputs, **dict(node.attributes)
            )

    tape = Tape()
    with context.changed(tapes=(), trace=_Symbolic(), pending=[]):
        inputs = [ops.parameter(type=node.type) for node in graph.parameters]
        seeds = [ops.parameter(type=graph.outputs[position].type) for position in seeded]
        tape.tracked.update(inputs[position] for position in wanted)
        with tape.recording():
            outputs = graph.evaluate([wrap(node) for node in inputs], replay)
        cotangents = tape.backward(
            [(outputs[n]._node, wrap(seed)) for n, seed in zip(seeded, seeds, strict=True)]
        )
    reached = [position for position in wanted if inputs[position] in cotangents]
    results = [cotangents[inputs[position]]._node for position in reached]
    return Graph.between(inputs + seeds, results), reached


class _Symbolic:
    """Stands in for a trace while ops are applied to parameters, so that none of them is run."""

    def see(self, handle: Tensor) -> Node:
        return handle._node

    def refuse(self, reason: str) -> None:
        raise AssertionError(f"A derivative rule {reason}.")

    def from_host(self, function: Any) -> Any:
        raise AssertionError("A derivative rule runs Python at every call.")


def _unlisted(node: Node) -> Tensor:
    """Wrap a recorded node without asking the next barrier to keep its value."""
    tensor = Tensor.__new__(Tensor)
    tensor._node, tensor._frozen = node, False
    return tensor


def _summed_to(cotangent: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Undo broadcasting."""
    if cotangent.shape == shape:
        return cotangent
    aligned = (1,) * (cotangent.ndim - len(shape)) + shape
    axes = [axis for axis, size in enumerate(aligned) if size != cotangent.shape[axis]]
    return reshape(sum_of(cotangent, axis=axes) if axes else cotangent, shape)
