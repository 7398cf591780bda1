"""The tables that the scheduler runs, and the memory plan that they hold. See scheduler.ll."""

from collections.abc import Callable, Mapping

import numpy as np

from pullback._backends.buffer import ALIGNMENT
from pullback._backends.cpu import memory, threads
from pullback._backends.cpu.machine_code import Function
from pullback._backends.cpu.schedule import Schedule

# The fields of a `%Phase`, and what two of them mean in the table of a chunk.
CODE, PLACES, UNITS, TASKS, DISTANCE, CYCLES, SCRATCH, SCRATCH_APART = range(8)
TIMING, TICKS = TASKS, DISTANCE
TIMED, NOT_TIMED = 0, -1
_CYCLES_A_PHASE = 32


class Table:
    """A schedule at the sizes that `value` gives, with the places of its kernels' arguments.

    A place is an offset from one of a list of bases: the arena's address, then those of the
    schedule. The table of a chunk has a thread's own memory as its arena.
    """

    def __init__(
        self,
        schedule: Schedule,
        functions: Mapping[str, Function],
        value: Callable[[int], int],
        is_chunk: bool = False,
    ) -> None:
        team, entries, bases = threads.team(), schedule.entries, schedule.bases
        self.threads, self.cycles, self.arena_bytes = team.size, 0.0, 0
        self.inner = {
            n: Table(x.chunk, functions, value, True) for n, x in enumerate(entries) if x.chunk
        }
        # Each thread's own memory for a phase: a kernel's scratch, or the arena of a chunk.
        own = [
            _apart(self.inner[n].arena_bytes if x.chunk else value(x.scratch_bytes))
            for n, x in enumerate(entries)
        ]
        sizes = [0] * bases + [value(size) for size in schedule.storage_bytes[bases:]]
        uses = [[number for number, _ in x.arguments if number >= bases] for x in entries]
        for used, size in zip(uses, own, strict=True):
            if size:
                used.append(len(sizes))
                sizes.append(size * (1 if is_chunk else team.size))
        offsets, self.arena_bytes = memory.plan(uses, sizes)

        rows, numbers = [], list[int]()
        for n, entry in enumerate(entries):
            numbers += map(value, reversed(entry.sizes))
            first, units, start = len(numbers), value(entry.units), own[n] and offsets[uses[n][-1]]
            code, distance = functions[entry.kernel].address if entry.kernel else 0, 0
            cycles = units * entry.cycles_a_unit
            if entry.chunk:
                inner = self.inner[n]
                code, distance, cycles = inner.address, 1 + len(entry.strides), units * inner.cycles
                numbers += 0, start, 0, own[n]
            for k, (number, offset) in enumerate(entry.arguments):
                numbers += 1 + number if number < bases else 0, offsets[number] + value(offset)
                if entry.chunk:
                    numbers += value(entry.strides[k]), 0
            tasks = NOT_TIMED if is_chunk else team.tasks_for_each_thread(units, cycles)
            if entry.jump is not None:
                tasks, distance = -1, entry.jump
            self.cycles += cycles
            cost = int(cycles) + _CYCLES_A_PHASE
            rows.append((code, 8 * first, units, tasks, distance, cost, start, own[n]))
        self._numbers = np.array(numbers, np.int64)
        # The scheduler returns at a row with no code, as it does after the last.
        self.rows = np.array([*rows, [0] * 8], np.int64)
        self.rows[:, PLACES] += self._numbers.ctypes.data
        self.address: int = self.rows.ctypes.data

    def places(self, phase: int, count: int) -> list[list[int]]:
        """Return the base and the offset of a kernel's first arguments."""
        first = (int(self.rows[phase, PLACES]) - self._numbers.ctypes.data) // 8
        places: list[list[int]] = self._numbers[first : first + 2 * count].reshape(-1, 2).tolist()
        return places


def _apart(size: int) -> int:
    """Leave room between threads' memory, or each would prefetch the lines of the next."""
    return size + 16 * ALIGNMENT if size else 0
