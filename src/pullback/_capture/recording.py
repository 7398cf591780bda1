"""The recording of a proved call, and its replay."""

import functools
import operator
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from pullback._backends import devices
from pullback._base.source import Source
from pullback._capture.guards import Guarded
from pullback._capture.proof import Unprovable
from pullback._capture.template import Template
from pullback._capture.tracer import Tracer
from pullback._graph.node import next_serial
from pullback._runtime import pending
from pullback._runtime.bound import Bound
from pullback._runtime.context import context, rebind_all
from pullback._tensor.applying import nodes_of_call, wrap
from pullback._tensor.tensor import Tensor
from pullback._tensor.weak import WeakFloat, is_weak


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
            if isinstance(value, Tensor) and id(value) not in numbers:
                tracer.see(value)
                if id(value) in tracer.outer:
                    raise Unprovable("a tensor in the result that no name leads to")
                if is_weak(value):
                    raise Unprovable("a Python float that has become a tensor")
                new.append(value)
                numbers[id(value)] = -len(new)
            return numbers.get(id(value))

        self._template = Template(result, slot_of)
        hidden = [x for x, _, _ in tracer.outer.values() if id(x) not in given]
        self.guards = guarded.guards(hidden)
        writes = tracer.writes()
        (self._graph,), operands = tracer.graphs([], [*writes.values(), *[x._node for x in new]])
        self._constants = tuple([x for x in operands if id(x) not in tracer.outer])
        for n, tensor in enumerate([*hidden, *from_hosts, *self._constants], len(guarded.objects)):
            numbers[id(tensor)] = n
        self._operands, self._changed = _getter(operands, numbers), _getter([*writes], numbers)
        positions = {id(tensor): n for n, tensor in enumerate(operands)}
        self._replaced = [positions.get(id(tensor)) for tensor in writes]
        self._roles = [(Tensor if type(x) is WeakFloat else type(x), x._frozen) for x in new]

    def replay(self, objects: tuple[Any, ...], is_last: Callable[[], bool]) -> Any:
        """Return the call's result. If it `is_last` in its step, it may run at once, in place."""
        if self._hosts:
            objects += tuple([host(objects) for host in self._hosts])
        objects += self._constants
        operands, changed = self._operands(objects), self._changed(objects)
        made = _Objects(objects, self._roles)
        if not self._graph.outputs:
            return self._template.filled(made)
        if not (context.tapes or devices.in_use) and is_last():
            made.values = self._bound.run(operands, changed)
        if made.values is None:
            call, outputs = nodes_of_call(self._graph, [x._node for x in operands])
            for tape in context.tapes:
                tape.record(call, outputs)
            rebind_all(changed, outputs)
            for n, node in enumerate(outputs[len(changed) :]):
                made.add(~n, wrap(node))
            context.compiled_until = next_serial()
        return self._template.filled(made)

    @functools.cached_property
    def _bound(self) -> Bound:
        return Bound(self._graph, self._replaced)


class _Objects(dict[int, Any]):
    """A replay's objects by their numbers. A new tensor is made when it is first asked for."""

    __slots__ = ("_given", "_roles", "values")
    values: Any

    def __init__(self, given: tuple[Any, ...], roles: Sequence[tuple[type, bool]]) -> None:
        self._given, self._roles, self.values = given, roles, None

    def __missing__(self, number: int) -> Any:
        if number >= 0:
            return self._given[number]
        return self.add(number, wrap(pending.data(self.values[~number], _NOWHERE, None)))

    def add(self, number: int, tensor: Tensor) -> Tensor:
        tensor.__class__, tensor._frozen = self._roles[~number]
        self[number] = tensor
        return tensor


_NOWHERE = Source(Recording.replay.__code__, 0)


def _getter(tensors: Sequence[Tensor], numbers: dict[int, int]) -> Callable[[Any], Any]:
    chosen = [numbers[id(tensor)] for tensor in tensors]
    return operator.itemgetter(*chosen) if chosen[1:] else lambda all: [all[n] for n in chosen]


def _host(function: Callable[[], Tensor], numbers: dict[int, int]) -> Callable[[Any], Tensor]:
    """A method, such as an optimizer's, is called on whatever has its object's place."""
    if isinstance(function, MethodType) and id(function.__self__) in numbers:
        method, number = function.__func__, numbers[id(function.__self__)]
        return lambda objects: method(objects[number])
    return lambda _: function()
