"""The tracer, which turns what a Python function does to tensors into a graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pullback._base.errors import TracingError
from pullback._base.source import Source, here
from pullback._graph import ops
from pullback._graph.graph import Graph, subgraph, uncomputed
from pullback._graph.node import Node, next_serial
from pullback._graph.types import TensorType
from pullback._runtime.context import context, node_of
from pullback._runtime.pending import escaped
from pullback._tensor.applying import wrap
from pullback._tensor.leaves import leaves
from pullback._tensor.tensor import Tensor
from pullback._tensor.weak import Unrounded


class Refusal(NamedTuple):
    """Why a graph does not stand for its function: the function `reason`, at `source`."""

    reason: str
    source: Source


class Outer(NamedTuple):
    """A tensor from outside a trace, its node then, and the node that the trace sees instead."""

    tensor: Tensor
    before: Node
    placeholder: Node


class Tracer:
    """Runs functions, and sees each outer tensor through a placeholder: the edge of the graph.

    A symbolic tracer's placeholders have no values, so its ops are only recorded. A concrete one's
    are identities, so its ops are ordinary pending work, which outer tapes record.

    What no graph can hold, such as reading a value, is an error that names `subject`. Without a
    subject it is only noted as the `refusal`, and the function goes on.
    """

    def __init__(self, subject: str = "", *, is_concrete: bool = False) -> None:
        self.subject, self.is_concrete = subject, is_concrete
        self.start = next_serial()
        self.outer: dict[int, Outer] = {}  # By the tensor's id.
        self.hosts: list[tuple[Callable[[], Tensor], Tensor]] = []  # Each call of `from_host`.
        self.refusal: Refusal | None = None
        self.has_changed: Callable[[], bool] = lambda: False  # Any Python state, since the start.
        self._outside: dict[str, Any] = {
            name: getattr(context, name) for name in ("trace", "tapes", "pending", "journal")
        }

    def run(self, function: Callable[[], Any]) -> tuple[Any, dict[Tensor, Node]]:
        """Return the result and the `writes`. Only a concrete tracer leaves those made."""
        if self.is_concrete:
            with context.changed(trace=self):
                return function(), self.writes()
        try:
            with context.changed(trace=self, tapes=(self,), pending=[], journal=[], eager=False):
                return function(), self.writes()
        finally:
            self.undo()

    def writes(self) -> dict[Tensor, Node]:
        """Return the new node of each outer tensor that has been changed in place."""
        return {x: x._node for x, *before in self.outer.values() if x._node not in before}

    def undo(self) -> None:
        for tensor, before, _ in self.outer.values():
            tensor._node = before

    def graphs(
        self, first: Sequence[Node], *outputs: Sequence[Node]
    ) -> tuple[list[Graph], list[Tensor]]:
        """Return a graph for each list of outputs, and the outer tensors and constants they read.

        All take the parameters `first`, and then one for each of those.
        """
        owners = {placeholder: tensor for tensor, _, placeholder in self.outer.values()}
        everything = [node for each in outputs for node in each]
        nodes = uncomputed(everything, {*first, *owners})
        if any(node.op is ops.parameter for node in nodes):
            raise escaped()
        inputs = subgraph(nodes, everything, first).inputs
        tensors = [owners[x] if x in owners else wrap(x) for x in inputs[len(first) :]]
        return [Graph.between(inputs, each) for each in outputs], tensors

    def see(self, tensor: Tensor) -> Node:
        node = tensor._node
        if (outer := self.outer.get(id(tensor))) is None:
            return node if node.serial > self.start else self._enter(tensor)
        return outer.placeholder if node is outer.before else node

    def refuse(self, reason: str) -> None:
        if not self.subject:
            self.refusal = self.refusal or Refusal(reason, here())
        elif self.is_concrete:
            raise TracingError(
                f"{self.subject} {reason}, which a graph cannot hold.",
                hint="Branch and loop with pb.cond, pb.while_loop and pb.scan. Every number among "
                "the examples is a tensor here: fix one with a lambda.",
            )
        else:
            raise TracingError(
                f"{self.subject} {reason}, but it is traced once, without values.",
                hint="Branch with pb.where or pb.cond, print with pb.print, or return the tensor "
                "and read it outside. Under pb.eager() it runs as plain Python.",
            )

    def from_host(self, function: Callable[[], Tensor], reads_state: bool) -> Tensor:
        # A concrete trace's own ops are out of sight, or too many pending ones would be run.
        outside = {"trace": None, "pending": []} if self.is_concrete else self._outside
        with context.changed(**outside):
            tensor = from_host(function, reads_state)
            # A replay calls it first, so it must have seen nothing that the call has changed.
            has_seen = (reads_state and self.is_concrete and not self.subject) and (
                any(x.value is not None for x in self.writes().values()) or self.has_changed()
            )
        if has_seen:
            self.refuse("changes what a schedule or a group of settings may read")
        self.hosts.append((function, tensor))
        self._enter(tensor)
        return tensor

    def _enter(self, tensor: Tensor) -> Node:
        if self.is_concrete:
            if type(tensor) is Unrounded and not self.subject:  # No guard looks inside a tensor.
                self.refuse("uses a Python float that a transform has made a tensor")
            placeholder = ops.identity(tensor._node)
            for tape in context.tapes:
                tape.record(placeholder, [placeholder])
        else:
            placeholder = ops.parameter(type=tensor._node.type)
        self.outer[id(tensor)] = Outer(tensor, tensor._node, placeholder)
        return placeholder

    # A symbolic tracer stands in for the outer tapes, which see only the op that holds its graph.

    def record(self, node: Node, results: Sequence[Node]) -> None:
        pass

    def adopt(self, node: Node) -> None:
        for tape in self._outside["tapes"] if node.value is not None else ():
            tape.adopt(node)


def from_host(function: Callable[[], Tensor], reads_state: bool = False) -> Tensor:
    """Return `function()`. Inside a compiled function it is not traced, but run at every call.

    Say that it `reads_state` if it reads anything that the user's code can change.
    """
    trace = context.trace
    tensor: Tensor = function() if trace is None else trace.from_host(function, reads_state)
    return tensor


def is_symbolic() -> bool:
    """Whether tensors have no values here."""
    return isinstance(context.trace, Tracer) and not context.trace.is_concrete


def symbol(type: TensorType) -> Tensor:
    """Return a tensor that stands for a parameter. Make it after the `Tracer` that is to see it."""
    tensor = Tensor.__new__(Tensor)
    tensor._node, tensor._frozen = ops.parameter(type=type), False
    return tensor


class Capture(NamedTuple):
    """A traced function.

    The graph takes the arguments and then `inputs`. It gives the tensors of `result`, in the order
    of `leaves`, and then a new value for each of `writes`.
    """

    graph: Graph
    inputs: list[Tensor]
    writes: list[Tensor]
    result: Any


def capture(function: Callable[..., Any], arguments: Sequence[Tensor], subject: str) -> Capture:
    """Trace `function(*arguments)` without values. Of the arguments only the types count."""
    tracer = Tracer(subject)
    symbols = [symbol(x._node.type) for x in arguments]
    parameters = [x._node for x in symbols]

    def run() -> tuple[Any, list[Node]]:
        result = function(*symbols)
        return result, list(map(node_of, leaves(result).values()))

    (result, outputs), writes = tracer.run(run)
    (graph,), inputs = tracer.graphs(parameters, [*outputs, *writes.values()])
    return Capture(graph, inputs, list(writes), result)
