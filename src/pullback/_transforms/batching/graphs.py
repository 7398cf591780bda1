"""Rewriting the graph of one member of a batch into that of all of them.

A value is either shared by the members, or batched: it then has one more axis, which is the first.
A rule is `rule(size, *inputs, **attributes)`, and is asked only if some input is batched. It gives
a batched node, or a `Value`, or a list of those for an op with several results. If it gives None,
or the op has no rule, the op runs in a `scan` over the members.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node, RuleTable, derived_from
from pullback._graph.passes import selecting
from pullback._graph.types import Shape, TensorType

RULES = RuleTable()
Flags = tuple[bool, ...]


class Value(NamedTuple):
    node: Node
    is_batched: bool

    @property
    def shape(self) -> Shape:
        """The shape that one member sees."""
        return self.node.shape[self.is_batched :]

    def whole(self, size: int) -> Node:
        """Return it with the batch axis, repeated if it is shared."""
        return self.node if self.is_batched else ops.broadcast(self.node, shape=(size, *self.shape))

    def aligned(self, rank: int) -> Node:
        """Return it so that it broadcasts with a batch whose members have so many axes."""
        if not self.is_batched or len(self.shape) == rank:
            return self.node
        ones = (1,) * (rank - len(self.shape))
        return ops.reshape(self.node, shape=(self.node.shape[0], *ones, *self.shape))


class Batched(NamedTuple):
    """A graph of a whole batch, and which of its outputs are batched."""

    graph: Graph
    flags: Flags

    def having(self, flags: Sequence[bool], size: int) -> Graph:
        """Return the graph with these outputs batched too."""
        outputs = [
            Value(node, has).whole(size) if wanted else node
            for node, has, wanted in zip(self.graph.outputs, self.flags, flags, strict=True)
        ]
        return Graph.between(self.graph.parameters, outputs)


def batched(graph: Graph, size: int, flags: Sequence[bool]) -> Batched:
    """Return the graph for `size` members. `flags` says which of its parameters are batched."""
    if (key := ("vmap", size, tuple(flags))) not in graph.derived:
        inputs = [
            Value(ops.parameter(type=stacked(node.type, size) if flag else node.type), flag)
            for node, flag in zip(graph.parameters, flags, strict=True)
        ]
        outputs = applied(graph, size, inputs)
        whole = Graph.between(nodes_of(inputs), nodes_of(outputs))
        graph.derived[key] = Batched(whole, flags_of(outputs))
    found: Batched = graph.derived[key]
    return found


def applied(graph: Graph, size: int, inputs: Sequence[Value]) -> list[Value]:
    """Make the nodes of a graph on these inputs."""

    @selecting
    def rule(node: Node, inputs: list[Value]) -> Value | list[Value]:
        found: Any
        with derived_from(node):
            if not any(flags_of(inputs)):
                found = [Value(x, False) for x in _values(node.with_inputs(nodes_of(inputs)))]
            elif size == 0:
                found = [ops.filled(0, x.dtype, (0, *x.shape)) for x in node.result_types]
            elif node.op in RULES:
                found = RULES[node.op](size, *inputs, **dict(node.attributes))
            else:
                found = None
            if found is None:
                found = _member_by_member(node, size, inputs)
        values = [
            x if isinstance(x, Value) else Value(x, True)
            for x in (found if isinstance(found, list) else [found])
        ]
        return values if node.op.has_several_results else values[0]

    return graph.evaluate(inputs, rule)


def _member_by_member(node: Node, size: int, inputs: Sequence[Value]) -> list[Node]:
    parameters = [ops.parameter(type=x.type) for x in node.inputs]
    order = sorted(range(len(inputs)), key=lambda n: not inputs[n].is_batched)
    outputs = _values(node.with_inputs(tuple(parameters)))
    loop = ops.scan(
        *(inputs[n].node for n in order),
        body=Graph.between([parameters[n] for n in order], outputs),
        carries=0,
        sliced=sum(flags_of(inputs)),
        length=size,
        reverse=False,
    )
    return ops.results(loop)


def _values(node: Node) -> list[Node]:
    return ops.results(node) if node.op.has_several_results else [node]


def results(node: Node, flags: Sequence[bool]) -> list[Value]:
    return [Value(*pair) for pair in zip(ops.results(node), flags, strict=True)]


def nodes_of(values: Sequence[Value]) -> tuple[Node, ...]:
    return tuple([x.node for x in values])


def flags_of(values: Sequence[Value]) -> Flags:
    return tuple([x.is_batched for x in values])


def stacked(type: TensorType, size: int) -> TensorType:
    return TensorType((size, *type.shape), type.dtype)


def moved(x: Node, source: int, destination: int) -> Node:
    """Move one axis."""
    axes = [axis for axis in range(len(x.shape)) if axis != source]
    axes.insert(destination, source)
    return x if source == destination else ops.transpose(x, axes=tuple(axes))


def merged(x: Node, axis: int = 0) -> Node:
    """Make one axis of an axis and the next."""
    size = x.shape[axis] * x.shape[axis + 1]
    return ops.reshape(x, shape=(*x.shape[:axis], size, *x.shape[axis + 2 :]))


def split(x: Node, first: int, axis: int = 0) -> Node:
    """Undo `merged`, given the size of the first of the two axes."""
    sizes = first, x.shape[axis] // first
    return ops.reshape(x, shape=(*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))
