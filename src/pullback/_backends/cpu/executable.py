"""A graph as native code: lowering it, and running it."""

import array
import copy
import ctypes
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from pullback._backends import reference
from pullback._backends.buffer import Block, Buffer
from pullback._backends.cpu import threads
from pullback._backends.cpu.lowering import Lowering
from pullback._backends.cpu.machine_code import Function, load, load_cached
from pullback._backends.cpu.overwriting import Overwrites
from pullback._backends.cpu.pipeline import around_commit_point, arranged
from pullback._backends.cpu.regions import Phase, described
from pullback._backends.cpu.rules import (
    attention,
    contraction,
    control,
    convolution,
    fourier,
    indexing,
    linalg,
    ordering,
    reduction,
    segments,
    shape,
    window,
    winograd,
)
from pullback._backends.cpu.rules.bfloat16 import with_products_of_bfloat16
from pullback._backends.cpu.schedule import Emitted, Schedule
from pullback._backends.cpu.table import NOT_TIMED, TASKS, TICKS, TIMED, TIMING, Table
from pullback._backends.cpu.target import Target
from pullback._backends.cpu.terms import Storage
from pullback._base import timeline
from pullback._base.source import Source
from pullback._graph.concatenation import with_pads_concatenated
from pullback._graph.graph import Graph
from pullback._graph.halves import widened
from pullback._graph.loops import CONTROL
from pullback._graph.node import Node, derived_from
from pullback._graph.pairs import as_pairs
from pullback._graph.passes import decompose, simplify, with_bodies
from pullback._graph.resizing import Resizing
from pullback._graph.sizes import NotFixedError, Values, hint_of, vary

EXPANSIONS = {
    op: rule
    for family in (
        attention,
        contraction,
        convolution,
        fourier,
        linalg,
        ordering,
        reduction,
        segments,
        window,
        winograd,
    )  # The last wins.
    for op, rule in family.expansions.items()
}
RULES = {
    op: rule
    for family in (
        *(attention, contraction, control, fourier, indexing, linalg, ordering),
        *(reduction, segments, shape, window, winograd),
    )
    for op, rule in family.rules.items()
}


def _for_fixed_sizes(rule: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*arguments: Any, **attributes: Any) -> Any:
        nodes = [x for node in arguments if isinstance(node, Node) for x in (node, *node.inputs)]
        if vary(*attributes.values(), *(size for node in nodes for size in node.shape)):
            raise NotFixedError(f"The rule {rule.__name__} takes only fixed sizes.")
        return rule(*arguments, **attributes)

    return checked


# A rule may meet sizes that vary only if its family is written for them. See `Size`.
_FOR_ANY_SIZE = {
    op
    for family in (
        *(attention, contraction, control, convolution, fourier, indexing, ordering),
        *(reduction, segments, shape, window, winograd),
    )
    for op in (*getattr(family, "expansions", ()), *getattr(family, "rules", ()))
}
for _table in (EXPANSIONS, RULES):
    _table |= {op: _for_fixed_sizes(_table[op]) for op in _table.keys() - _FOR_ANY_SIZE}

# Native code returns to Python after about so many cycles, which lets Ctrl-C in.
_PATIENCE, _TO_THE_END = 2**28, 2**62

# The addresses of the arena, the inputs, the outputs and the cursors, then the next phase's number.
Bases: TypeAlias = "array.array[int]"


class _Arena(threading.local):
    """A thread's programs share the memory of the largest, unless one runs within another."""

    block: Block | None = None


_arena = _Arena()


def _widened(graph: Graph) -> Graph:
    if any(node.op in CONTROL for node in graph.nodes):
        graph = graph.rewrite(lambda node, inputs: with_bodies(node, inputs, _widened))
    return widened(graph)


def lower(
    graph: Graph, target: Target, pairs: Mapping[int, int]
) -> tuple[list[Phase], list[Storage]]:
    """Return the phases, and the storages of the inputs and then the outputs."""
    graph = with_products_of_bfloat16(as_pairs(graph), target)
    graph = simplify(decompose(_widened(graph), EXPANSIONS), reference.compute)
    graph = attention.with_patches_read_apart(with_pads_concatenated(graph))
    inputs = [Storage(node.type.size, node.dtype) for node in graph.parameters]
    lowering = Lowering(graph, [storage.whole() for storage in inputs], target, RULES)
    if not pairs:
        return arranged(lowering), inputs + lowering.outputs
    overwrites = Overwrites(inputs, lowering.outputs, pairs)
    return around_commit_point(lowering, overwrites), inputs + overwrites.outputs


def _possible(graph: Graph, overwrites: Mapping[int, int]) -> dict[int, int]:
    """Keep the pairs of one type, and for each input the first."""
    takers: dict[int, int] = {}
    for output, source in overwrites.items():
        if graph.outputs[output].type == graph.parameters[source].type:
            takers.setdefault(source, output)
    return {output: source for source, output in takers.items()}


def _memory_at(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_byte * size).from_address(address))


class Executable:
    """A run is `compute`, and then `commit` unless it is abandoned.

    Each output in `overwrites` may be given its input's address, if no other input has that too.
    Only `commit` uses those outputs' addresses.
    """

    def __init__(self, graph: Graph, target: Target, overwrites: Mapping[int, int] = {}) -> None:
        self.overwrites = _possible(graph, overwrites)
        self._outputs = [node.type for node in graph.outputs]
        self.emitted = Emitted(*lower(graph, target, self.overwrites), target)
        kernels = self.emitted.kernels
        by_text = load([x.text for x in kernels.values()], target, threads.team().size)
        self._link(self.emitted.schedule, {name: by_text[x.text] for name, x in kernels.items()})

    @staticmethod
    def of(schedule: Schedule, overwrites: dict[int, int]) -> "Executable | None":
        """Return that of a stored schedule, if its code is there. It cannot be profiled."""
        if (functions := load_cached(schedule.kernel_names())) is None:
            return None
        executable = object.__new__(Executable)
        executable.overwrites = overwrites
        executable._link(schedule, functions)
        return executable

    def _link(self, schedule: Schedule, functions: Mapping[str, Function]) -> None:
        self.schedule, self._functions = schedule, functions
        self._own_bases = [0] * (schedule.cursors + 1)
        self._commit_point, self._end = schedule.commit_point, len(schedule.entries)
        self._take(Resizing(hint_of))

    def resized(self, values: Values) -> "Executable":
        """Return the same code for other sizes, which must meet their conditions."""
        twin = copy.copy(self)
        twin._take(Resizing(values))
        return twin

    def _take(self, resized: Resizing) -> None:
        self._resized = resized
        self.table = table = Table(self.schedule, self._functions, resized.values)
        self.arena_bytes = table.arena_bytes
        self._host_calls = {
            number: resized.alone(node)
            for number, entry in enumerate(self.schedule.entries)
            if (node := entry.host_call)
        }
        # A side with nothing to share leaves the workers asleep.
        shared = table.rows[:, TASKS] > 0
        self._threads_before = table.threads * bool(shared[: self._commit_point].any())
        self._threads_after = table.threads * bool(shared[self._commit_point :].any())
        self._descriptions: list[list[tuple[str, Source | None, int]]] = []

    def __call__(self, inputs: Sequence[Buffer]) -> list[Buffer]:
        """Run with fresh memory for every output."""
        outputs = [Buffer(self._resized(type)) for type in self._outputs]
        bases = self.bases([buffer.block.address for buffer in (*inputs, *outputs)])
        self.commit(bases, self.compute(bases))
        return outputs

    def bases(self, addresses: Sequence[int]) -> Bases:
        """Given the inputs' and then the outputs' addresses, return a table with the n-th at n + 1.

        It may be changed and used again, by one run at a time.
        """
        return array.array("Q", [0, *addresses, *self._own_bases])

    def compute(self, bases: Bases) -> Block:
        """Write every output that is not in `overwrites`, and return the arena for `commit`."""
        bases[-1] = 0
        arena, _arena.block = _arena.block, None
        try:
            if arena is None or len(arena.memory) < self.arena_bytes:
                arena = None  # The old one goes first.
                arena = Block.allocate(self.arena_bytes)
            bases[0] = arena.address
            run = self._run_timed if timeline.profiles else self._run
            while bases[-1] < self._commit_point:
                run(bases, self._threads_before)
        except BaseException:
            _arena.block = arena
            raise
        if not self.overwrites:  # Or else a signal's handler might run a program in between.
            _arena.block = arena
        return arena

    def commit(self, bases: Bases, arena: Block) -> None:
        """Write the outputs in `overwrites`. If a signal's handler raises, it wrote all or none."""
        if not self.overwrites:
            return
        _arena.block = arena
        bases[-1] = self._commit_point + 1
        if not timeline.profiles:
            threads.team().run(bases, self.table.address, _TO_THE_END, self._threads_after)
            return
        try:
            while bases[-1] < self._end:
                self._run_timed(bases, self._threads_after)
        finally:
            threads.team().run(bases, self.table.address, _TO_THE_END, 0)

    def has_committed(self, bases: Bases) -> bool:
        """Whether the last run has written everything, for a caller that was interrupted."""
        return bases[-1] == self._end

    def _run(self, bases: Bases, thread_count: int, cycles: int = _PATIENCE) -> None:
        """Run phases for about so many cycles."""
        if (node := self._host_calls.get(number := bases[-1])) is None:
            threads.team().run(bases, self.table.address, cycles, thread_count)
            return
        types = [*(x.type for x in node.inputs), *node.result_types]
        views = [
            np.ndarray(*type, _memory_at(bases[base] + offset, type.nbytes))
            for type, (base, offset) in zip(
                types, self.table.places(number, len(types)), strict=True
            )
        ]
        with derived_from(node):  # A rule may keep its inputs, so it gets copies.
            values = reference.compute(node, [view.copy() for view in views[: len(node.inputs)]])
        values = values if node.op.has_several_results else [values]
        for view, value in zip(views[len(node.inputs) :], values, strict=True):
            view[...] = value
        bases[-1] = number + 1

    def _run_timed(self, bases: Bases, thread_count: int) -> None:
        """Run one phase. The steps of a chunk share its time as the threads' clocks say."""
        if not self._descriptions:
            self._descriptions = [described(x, self._resized.values) for x in self.emitted.phases]
        inner = self.table.inner.get(number := bases[-1])
        if inner:
            inner.rows[:, TIMING], inner.rows[:, TICKS] = TIMED, 1
        start = time.perf_counter()
        self._run(bases, thread_count, 1)
        seconds, shares = time.perf_counter() - start, [1.0]
        if inner:
            inner.rows[:, TIMING], spent = NOT_TIMED, inner.rows[:-1, TICKS]
            shares = (spent / spent.sum()).tolist()
        for (name, source, operations), share in zip(
            self._descriptions[number], shares, strict=True
        ):
            timeline.note(timeline.TimeSpan(name, source, start, seconds * share, operations))
            start += seconds * share
