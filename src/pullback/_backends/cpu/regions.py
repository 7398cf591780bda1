"""The steps that are not plain kernels: chunks, calls of NumPy, jumps and their regions."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import TypeAlias

from pullback._backends.cpu.code import Code, Value
from pullback._backends.cpu.kernel import Kernel
from pullback._backends.cpu.nests import FusedLoop
from pullback._backends.cpu.target import Target
from pullback._backends.cpu.terms import Storage, Term, members
from pullback._backends.cpu.tiles import Contraction, Method
from pullback._base.source import Source
from pullback._graph.node import Node
from pullback._graph.types import int64


@dataclasses.dataclass
class Jump:
    """Moves on by `distance` steps instead of one, if the code that `test` writes says so.

    That code has a pointer to each of `held`, which therefore stay alive up to here.
    """

    held: list[Storage]
    distance: int
    test: Callable[[Code], Value]

    @property
    def terms(self) -> list[Term]:
        return [storage.whole() for storage in self.held]

    def emit(self, target: Target) -> Kernel:
        code = Code(target)
        answer = code.convert(self.test(code), int64)
        return Kernel.of(code, [(storage, 0) for storage in self.held], 1, 0, answer)


@dataclasses.dataclass
class HostCall:
    """A node that runs by its NumPy rule, from contiguous loads into storages."""

    node: Node
    inputs: list[Term]
    written: list[Storage]

    @property
    def terms(self) -> list[Term]:
        return [*self.inputs, *(storage.whole() for storage in self.written)]

    def emit(self, target: Target) -> Kernel:
        return Kernel("", [(x.place[0], x.place[1].offset) for x in self.terms], 1, 0)


@dataclasses.dataclass
class Routine:
    """A kernel that a rule has written itself. A profile gives its `name` and its `operations`."""

    name: str
    kernel: Kernel
    written: list[Storage]
    origin: Node | None
    operations: int = 0

    @property
    def terms(self) -> list[Term]:
        return [storage.whole() for storage, _ in self.kernel.arguments]

    def emit(self, target: Target) -> Kernel:
        return self.kernel


class CommitStep:
    """Nothing after it can fail, and nothing before it writes over an input."""

    def emit(self, target: Target) -> Kernel:
        return Kernel("", [], 1, 0)


@dataclasses.dataclass
class Chunks:
    """Steps that one thread runs in a row, `count` times, each time `strides` further on.

    Their other storages are the thread's own.
    """

    steps: list[FusedLoop | Contraction]
    count: int
    strides: dict[Storage, int]
    written: list[Storage]

    @property
    def terms(self) -> list[Term]:
        return [storage.whole() for storage in self.strides]


@dataclasses.dataclass
class Region:
    """A branch or a loop. To the steps around it, it is one step that uses `held`."""

    phases: list[Phase]
    held: list[Storage]
    written: list[Storage]

    @property
    def terms(self) -> list[Term]:
        return [storage.whole() for storage in self.held]


Step: TypeAlias = FusedLoop | Contraction | Chunks | HostCall | Routine | Region
Phase: TypeAlias = FusedLoop | Contraction | Chunks | HostCall | Routine | Jump | CommitStep


def flattened(steps: Iterable[Step]) -> list[Phase]:
    return [
        phase for step in steps for phase in (step.phases if isinstance(step, Region) else [step])
    ]


def described(
    phase: Phase, value: Callable[[int], int], count: int = 1
) -> list[tuple[str, Source | None, int]]:
    """Return what a profile says of each kernel: a name, a line, and its products' operations."""
    if isinstance(phase, Chunks):
        return [each for step in phase.steps for each in described(step, value, phase.count)]
    if isinstance(phase, Jump | CommitStep):
        return [("(branches and loops)", None, 0)]
    if isinstance(phase, HostCall):
        op = dict(phase.node.attributes).get("of", phase.node.op)  # A complex op is wrapped.
        return [(f"{op} on NumPy", phase.node.source, 0)]
    source, times = phase.origin.source if phase.origin else None, f"{count} times " * (count > 1)
    if isinstance(phase, Routine):
        return [(phase.name, source, phase.operations)]
    if isinstance(phase, Contraction):
        sizes = list(map(value, phase.sizes))
        name = f"{phase.method.value} ({times}{'x'.join(map(str, sizes))})"
        operations = 4 if phase.method is Method.PAIRS else 2
        return [(name, source, operations * count * math.prod(sizes))]
    names = dict.fromkeys(x.op.name for x in members(phase.stores.values()) if x.inputs)
    names = {f"{phase.combine.name} over": None} | names if phase.combine else names
    return [(f"{' '.join(list(names)[:5]) or 'copy'} ({times}{value(phase.size)})", source, 0)]
