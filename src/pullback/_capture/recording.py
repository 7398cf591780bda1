"""The recording of a proved call, and its replay."""

from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from pullback._backends import devices
from pullback._backends.buffer import Value
from pullback._base.source import Source
from pullback._capture.code import declares
from pullback._capture.guards import Guarded
from pullback._capture.proof import Unprovable, require_plain
from pullback._capture.template import template_of
from pullback._capture.tracer import Tracer
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node, new_node, next_serial
from pullback._graph.sizes import Values
from pullback._runtime.bound import Bound
from pullback._runtime.context import Handle, context, rebind, rebind_all
from pullback._tensor.applying import holding, nodes_of_call, wrap
from pullback._tensor.tensor import Tensor
from pullback._tensor.weak import WeakFloat


class Recording:
    """What a call does, in terms of its objects.

    These are numbered: those that the guards return, the hosts' tensors, then the constants. The
    new tensors in the result have negative numbers.
    """

    def __init__(self, tracer: Tracer, guarded: Guarded, result: Any) -> None:
        if tracer.refusal:
            raise Unprovable(tracer.refusal.reason)
        numbers = {id(value): n for n, value in enumerate(guarded.objects)}
        from_hosts = [tensor for _, tensor in tracer.hosts]
        self._hosts = [_host(function, numbers) for function, _ in tracer.hosts]
        given, new = {*numbers, *map(id, from_hosts)}, list[Tensor]()

        def slot_of(value: Any) -> int | None:
            if type(value) in guarded.proof.partly_read and id(value) not in numbers:
                raise Unprovable("a copy in the result of attributes that no code names")
            if isinstance(value, Tensor) and id(value) not in numbers:
                tracer.see(value)
                if id(value) in tracer.outer:
                    raise Unprovable("a tensor in the result that no name leads to")
                require_plain(value)
                new.append(value)
                numbers[id(value)] = -len(new)
            return numbers.get(id(value))

        self._template = template_of(result, slot_of, _supplied)
        # An object of ours may bring nodes, which its guards vouch for. See `train._step.forward`.
        holders = [n for n, x in enumerate(guarded.objects) if declares(type(x), "_nodes")]
        self._holder = holders[0] if holders else None
        brought = guarded.objects[holders[0]]._nodes() if holders else []
        places = {node: n for n, node in enumerate(brought)}
        unnamed = [outer for key, outer in tracer.outer.items() if key not in given]
        writes = tracer.writes()
        hidden = [x for x, before, _ in unnamed if before not in places or x in writes]
        self.guards = guarded.guards(hidden)

        # A tensor that is set to a constant needs no program, as it needed none when traced.
        resets = {x: writes.pop(x) for x, node in list(writes.items()) if node.value is not None}
        (graph,), inputs = tracer.graphs([], [*writes.values(), *[x._node for x in new]])
        self._constants = tuple([x for x in inputs if id(x) not in tracer.outer])
        for n, tensor in enumerate([*hidden, *from_hosts, *self._constants], len(guarded.objects)):
            numbers[id(tensor)] = n
        self._resets = [(numbers[id(x)], node) for x, node in resets.items()]
        operands = [x for x in inputs if id(x) in numbers]
        sources: list[Any] = [
            x if id(x) in numbers else places[tracer.outer[id(x)].before] for x in inputs
        ]
        self._taken = list(dict.fromkeys(x for x in sources if isinstance(x, int)))
        self.graph = (
            _with_parameters(graph, sources, [*operands, *self._taken]) if self._taken else graph
        )
        self._bound = Bound(
            self.graph, *([numbers[id(x)] for x in xs] for xs in (operands, writes))
        )
        self._roles = [(Tensor if type(x) is WeakFloat else type(x), x._frozen) for x in new]

    @property
    def is_of_arguments_alone(self) -> bool:
        return self._holder is None

    def take(self, values: Values) -> None:
        """Give values to its sizes, which vary."""
        self._bound = self._bound.at(values)

    def replay(
        self,
        objects: list[Any],
        is_last: Callable[[], bool],
        from_hosts: Sequence[Tensor] = (),
    ) -> Any:
        """Return the call's result. If it `is_last` in its step, it runs at once and in place.

        It adds to `objects`. `from_hosts` are the results of `from_host`, if it has run already.
        """
        # As in the plain call they are new, by which a learner tells them from captured tensors.
        tapes = context.tapes
        objects += from_hosts
        for function, owner in () if from_hosts else self._hosts:
            objects.append(function() if owner is None else function(objects[owner]))
        objects += map(_renewed, self._constants) if tapes else self._constants
        nodes: list[Node] = []
        if self._holder is not None:
            nodes += map(objects[self._holder]._nodes().__getitem__, self._taken)
            objects[self._holder]._release()
        given = self._reset(objects) if self._resets else objects
        new: Any = []
        if self.graph.outputs:
            is_bound = not (tapes or devices.in_use) and is_last()
            if not is_bound or (new := self._bound.run(given, nodes)) is None:
                new = self._as_one_op(given, nodes)
        return self._template((objects, new, self._roles))

    def _reset(self, objects: list[Any]) -> Sequence[Any]:
        """Set some tensors to their constants, and return the objects with their old values."""
        given = list(objects)
        for number, node in self._resets:
            given[number] = Handle()  # It is no tensor, so that its node is no work to be kept.
            given[number]._node = objects[number]._node
            rebind(objects[number], node)
        return given

    def _as_one_op(self, objects: Sequence[Any], nodes: list[Node]) -> list[Tensor]:
        bound = self._bound
        call, outputs = nodes_of_call(
            bound.graph, [objects[n]._node for n in bound.operands] + nodes
        )
        for tape in context.tapes:
            tape.record(call, outputs)
        rebind_all([objects[n] for n in bound.changed], outputs)
        context.compiled_until = next_serial()
        return list(map(wrap, outputs[len(bound.changed) :]))


def _supplied(parts: tuple[Any, list[Any], list[tuple[Any, bool]]], number: int) -> Any:
    """Return a replay's object by its number. A new value becomes a tensor when it is asked for."""
    given, new, roles = parts
    if number >= 0:
        return given[number]
    kind, is_frozen = roles[~number]
    if isinstance(tensor := new[~number], Value):
        node = new_node(ops.parameter, (), (), tensor.type, _NOWHERE, None, None, tensor)
        tensor = new[~number] = _new(kind)
        tensor._node = node
    else:
        tensor.__class__ = kind
    tensor._frozen = is_frozen
    return tensor


_NOWHERE, _new = Source(Recording.replay.__code__, 0), object.__new__


def _with_parameters(graph: Graph, sources: list[Any], order: list[Any]) -> Graph:
    """Give a graph one parameter for each of `order`. `sources` says which each old one is."""
    keys = [id(x) if isinstance(x, Tensor) else ~x for x in sources]
    first = dict(zip(keys, graph.parameters, strict=True))
    copies = graph.evaluate(
        [first[key] for key in keys], lambda x, inputs: x.with_inputs(tuple(inputs))
    )
    return Graph.between([first[id(x) if isinstance(x, Tensor) else ~x] for x in order], copies)


def _host(function: Any, numbers: dict[int, int]) -> tuple[Callable[..., Tensor], int | None]:
    """A method, such as an optimizer's, is called on whatever has its object's number."""
    if isinstance(function, MethodType) and id(function.__self__) in numbers:
        return function.__func__, numbers[id(function.__self__)]
    return function, None


def _renewed(constant: Tensor) -> Tensor:
    node = constant._node
    return holding(node.value, node.source, node.device)
