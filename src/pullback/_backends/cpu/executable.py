"""A graph as native code: its kernels, its memory plan, and the table that the scheduler runs."""

import array
import ctypes
import functools
import threading
import time
from collections.abc import Sequence

import numpy as np

from pullback import _timeline
from pullback._backends import reference
from pullback._backends.buffer import Block, Buffer
from pullback._backends.cpu import loops, memory, threads
from pullback._backends.cpu.copies import without_copies
from pullback._backends.cpu.kernel import Kernel
from pullback._backends.cpu.lowering import Lowering
from pullback._backends.cpu.machine_code import address_of
from pullback._backends.cpu.merging import merge_loops
from pullback._backends.cpu.nests import Loop
from pullback._backends.cpu.regions import HostCall, Jump, Phase, described, flattened
from pullback._backends.cpu.rules import (
    contraction,
    control,
    convolution,
    indexing,
    reduction,
    shape,
    window,
)
from pullback._backends.cpu.target import Target
from pullback._backends.cpu.terms import Cursor, Storage
from pullback._graph.graph import Graph
from pullback._graph.halves import widened
from pullback._graph.loops import CONTROL
from pullback._graph.passes import decompose, simplify, with_bodies
from pullback._source import Source, attributed_to

EXPANSIONS = {
    op: rule
    for family in (contraction, convolution, reduction, window)
    for op, rule in family.expansions.items()
}
RULES = {
    op: rule
    for family in (contraction, control, indexing, reduction, shape, window)
    for op, rule in family.rules.items()
}

# Native code returns to Python after about so many cycles, which lets Ctrl-C in.
_PATIENCE, _CYCLES_A_PHASE = 2**28, 32


class _Arena(threading.local):
    """A thread's programs share the memory of the largest, unless one runs within another."""

    block: Block | None = None


_arena = _Arena()


def _widened(graph: Graph) -> Graph:
    if any(node.op in CONTROL for node in graph.nodes):
        graph = graph.rewrite(lambda node, inputs: with_bodies(node, inputs, _widened))
    return widened(graph)


def lower(graph: Graph, target: Target) -> tuple[list[Phase], list[Storage]]:
    """Return the phases, and the storages of the inputs and then the outputs."""
    graph = simplify(decompose(_widened(graph), EXPANSIONS), reference.compute)
    inputs = [Storage(node.type.size, node.dtype) for node in graph.parameters]
    lowering = Lowering(graph, [storage.whole() for storage in inputs], target, RULES)
    steps = without_copies(merge_loops(lowering.steps, lowering.outputs), lowering.outputs, {})
    return flattened(steps), inputs + lowering.outputs


def emitted(phases: Sequence[Phase], target: Target) -> list[Kernel]:
    return [loops.emit(x, target) if isinstance(x, Loop) else x.emit(target) for x in phases]


class Executable:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.phases, outside = lower(graph, target)
        self.kernels = emitted(self.phases, target)
        self._output_types = [node.type for node in graph.outputs]
        uses = [[storage.home for storage, _ in kernel.arguments] for kernel in self.kernels]
        # A call has a list of bases: the arena's address, the inputs', the outputs', the cursors'.
        cursors = dict.fromkeys(x for used in uses for x in used if isinstance(x, Cursor))
        bases = {storage: n for n, storage in enumerate([*outside, *cursors], 1)}
        self._cursors = [0] * len(cursors)
        offsets, self.arena_bytes = memory.plan(uses, bases)
        self._places = [
            np.array([
                (bases.get(x.home, 0), offsets.get(x.home, 0) + start * x.dtype.itemsize)
                for x, start in kernel.arguments
            ], np.int64)
            for kernel in self.kernels
        ]  # fmt: skip
        tasks = [threads.team().tasks_for_each_thread(kernel) for kernel in self.kernels]
        self._shares_work = any(tasks)
        # The scheduler returns at a row with no code, as it does after the last.
        self.table = np.zeros((len(self.phases) + 1, 6), np.int64)
        for number, (phase, kernel) in enumerate(zip(self.phases, self.kernels, strict=True)):
            self.table[number] = (
                address_of(kernel.text, target) if kernel.text else 0,
                self._places[number].ctypes.data,
                kernel.units,
                -1 if isinstance(phase, Jump) else tasks[number],
                phase.distance if isinstance(phase, Jump) else 1,
                kernel.cycles + _CYCLES_A_PHASE,
            )
        self._table_address = self.table.ctypes.data

    def __call__(self, inputs: Sequence[Buffer]) -> list[Buffer]:
        outputs = [Buffer(type) for type in self._output_types]
        arena, _arena.block = _arena.block, None
        try:
            if arena is None or len(arena.memory) < self.arena_bytes:
                arena = None  # The old one goes first.
                arena = Block.allocate(self.arena_bytes)
            addresses = [buffer.block.address for buffer in (*inputs, *outputs)]
            bases, number = array.array("Q", [arena.address, *addresses, *self._cursors]), 0
            while number < len(self.phases):
                if _timeline.profiles:
                    start, phase, number = (
                        time.perf_counter(),
                        number,
                        self._run_from(number, bases, 1),
                    )
                    name, source, operations = self._descriptions[phase]
                    _timeline.note(name, start, source, operations)
                else:
                    number = self._run_from(number, bases, _PATIENCE)
        finally:
            _arena.block = arena
        return outputs

    @functools.cached_property
    def _descriptions(self) -> list[tuple[str, Source | None, int]]:
        return [described(phase) for phase in self.phases]

    def _run_from(self, number: int, bases: "array.array[int]", cycles: int) -> int:
        """Run phases for about so many cycles, and return the number of the next."""
        if not isinstance(call := self.phases[number], HostCall):
            start = bases.buffer_info()[0]
            return threads.team().run(start, self._table_address, number, cycles, self._shares_work)
        node = call.node
        types = [*(x.type for x in node.inputs), *node.result_types]
        views = [
            np.ndarray(*type, (ctypes.c_byte * type.nbytes).from_address(bases[base] + offset))
            for type, (base, offset) in zip(types, self._places[number].tolist(), strict=True)
        ]
        with attributed_to(node.source):  # A rule may keep its inputs, so it gets copies.
            values = reference.compute(node, [view.copy() for view in views[: len(node.inputs)]])
        values = values if node.op.has_several_results else [values]
        for view, value in zip(views[len(node.inputs) :], values, strict=True):
            view[...] = value
        return number + 1
