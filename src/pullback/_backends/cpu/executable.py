"""A graph as native code: its kernels, its memory plan, and the table that the scheduler runs."""

import struct
import threading
from collections.abc import Sequence

import numpy as np

from pullback._backends.buffer import Block, Buffer
from pullback._backends.cpu import loops, memory, threads
from pullback._backends.cpu.kernel import Kernel
from pullback._backends.cpu.lowering import Lowering
from pullback._backends.cpu.machine_code import address_of
from pullback._backends.cpu.merging import merge_loops
from pullback._backends.cpu.nests import Loop
from pullback._backends.cpu.rules import (
    contraction,
    convolution,
    indexing,
    reduction,
    shape,
    window,
)
from pullback._backends.cpu.target import Target
from pullback._backends.reference import compute
from pullback._graph.graph import Graph
from pullback._graph.halves import widened
from pullback._graph.passes import decompose, simplify

EXPANSIONS = {
    op: rule
    for family in (contraction, convolution, reduction, window)
    for op, rule in family.expansions.items()
}
RULES = {
    op: rule
    for family in (contraction, indexing, reduction, shape, window)
    for op, rule in family.rules.items()
}


class _Arena(threading.local):
    """A thread's programs run one at a time, so they share the memory of the largest."""

    block = Block.allocate(0)

    def at_least(self, size: int) -> Block:
        if len(self.block.memory) < size:
            self.block = Block.allocate(size)
        return self.block


_arena = _Arena()


def lower(graph: Graph, target: Target) -> tuple[Lowering, list[Kernel]]:
    lowering = Lowering(simplify(decompose(widened(graph), EXPANSIONS), compute), target, RULES)
    steps = merge_loops(lowering.steps, lowering.outputs)
    return lowering, [
        loops.emit(x, target) if isinstance(x, Loop) else x.emit(target) for x in steps
    ]


class Executable:
    def __init__(self, graph: Graph, target: Target) -> None:
        lowering, self.kernels = lower(graph, target)
        self._output_types = [node.type for node in graph.outputs]
        # A call passes a list of bases: the arena's address, the inputs', then the outputs'.
        bases = {storage: n for n, storage in enumerate(lowering.inputs + lowering.outputs, 1)}
        self._pack_bases = struct.Struct(f"{1 + len(bases)}P").pack
        uses = [[storage for storage, _ in kernel.arguments] for kernel in self.kernels]
        offsets, self.arena_bytes = memory.plan(uses, bases)
        self._places = [
            np.array([
                (bases.get(storage, 0), offsets.get(storage, 0) + start * storage.dtype.itemsize)
                for storage, start in kernel.arguments
            ], np.int64)
            for kernel in self.kernels
        ]  # fmt: skip
        tasks = [threads.team().tasks_for_each_thread(kernel) for kernel in self.kernels]
        self.phases = np.array([
            (address_of(kernel.text, target), places.ctypes.data, kernel.units, count)
            for kernel, places, count in zip(self.kernels, self._places, tasks, strict=True)
        ], np.uint64)  # fmt: skip
        self._table = self.phases.ctypes.data, len(self.phases), any(tasks)

    def __call__(self, inputs: Sequence[Buffer]) -> list[Buffer]:
        outputs = [Buffer(type) for type in self._output_types]
        addresses = [buffer.block.address for buffer in (*inputs, *outputs)]
        arena = _arena.at_least(self.arena_bytes)  # Held, in case a signal's handler replaces it.
        threads.team().run(self._pack_bases(arena.address, *addresses), *self._table)
        return outputs
