"""A graph as native code: lowering it, and running it."""

import array
import ctypes
import functools
import threading
import time
from collections.abc import Sequence

import numpy as np

from pullback._backends import reference
from pullback._backends.buffer import Block, Buffer
from pullback._backends.cpu import threads
from pullback._backends.cpu.arranging import arranged
from pullback._backends.cpu.kernel import Kernel
from pullback._backends.cpu.lowering import Lowering
from pullback._backends.cpu.pieces import with_pieces_joined
from pullback._backends.cpu.regions import HostCall, Phase, described
from pullback._backends.cpu.rules import (
    attention,
    contraction,
    control,
    convolution,
    indexing,
    reduction,
    shape,
    window,
    winograd,
)
from pullback._backends.cpu.rules.bfloat16 import with_products_of_pairs
from pullback._backends.cpu.table import CLOCK, NANOSECONDS, NOT_TIMED, TASKS, Table
from pullback._backends.cpu.target import Target
from pullback._backends.cpu.terms import Storage
from pullback._base import timeline
from pullback._base.source import Source, attributed_to
from pullback._graph.graph import Graph
from pullback._graph.halves import widened
from pullback._graph.loops import CONTROL
from pullback._graph.passes import decompose, simplify, with_bodies

EXPANSIONS = {
    op: rule
    for family in (
        attention,
        contraction,
        convolution,
        reduction,
        window,
        winograd,
    )  # The last wins.
    for op, rule in family.expansions.items()
}
RULES = {
    op: rule
    for family in (contraction, control, indexing, reduction, shape, window, winograd)
    for op, rule in family.rules.items()
}

# Native code returns to Python after about so many cycles, which lets Ctrl-C in.
_PATIENCE = 2**28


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
    graph = with_products_of_pairs(graph) if target.multiplies_pairs else graph
    graph = simplify(decompose(_widened(graph), EXPANSIONS), reference.compute)
    graph = with_pieces_joined(graph)
    inputs = [Storage(node.type.size, node.dtype) for node in graph.parameters]
    lowering = Lowering(graph, [storage.whole() for storage in inputs], target, RULES)
    return arranged(lowering), inputs + lowering.outputs


def _memory_at(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_byte * size).from_address(address))


class Executable:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.table = table = Table(*lower(graph, target), target)
        self.arena_bytes = table.arena_bytes
        self._outputs = [(node.type, node.type.nbytes) for node in graph.outputs]
        self._cursors = [0] * table.cursor_count
        self._shares_work = bool((table.rows[:, TASKS] > 0).any())

    @property
    def kernels(self) -> list[Kernel]:
        return self.table.with_code

    def __call__(self, inputs: Sequence[Buffer]) -> list[Buffer]:
        outputs = [Buffer(type, size) for type, size in self._outputs]
        arena, _arena.block = _arena.block, None
        try:
            if arena is None or len(arena.memory) < self.arena_bytes:
                arena = None  # The old one goes first.
                arena = Block.allocate(self.arena_bytes)
            addresses = [buffer.block.address for buffer in (*inputs, *outputs)]
            bases, number = array.array("Q", [arena.address, *addresses, *self._cursors]), 0
            run = self._run_timed if timeline.profiles else self._run_from
            while number < len(self.table.phases):
                number = run(number, bases)
        finally:
            _arena.block = arena
        return outputs

    def _run_from(self, number: int, bases: "array.array[int]", cycles: int = _PATIENCE) -> int:
        """Run phases for about so many cycles, and return the number of the next."""
        if not isinstance(call := self.table.phases[number], HostCall):
            team, start = threads.team(), bases.buffer_info()[0]
            # After a fork there may be more threads than the plan has memory for.
            shares_work = self._shares_work and team.size <= self.table.threads
            return team.run(start, self.table.address, number, cycles, shares_work)
        node = call.node
        types = [*(x.type for x in node.inputs), *node.result_types]
        views = [
            np.ndarray(*type, _memory_at(bases[base] + offset, type.nbytes))
            for type, (base, offset) in zip(types, self.table.places[number].tolist(), strict=True)
        ]
        with attributed_to(node.source):  # A rule may keep its inputs, so it gets copies.
            values = reference.compute(node, [view.copy() for view in views[: len(node.inputs)]])
        values = values if node.op.has_several_results else [values]
        for view, value in zip(views[len(node.inputs) :], values, strict=True):
            view[...] = value
        return number + 1

    def _run_timed(self, number: int, bases: "array.array[int]") -> int:
        """Run one phase. The steps of a chunk share its time as the threads' clocks say."""
        inner = self.table.inner.get(number)
        if inner:
            inner.rows[:, CLOCK], inner.rows[:, NANOSECONDS] = time.CLOCK_MONOTONIC, 1
        start = time.perf_counter()
        following = self._run_from(number, bases, 1)
        seconds, shares = time.perf_counter() - start, [1.0]
        if inner:
            inner.rows[:, CLOCK], spent = NOT_TIMED, inner.rows[:-1, NANOSECONDS]
            shares = (spent / spent.sum()).tolist()
        for (name, source, operations), share in zip(
            self._descriptions[number], shares, strict=True
        ):
            timeline.note(timeline.Span(name, source, start, seconds * share, operations))
            start += seconds * share
        return following

    @functools.cached_property
    def _descriptions(self) -> list[list[tuple[str, Source | None, int]]]:
        return [described(phase) for phase in self.table.phases]
