"""A program: a pure graph, with a name for everything that it reads and writes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from pullback._base.errors import DtypeError, ShapeError
from pullback._base.source import Source
from pullback._base.system import machine
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node, next_serial
from pullback._graph.passes import with_bodies
from pullback._graph.sizes import hint_of
from pullback._graph.types import TensorType, is_inexact
from pullback._runtime.context import context, node_of
from pullback._tensor import generator, printing
from pullback._tensor.applying import call
from pullback._tensor.creation import asarray
from pullback._tensor.tensor import Tensor
from pullback.graph._forms import Form
from pullback.graph._resizing import bound, resized
from pullback.graph._sizes import CheckedValues, Condition, FreeSizes

# A graph uses the generator and the print token of whoever runs it, as the traced function did.
RANDOM = ("pb.random.key", "pb.random.draws")
AMBIENT = (*RANDOM, "pb.print.turn")
_MOST_SIZES = 256  # For which a program keeps a body.


class Program:
    """`reads` names the body's parameters: inputs, weights and the caller's ambient state.

    The body's outputs are the `outputs`, and then the new values of those reads that it `changes`.
    If it has free `sizes`, each free axis of an input is one of their variables.
    """

    def __init__(
        self,
        body: Graph,
        reads: Iterable[str],
        changes: Iterable[str],
        arguments: Form,
        result: Form,
        sizes: FreeSizes | None = None,
    ) -> None:
        self.body, self.reads, self.changes = body, tuple(reads), tuple(changes)
        self.arguments, self.result, self.sizes = arguments, result, sizes
        self.inputs, self.outputs = tuple(arguments.names()), tuple(result.names())
        others = {*self.inputs, *AMBIENT}
        self.weights = tuple(name for name in self.reads if name not in others)
        self.types = dict(zip(self.reads, (node.type for node in body.parameters), strict=True))

    @property
    def conditions(self) -> list[Condition]:
        return [] if self.sizes is None else list(self.sizes.kept.values())

    @staticmethod
    def between(
        reads: Mapping[str, Node],
        outputs: Mapping[str, Node],
        changes: Mapping[str, Node],
        arguments: Form,
        result: Form,
        sizes: FreeSizes | None = None,
    ) -> "Program":
        """Return the program of these nodes, without the weights that it has no use for."""
        roots = [outputs[name] for name in result.names()] + list(changes.values())
        body = Graph.between(list(reads.values()), roots)
        assert len(body.parameters) == len(reads), "Every value from outside has a name."
        used = {operand for node in body.nodes for operand in node.inputs} | set(body.outputs)
        wanted = {*arguments.names(), *changes}
        kept = {
            name: node
            for name, node in zip(reads, body.parameters, strict=True)
            if node in used or name in wanted
        }
        body = Graph.between(list(kept.values()), body.outputs)
        return Program(body, kept, changes, arguments, result, sizes)

    def named(self, values: Sequence[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Sort what stands for the body's outputs into the outputs and the changes."""
        count = len(self.outputs)
        return (
            dict(zip(self.outputs, values[:count], strict=True)),
            dict(zip(self.changes, values[count:], strict=True)),
        )

    def apply(self, values: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Add one call to the pending work. Return its outputs, and the changes to be made."""
        given = {name: _converted(name, values[name], type) for name, type in self.types.items()}
        body = self.body if self.sizes is None else self._body_for(given, self.sizes)
        for (name, x), parameter in zip(given.items(), body.parameters, strict=True):
            if x.shape != parameter.shape:
                raise ShapeError(
                    f"This graph needs {name!r} of shape {parameter.shape}, but got {x.shape}.",
                    hint="To let an axis of an input have any size, mark it in the example with "
                    "pb.graph.free.",
                )
        if "largest" not in body.derived:
            sizes = (hint_of(node.type.nbytes) for node in every_node(body))
            body.derived["largest"] = max(sizes, default=0)
        machine.require_memory(body.derived["largest"], "A value of this graph")
        results = call(body, list(map(node_of, given.values())))
        context.compiled_until = next_serial()
        return self.named(results)

    def _body_for(self, given: Mapping[str, Tensor], sizes: FreeSizes) -> Graph:
        expected = {name: self.types[name].shape for name in self.inputs}
        numbers = tuple(bound(sizes, expected, {name: given[name].shape for name in expected}))
        bodies: dict[Any, Graph] = self.body.derived.setdefault("resized", {})
        if (body := bodies.get(numbers)) is None:
            sizes.require_met(values := CheckedValues(sizes, list(numbers)))
            if len(bodies) >= _MOST_SIZES:
                bodies.clear()
            body = bodies[numbers] = resized(self.body, values)
        return body

    def _guarded(self) -> dict[str, Any]:
        """A program never changes, and no other has its body."""
        return {"body": self.body}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def ambient_state() -> dict[str, Tensor]:
    current = generator.current.generator
    return dict(zip(AMBIENT, (current.key, current.draws, printing.token), strict=True))


def _converted(name: str, value: Any, type: TensorType) -> Tensor:
    if isinstance(value, Tensor) and value.dtype == type.dtype:
        return value
    try:
        tensor = asarray(value)
        is_python = not hasattr(value, "dtype")  # Its numbers are checked one by one.
        fits = is_inexact(type.dtype) or np.can_cast(tensor.dtype, type.dtype)
        if not (fits or (is_python and tensor.dtype.kind == "i" and type.dtype.kind in "iu")):
            raise DtypeError(f"{tensor.dtype} does not fit {type.dtype}.")
        return asarray(value, dtype=type.dtype)
    except DtypeError as error:
        raise DtypeError(f"This graph needs {name!r} as {type}. {error.args[0]}") from None


def source_at(file: str, line: int, module_path: str) -> Source:
    """Return a source for a line whose code this process does not have."""
    return Source(
        source_at.__code__.replace(co_filename=file, co_firstlineno=line), -1, module_path
    )


def operations(graph: Graph) -> list[Node]:
    """Return the nodes that are printed and saved. One with several results implies them."""
    return [node for node in graph.nodes if node.op is not ops.result]


def numbered(graph: Graph) -> dict[Node, int]:
    """Number the values, from the parameters on. A node with several has that of its first."""
    numbers = {node: number for number, node in enumerate(graph.parameters)}
    count = len(numbers)
    for node in graph.nodes:
        if node.op is ops.result:
            numbers[node] = numbers[node.inputs[0]] + node["index"]
        else:
            numbers[node] = count
            count += len(node.result_types)
    return numbers


def every_node(graph: Graph) -> Iterator[Node]:
    """Yield the nodes of a graph and of those within it. A shared body is visited once."""
    waiting, seen = [graph], {id(graph)}
    while waiting:
        for node in waiting.pop().nodes:
            yield node
            for body in ops.bodies(node).values():
                if id(body) not in seen:
                    seen.add(id(body))
                    waiting.append(body)


def edited(graph: Graph, edit: Callable[[Node], None], done: dict[int, Graph]) -> Graph:
    """Return a copy, with `edit` applied to the copy of each node at any depth."""

    def copy(node: Node, inputs: list[Node]) -> Node:
        node = with_bodies(node, inputs, lambda body: edited(body, edit, done))
        edit(node)
        return node

    if id(graph) not in done:
        done[id(graph)] = graph.rewrite(copy)
    return done[id(graph)]
