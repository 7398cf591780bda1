"""The tables that the scheduler runs, and the memory plan that they hold. See scheduler.ll."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from pullback._backends.buffer import ALIGNMENT
from pullback._backends.cpu import loops, memory, threads
from pullback._backends.cpu.kernel import Kernel
from pullback._backends.cpu.machine_code import Function, load
from pullback._backends.cpu.nests import Loop
from pullback._backends.cpu.regions import Chunks, Jump, Phase
from pullback._backends.cpu.target import Target
from pullback._backends.cpu.terms import Cursor, Storage
from pullback._backends.cpu.tiles import Contraction
from pullback._graph.types import Array, uint8

# The fields of a `%Phase`, and what two of them mean in the table of a chunk.
CODE, PLACES, UNITS, TASKS, DISTANCE, CYCLES, SCRATCH, SCRATCH_APART = range(8)
CLOCK, NANOSECONDS = TASKS, DISTANCE
NOT_TIMED = -1
_CYCLES_A_PHASE = 32


class Table:
    """Kernels with the places of their arguments.

    A place is an offset from one of a list of bases: the arena's address, then those of `outside`,
    then the cursors'. The table of a chunk has a thread's own memory as its arena.
    """

    def __init__(
        self,
        phases: Sequence[Phase],
        outside: Sequence[Storage],
        target: Target,
        outer: "Table | None" = None,
    ) -> None:
        self.phases, self._team = phases, threads.team()
        self._known: dict[Hashable, Kernel] = outer._known if outer else {}
        self.inner = {
            number: Table(phase.steps, list(phase.strides), target, outer=self)
            for number, phase in enumerate(phases)
            if isinstance(phase, Chunks)
        }
        self.kernels = [self._kernel(number, target) for number in range(len(phases))]
        # A chunk knows its storages by the names that they had before any shared another's memory.
        homes = {x: x if outer else x.home for kernel in self.kernels for x, _ in kernel.arguments}
        uses = [[homes[storage] for storage, _ in kernel.arguments] for kernel in self.kernels]
        copies = 1 if outer else self._team.size
        scratches = [Storage(copies * _apart(x.scratch_bytes), uint8) for x in self.kernels]
        for used, scratch in zip(uses, scratches, strict=True):
            used += [scratch] * (scratch.size > 0)
        cursors = dict.fromkeys(
            x for x in homes.values() if isinstance(x, Cursor) and x not in outside
        )
        bases = {storage: n for n, storage in enumerate([*outside, *cursors], 1)}
        offsets, self.arena_bytes = memory.plan(uses, bases)
        self.cursor_count, self.threads = len(cursors), self._team.size
        places = {x: (bases.get(home, 0), offsets.get(home, 0)) for x, home in homes.items()}
        self.places = [self._places(number, places) for number in range(len(phases))]
        self._scratch_offsets = [offsets.get(scratch, 0) for scratch in scratches]
        if outer is None:
            self._functions = load((x.text for x in self.with_code), target, self.threads)
            for table in [*self.inner.values(), self]:
                table._link(self._functions, is_inner=table is not self)

    @property
    def with_code(self) -> list[Kernel]:
        """The kernels that have a text, those of chunks included."""
        tables = [self, *self.inner.values()]
        return [kernel for table in tables for kernel in table.kernels if kernel.text]

    def _link(self, functions: Mapping[str, Function], is_inner: bool) -> None:
        # The scheduler returns at a row with no code, as it does after the last.
        rows = [self._row(number, functions, is_inner) for number in range(len(self.phases))]
        self.rows = np.array([*rows, [0] * 8], np.int64)
        self.address: int = self.rows.ctypes.data

    def _row(self, number: int, functions: Mapping[str, Function], is_inner: bool) -> list[int]:
        phase, kernel = self.phases[number], self.kernels[number]
        code, distance = functions[kernel.text].address if kernel.text else 0, 0
        tasks = NOT_TIMED if is_inner else self._team.tasks_for_each_thread(kernel)
        if isinstance(phase, Jump):
            tasks, distance = -1, phase.distance
        elif isinstance(phase, Chunks):
            code, distance = self.inner[number].address, len(kernel.arguments)
        cycles = int(kernel.cycles) + _CYCLES_A_PHASE
        scratch = self._scratch_offsets[number], _apart(kernel.scratch_bytes)
        return [
            code,
            self.places[number].ctypes.data,
            kernel.units,
            tasks,
            distance,
            cycles,
            *scratch,
        ]

    def _kernel(self, number: int, target: Target) -> Kernel:
        phase = self.phases[number]
        if isinstance(phase, Loop):
            return loops.emit(phase, target, self._known)
        if isinstance(phase, Contraction):
            return phase.emit(target, self._known)
        if not isinstance(phase, Chunks):
            return phase.emit(target)
        inner = self.inner[number]
        own = Storage(self._team.size * _apart(inner.arena_bytes), uint8)
        cycles = phase.count * sum(kernel.cycles for kernel in inner.kernels)
        return Kernel("", [(storage, 0) for storage in (own, *phase.strides)], phase.count, cycles)

    def _places(self, number: int, places: Mapping[Storage, tuple[int, int]]) -> Array:
        phase, arguments = self.phases[number], self.kernels[number].arguments
        found = [[places[x][0], places[x][1] + start * x.dtype.itemsize] for x, start in arguments]
        if isinstance(phase, Chunks):
            found[0] += 0, _apart(self.inner[number].arena_bytes)
            for place, (storage, stride) in zip(found[1:], phase.strides.items(), strict=True):
                place += stride * storage.dtype.itemsize, 0
        return np.array(found, np.int64)


def _apart(size: int) -> int:
    """Leave room between threads' memory, or each would prefetch the lines of the next."""
    return size + 16 * ALIGNMENT if size else 0
