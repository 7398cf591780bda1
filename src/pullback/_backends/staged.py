"""A graph that is spread over devices: an executable for each stage, and the copies between."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from pullback import _cluster
from pullback._backends import transfers
from pullback._backends.buffer import Value
from pullback._backends.running import Binding, Commit, Program, Shared
from pullback._backends.sharded import Sharded
from pullback._base.counters import totals
from pullback._graph import stages
from pullback._graph.graph import Graph, subgraph, uncomputed
from pullback._graph.node import Node
from pullback._graph.places import HOST, Place
from pullback._graph.types import is_inexact

if TYPE_CHECKING:
    from pullback._backends.xla.executable import Launch

# The host repeats integer work on up to this many elements, to spare itself a wait for a device.
_MOST_FOR_THE_HOST = 2**20


class Placement(NamedTuple):
    """The inputs' places, and the device for what has none.

    If any input is sharded, the ranks share the work, and `rows` says which inputs are a batch's.
    """

    given: tuple[Place, ...]
    default: str = HOST
    rows: tuple[bool, ...] = ()

    def of_inputs(self, positions: Collection[int]) -> "Placement":
        rows = tuple([self.rows[n] for n in positions]) if self.rows else ()
        return Placement(tuple([self.given[n] for n in positions]), self.default, rows)


class Staged:
    """Runs a graph whose outputs are a result for each of `destinations`, then checks' bounds.

    The host finds the bounds that follow from integer inputs alone, as those of labels do, before
    any stage starts. If that is all of them, nobody has to wait for a device.
    """

    def __init__(
        self,
        graph: Graph,
        placement: Placement,
        destinations: Sequence[Place],
        pairs: Mapping[int, int],
    ) -> None:
        """The graph is settled. `pairs` maps outputs to the inputs that they may overwrite."""
        given, default, rows = placement
        count, needs_host = len(destinations), _never
        bounds = dict(enumerate(graph.outputs[count:]))
        self.early: list[int] = []
        named = {*destinations, *(node.device or default for node in graph.nodes)}
        if named - {HOST, None}:
            from pullback._backends.xla.lowering import needs_host

            self.early = [position for position, node in bounds.items() if _is_light(node)]
        early = [bounds.pop(position) for position in self.early]
        self.late = list(bounds)
        self._destinations = destinations

        work = subgraph(uncomputed(early, set(graph.parameters)), early)
        self._checked = [graph.parameters.index(node) for node in work.inputs]
        self._check = _on_host(Graph(work)) if early else None
        graph = Graph.between(graph.parameters, graph.outputs[:count] + list(bounds.values()))
        self.stages, self._slots = stages.cut(
            graph, given, [*destinations, *[None] * len(bounds)], default, needs_host
        )
        # Inputs are overwritten only by a last stage, after which nothing can fail.
        replaced = {slot: self._slots[output] for output, slot in pairs.items()}
        self._replaced = replaced if not bounds and self._ends_on_one_device() else {}
        self._placement, self._fused = placement, None
        if not rows and self._can_fuse(graph):
            from pullback._backends.xla.fused import Fused

            successors = {} if bounds else {slot: output for output, slot in pairs.items()}
            self._fused = Fused(graph, self.stages[0].device, successors)
        else:
            self._executables  # noqa: B018, because compiling belongs here unless it may be spared.

    @functools.cached_property
    def _executables(self) -> list[Any]:
        return [
            _on_host(stage.graph)
            if stage.device == HOST
            else _on_xla(stage, self._replaced if stage is self.stages[-1] else {}, self._placement)
            for stage in self.stages
        ]

    def early_bounds(self, inputs: Sequence[Value]) -> list[Value]:
        if self._check is None:
            return []
        return list(self._check(transfers.on_host([inputs[slot] for slot in self._checked])))

    def start(self, inputs: Sequence[Value]) -> tuple[list[Value], "Launch | None"]:
        """Return the results and the late bounds. If they are still to come, also their launch."""
        if self._fused and self._fused.is_common():
            launch = self._fused(inputs)
            if self._fused.donated:
                return launch.outputs, launch
            launch()
            return launch.outputs, None
        return self._in_stages(inputs, has_met=self._fused is not None)

    def _in_stages(
        self, inputs: Sequence[Value], has_met: bool
    ) -> tuple[list[Value], "Launch | None"]:
        slots, launch = dict(enumerate(inputs)), None
        for stage, executable in zip(self.stages, self._executables, strict=True):
            arguments = [slots[slot] for slot in stage.reads]
            if stage.device == HOST:
                values = executable(transfers.on_host(arguments))
            elif stage.is_collective:
                values, has_met = executable(arguments, has_met), False
            else:
                launch = executable(arguments)
                values = launch.outputs
                if not executable.donated:
                    launch = launch()
            slots.update(zip(stage.writes, values, strict=True))
        outputs = [slots[slot] for slot in self._slots]
        for position, place in enumerate(self._destinations):
            # Data on the host stays there until it is used, so that reading it waits for nothing.
            value = outputs[position]
            held = value.part if isinstance(value, Sharded) else value
            if place and held.device not in (place, HOST):
                outputs[position] = _moved(outputs[position], place)
        return outputs, launch

    def _can_fuse(self, graph: Graph) -> bool:
        """Whether it is work on one XLA device, with reductions over the ranks among it."""
        places = {stage.device for stage in self.stages} | set(filter(None, self._destinations))
        if len({stage.is_collective for stage in self.stages}) < 2 or len(places) > 1:
            return False
        from pullback._backends.xla.lowering import calls_python

        return _cluster.size > 1 and not calls_python(graph)

    def _ends_on_one_device(self) -> bool:
        if not self.stages or (last := self.stages[-1]).device == HOST or last.is_collective:
            return False
        pairs = zip(self._slots, self._destinations, strict=True)
        return all(place in (None, last.device) for slot, place in pairs if slot in last.writes)


def _moved(value: Value, place: str) -> Any:
    if place == HOST:
        return transfers.on_host([value])[0]
    from pullback._backends.xla import memory

    return memory.on(place, [value])[0]


def _never(node: Node) -> bool:
    return False


def _is_light(bound: Node) -> bool:
    return all(
        not is_inexact(node.dtype)
        and node.type.size <= _MOST_FOR_THE_HOST
        and not node.op.has_several_results
        for node in uncomputed([bound])
    )


def _on_host(graph: Graph) -> Any:
    from pullback._backends import cpu  # LLVM is slow to import.

    return cpu.prepare(graph)


def _on_xla(stage: stages.Stage, replaced: Mapping[int, int], placement: Placement) -> Any:
    """`replaced` maps the slot of an input to the slot of its new value."""
    from pullback._backends.xla import collectives
    from pullback._backends.xla.executable import Executable

    if stage.is_collective:
        return functools.partial(collectives.run, stage.graph, stage.device)
    written = {slot: position for position, slot in enumerate(stage.writes)}
    successors = {
        position: written[replaced[slot]]
        for position, slot in enumerate(stage.reads)
        if replaced.get(slot) in written
    }
    if not placement.rows or stage.device != placement.default:
        return Executable(stage.graph, stage.device, successors)
    from pullback._backends.xla.partitioned import Partitioned

    of_batch = {slot for slot, is_rows in enumerate(placement.rows) if is_rows}
    rows = [position for position, slot in enumerate(stage.reads) if slot in of_batch]
    return Partitioned(stage.graph, stage.device, successors, rows)


class Placed(Program):
    """A program whose executable is `Staged`."""

    def __init__(
        self, graph: Graph, places: Sequence[str | None], shared: Shared, binding: Binding
    ) -> None:
        super().__init__(graph, places)
        self._shared, (self._reads, slots, checked, _) = shared, binding
        self.executable: Staged = self._shared.executable
        count = len(graph.outputs)
        self._slots, self._bounds = slots[:count], [slots[count + n] - count for n in checked]

    def start(self, inputs: list[Any]) -> tuple[list[Value], Commit | None]:
        totals.compiled_runs += 1
        staged, inputs = self.executable, [inputs[n] for n in self._reads]
        self._check_some(staged.early, staged.early_bounds(inputs))
        outputs, launch = staged.start(inputs)
        self._check_some(staged.late, outputs[len(self._slots) :])
        return [outputs[slot] for slot in self._slots], (lambda _: launch()) if launch else None

    def _check_some(self, slots: list[int], bounds: list[Value]) -> None:
        self._check(list(map(dict(zip(slots, bounds, strict=True)).get, self._bounds)))
