"""A lowered graph as plain numbers, which may vary: its kernels, and the memory that each uses."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from pullback._backends.cpu import loops
from pullback._backends.cpu.kernel import Kernel
from pullback._backends.cpu.machine_code import name_of
from pullback._backends.cpu.nests import FusedLoop
from pullback._backends.cpu.regions import Chunks, CommitStep, HostCall, Jump, Phase
from pullback._backends.cpu.target import Target
from pullback._backends.cpu.terms import Cursor, Storage
from pullback._backends.cpu.tiles import Contraction
from pullback._graph.node import Node
from pullback._graph.sizes import typical


class ScheduledPhase(NamedTuple):
    """A phase. Each of its `arguments` is the number of a storage, and an offset in bytes."""

    kernel: str  # The name of its machine code, if it has any.
    arguments: list[tuple[int, int]]
    sizes: tuple[int, ...]
    units: int
    cycles_a_unit: float
    scratch_bytes: int
    jump: int | None = None
    chunk: Schedule | None = None  # What one of its units runs.
    strides: Sequence[int] = ()  # The bytes from chunk to chunk in each argument.
    host_call: Node | None = None


class Schedule(NamedTuple):
    """The first `bases` storages lie outside the arena. The last `cursors` of those move."""

    entries: list[ScheduledPhase]
    storage_bytes: list[int]
    bases: int
    cursors: int
    commit_point: int

    def kernel_names(self) -> Iterator[str]:
        for entry in self.entries:
            yield from entry.chunk.kernel_names() if entry.chunk else filter(None, [entry.kernel])


class Emitted:
    """The `schedule` of some phases, and by name each kernel that has a text."""

    def __init__(self, phases: Sequence[Phase], outside: Sequence[Storage], target: Target) -> None:
        self.phases, self._target = phases, target
        self.kernels: dict[str, Kernel] = {}
        self._known: dict[Hashable, Kernel] = {}
        self._names = {"": ""}
        self.schedule = self._schedule(phases, outside, is_chunk=False)

    def _schedule(
        self, phases: Sequence[Phase], outside: Sequence[Storage], is_chunk: bool
    ) -> Schedule:
        entries, kernels = zip(*map(self._entry, phases), strict=True) if phases else ((), ())
        # A chunk knows its storages by the names that they had before any shared another's memory.
        homes = {x: x if is_chunk else x.home for kernel in kernels for x, _ in kernel.arguments}
        bases = dict.fromkeys([*outside, *(x for x in homes.values() if isinstance(x, Cursor))])
        numbers = {x: n for n, x in enumerate(dict.fromkeys([*bases, *homes.values()]))}
        for entry, kernel in zip(entries, kernels, strict=True):
            places = [(numbers[homes[x]], n * x.dtype.itemsize) for x, n in kernel.arguments]
            entry.arguments.extend(places)
        points = (n for n, phase in enumerate(phases) if isinstance(phase, CommitStep))
        return Schedule(
            list(entries),
            [storage.nbytes for storage in numbers],
            len(bases),
            len(bases) - len(outside),
            next(points, len(phases)),
        )

    def _entry(self, phase: Phase) -> tuple[ScheduledPhase, Kernel]:
        if isinstance(phase, Chunks):
            chunk = self._schedule(phase.steps, list(phase.strides), is_chunk=True)
            strides = [stride * x.dtype.itemsize for x, stride in phase.strides.items()]
            entry = ScheduledPhase("", [], (), phase.count, 0, 0, chunk=chunk, strides=strides)
            return entry, Kernel("", [(storage, 0) for storage in phase.strides], phase.count, 0)
        if isinstance(phase, FusedLoop):
            kernel = loops.emit(phase, self._target, self._known)
        elif isinstance(phase, Contraction):
            kernel = phase.emit(self._target, self._known)
        else:
            kernel = phase.emit(self._target)
        if (name := self._names.get(kernel.text)) is None:
            name = self._names[kernel.text] = name_of(kernel.text, self._target)
            self.kernels[name] = kernel
        entry = ScheduledPhase(
            name,
            [],
            kernel.sizes,
            kernel.units,
            kernel.cycles / (typical(kernel.units) or 1),
            kernel.scratch_bytes,
            jump=phase.distance if isinstance(phase, Jump) else None,
            host_call=phase.node if isinstance(phase, HostCall) else None,
        )
        return entry, kernel
