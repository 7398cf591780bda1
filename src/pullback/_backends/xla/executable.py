"""A graph as one XLA executable, and one launch of it."""

import collections
import contextlib
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pullback._backends.buffer import Value
from pullback._backends.xla import callbacks, hardware, lowering, memory, settings
from pullback._backends.xla.memory import DeviceBuffer
from pullback._base import timeline
from pullback._graph.graph import Graph

# The host may be this many launches ahead of a device. It prepares and sends batches meanwhile.
_AHEAD = 2
_in_flight: collections.defaultdict[str, collections.deque[Any]]
_in_flight = collections.defaultdict(collections.deque)


class Executable:
    """`successors` maps the position of an input to that of the output that may take its memory."""

    def __init__(self, graph: Graph, device: str, successors: Mapping[int, int]) -> None:
        graph, target = self.prepare(graph, device, successors), hardware.XlaTarget.of(device)

        def function(*inputs: Any) -> list[Any]:
            outputs = lowering.evaluate(graph, inputs)
            # The last output tells when the launch has ended. The others may be donated by then.
            return [*(outputs[position] for position in self.order), jnp.zeros((), bool)]

        where = jax.sharding.SingleDeviceSharding(hardware.named(device))
        types = [jax.ShapeDtypeStruct(*node.type, sharding=where) for node in graph.parameters]
        jitted = jax.jit(function, out_shardings=where, donate_argnums=self.donated)
        with settings.tracing():
            lowered = jitted.lower(*types)
            with settings.cached_on_disk(target.kind), memory.translating_errors(device):
                self.compiled: Any = lowered.compile(settings.compiler_options(target.kind))

    def prepare(self, graph: Graph, device: str, successors: Mapping[int, int]) -> Graph:
        """Note what a launch needs to know, and return the graph to lower."""
        self.device, self.types = device, [node.type for node in graph.outputs]
        graph = lowering.prepared(graph, hardware.XlaTarget.of(device))
        self.calls_python = lowering.calls_python(graph)
        self.donated = [] if self.calls_python else _donated(graph, successors)
        # JAX gives each donated input to the first free output of its type, so successors go first.
        first = [successors[position] for position in self.donated]
        self.order = list(dict.fromkeys([*first, *range(len(self.types))]))
        return graph

    def __call__(self, inputs: Sequence[Value]) -> "Launch":
        return Launch(self, inputs)


class Launch:
    """One run, whose `outputs` stay empty until it is called.

    It keeps no donated input alive. One that is gone when it starts is nobody's, and so may be
    overwritten. Of one that someone still holds, a copy is overwritten instead.
    """

    def __init__(self, executable: Executable, inputs: Sequence[Value]) -> None:
        device, self._executable = executable.device, executable
        self.outputs: list[Any] = [DeviceBuffer(type, device) for type in executable.types]
        self._watched: dict[int, weakref.ref[DeviceBuffer]] = {}
        values, seen = dict(enumerate(inputs)), set()
        for position in executable.donated:
            if (
                isinstance(x := values[position], DeviceBuffer)
                and x.device == device
                and x not in seen
            ):
                self._watched[position] = weakref.ref(x)
                seen.add(x)
        foreign = {n: values[n] for n in executable.donated if n not in self._watched}
        values |= _copies(foreign, device)
        self._kept = [x for position, x in values.items() if position not in self._watched]
        self._arguments = memory.arguments(list(values.values()), device)
        waiting = _in_flight[device]
        with memory.translating_errors(device), contextlib.suppress(IndexError):  # Threads race.
            while len(waiting) >= _AHEAD:
                waiting.popleft().block_until_ready()

    def __call__(self) -> None:
        executable, arguments, device = self._executable, self._arguments, self._executable.device
        held = {position: x for position, watch in self._watched.items() if (x := watch())}
        for position, copy in _copies(held, device).items():
            arguments[position] = copy.array
        with (
            timeline.noting(f"XLA on {device}"),
            settings.wide_types(),
            memory.translating_errors(device),
            callbacks.raising_their_errors(),
        ):
            *results, end = executable.compiled(*arguments)
            # Python may raise, and the step must then be undone.
            if executable.calls_python or timeline.profiles:
                end.block_until_ready()
        for position, array in zip(executable.order, results, strict=True):
            self.outputs[position]._array = array
        _in_flight[device].append(end)


def _copies(values: Mapping[int, Value], device: str) -> dict[int, DeviceBuffer]:
    copies = memory.copied(list(values.values()), device) if values else []
    return dict(zip(values, copies, strict=True))


def _donated(graph: Graph, successors: Mapping[int, int]) -> list[int]:
    """Return the inputs that are read, and that have a successor of their type to themselves."""
    read = {operand for node in graph.nodes for operand in node.inputs}
    by_output = {
        output: position
        for position, output in successors.items()
        if (node := graph.parameters[position]) in read and node.type == graph.outputs[output].type
    }
    return sorted(by_output.values())
