"""Tracing Python functions into the graphs that other ops hold.

Unlike a compiled function, a body runs on symbolic tensors, which have no values.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pullback._base import trees
from pullback._base.errors import TracingError
from pullback._capture.recording import from_host
from pullback._capture.survey import Survey
from pullback._graph import ops
from pullback._graph.graph import Graph, outline, uncomputed
from pullback._graph.node import Node, Op, derived_from, next_serial
from pullback._graph.passes import selecting
from pullback._graph.types import TensorType
from pullback._runtime.context import context, node_of, rebind
from pullback._runtime.pending import escaped
from pullback._tensor.applying import apply, apply_several, wrap
from pullback._tensor.leaves import leaves
from pullback._tensor.tensor import Tensor


class Tracer:
    """Runs functions whose ops are only recorded. `subject` names them in errors.

    Each tensor from outside is seen through a parameter of its own, and keeps its value.
    """

    def __init__(self, subject: str) -> None:
        self.subject = subject
        self.start = next_serial()
        self._outer = {
            "trace": context.trace,
            "tapes": context.tapes,
            "pending": context.pending,
            "journal": context.journal,
        }
        self._tapes = context.tapes
        self._seen: dict[int, tuple[Tensor, Node, Node]] = {}

    def run(self, function: Callable[[], Any]) -> tuple[Any, dict[Tensor, Node]]:
        """Return the result, and the new node of each outer tensor that it changed in place."""
        try:
            with context.changed(trace=self, tapes=(self,), pending=[], journal=[], eager=False):
                result = function()
            seen = self._seen.values()
            return result, {x: x._node for x, *before in seen if x._node not in before}
        finally:
            for tensor, original, _ in self._seen.values():
                tensor._node = original

    def graphs(
        self, first: Sequence[Node], *outputs: Sequence[Node]
    ) -> tuple[list[Graph], list[Tensor]]:
        """Return a graph for each list of outputs, and the tensors from outside that any reads.

        All take the parameters `first`, and then one for each of those tensors.
        """
        owners = {parameter: tensor for tensor, _, parameter in self._seen.values()}
        everything = [node for each in outputs for node in each]
        nodes = uncomputed(everything, {*first, *owners})
        if any(node.op is ops.parameter for node in nodes):
            raise escaped()
        inputs = outline(nodes, everything, first).inputs
        captured = [owners[x] if x in owners else wrap(x) for x in inputs[len(first) :]]
        return [Graph.between(inputs, each) for each in outputs], captured

    def see(self, tensor: Tensor) -> Node:
        node = tensor._node
        if id(tensor) not in self._seen:
            if node.serial > self.start:
                return node
            self._seen[id(tensor)] = tensor, node, ops.parameter(type=node.type)
        _, original, parameter = self._seen[id(tensor)]
        return parameter if node is original else node

    def before(self, tensor: Tensor) -> Node:
        """Return the parameter for the value that an outer tensor has when the body starts."""
        return self._seen[id(tensor)][2]

    def refuse(self, reason: str) -> None:
        raise TracingError(
            f"{self.subject} {reason}, but it is traced once, without values.",
            hint="Branch with pb.where or pb.cond, or return the tensor and read it outside. "
            "Under pb.eager() it runs as plain Python.",
        )

    def from_host(self, function: Callable[[], Tensor]) -> Tensor:
        with context.changed(**self._outer):
            tensor = from_host(function)
        self._seen[id(tensor)] = tensor, tensor._node, ops.parameter(type=tensor._node.type)
        return tensor

    # It stands in for the outer tapes, which see only the op that holds the body.

    def record(self, node: Node, results: Sequence[Node]) -> None:
        pass

    def adopt(self, node: Node) -> None:
        for tape in self._tapes if node.value is not None else ():
            tape.adopt(node)


def symbol(type: TensorType) -> Tensor:
    """Return a tensor that stands for a parameter. Make it after the `Tracer` that is to see it."""
    tensor = Tensor.__new__(Tensor)
    tensor._node, tensor._frozen = ops.parameter(type=type), False
    return tensor


class Body(NamedTuple):
    """A traced function.

    The graph takes the arguments and then `captured`. It gives the tensors of `result`, in the
    order of `leaves`, and then a new value for each of `changed`.
    """

    graph: Graph
    captured: list[Tensor]
    result: Any
    changed: list[Tensor]


def trace_body(
    function: Callable[..., Any], arguments: Sequence[Tensor], subject: str = "This function"
) -> Body:
    """Trace `function(*arguments)`. Of the arguments only the types count."""
    tracer = Tracer(subject)
    symbols = [symbol(x._node.type) for x in arguments]
    parameters, outputs = [x._node for x in symbols], list[Node]()

    def run() -> Any:
        result = function(*symbols)
        outputs.extend(map(node_of, leaves(result).values()))
        return result

    result, changes = tracer.run(run)
    (graph,), captured = tracer.graphs(parameters, [*outputs, *changes.values()])
    return Body(graph, captured, result, list(changes))


def as_one_op(op: Op, function: Callable[[], Any], subject: str, **attributes: Any) -> Any:
    """Return `function()`, with all of its ops in the `graph` of one."""
    if context.eager:
        return function()
    tracer = Tracer(subject)
    result, changes = tracer.run(function)
    # Whatever it made and kept, such as a module's last output, is a result too.
    kept = Survey({"function": function, "result": result}, set()).tensors
    made = [x for x in kept if x._node.serial > tracer.start and x._node.value is None]
    if not made and not changes:
        return result
    (graph,), operands = tracer.graphs([], [*(x._node for x in made), *changes.values()])
    values = apply_several(op, *operands, graph=graph, **attributes)
    for tensor, value in zip(made, values, strict=False):
        tensor._node = value._node
        context.pending.append(weakref.ref(tensor))
    for tensor, value in zip(changes, values[len(made) :], strict=True):
        rebind(tensor, value._node)
    return result


def labelled(name: str, function: Callable[..., Any], *tensors: Tensor, **details: Any) -> Any:
    """Return `function(*tensors)` as a call that says what it is, for formats that have that op.

    The call's first operands are `tensors`, and its results are those of `function` in the order
    of `leaves`. The function may change nothing.
    """
    if context.eager:
        return function(*tensors)
    body = trace_body(function, tensors, name)
    assert not body.changed
    label = name, tuple(sorted(details.items()))
    values = apply_several(ops.call, *tensors, *body.captured, graph=body.graph, label=label)
    replacements = dict(zip(map(id, leaves(body.result).values()), values, strict=True))
    return trees.transform(body.result, lambda leaf: leaf, replacements)


def replay(
    graph: Graph, arguments: Sequence[Tensor], values: dict[Node, Any] | None = None
) -> list[Tensor]:
    """Apply a graph's ops to tensors. `values` is filled with what each node became."""

    @selecting
    def rule(node: Node, inputs: list[Tensor]) -> Any:
        with derived_from(node):
            attributes = dict(node.attributes)
            value = (apply_several if node.op.has_several_results else apply)(
                node.op, *inputs, **attributes
            )
        return value

    def recorded(node: Node, inputs: list[Tensor]) -> Any:
        value = rule(node, inputs)
        if values is not None:
            values[node] = value
        return value

    return graph.evaluate(arguments, recorded)
