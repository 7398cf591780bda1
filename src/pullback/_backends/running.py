"""Programs: graphs that are ready to run on a back end, and how each kind runs."""

import copy
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from pullback._backends import reference
from pullback._backends.buffer import Buffer, Value
from pullback._backends.templates import Usage
from pullback._base.counters import totals
from pullback._base.picking import picker
from pullback._graph import checks
from pullback._graph.graph import Graph
from pullback._graph.node import Node
from pullback._graph.resizing import Resizing
from pullback._graph.sizes import Values, hint_of
from pullback._graph.types import TensorType

# Ends a run, and overwrites inputs. It takes other memory for the outputs that must not. If a
# signal's handler raises when all is written, it returns that exception.
Commit: TypeAlias = Callable[[Mapping[int, Buffer]], BaseException | None]
# For some outputs, by position, the input whose memory it may take.
Pairs: TypeAlias = Mapping[int, int]

_MOST_TABLES, _LARGEST_SPARE = 8, 2**12


class FailedChecks(Exception):
    """The bad index of each check that failed, by its position in `checks_in`."""

    def __init__(self, indices: dict[int, int]) -> None:
        self.indices = indices


class Program:
    """A graph that is ready to run. If devices are in use, its results have `places`.

    Each output in `overwrites` takes the memory of an input. The others are `fresh`.
    """

    usage: Usage | None = None  # If its code serves other sizes too.
    is_from_disk = False  # It then knows too little for a profile.

    def __init__(self, graph: Graph, places: Sequence[str | None]) -> None:
        self.places = places
        self.overwrites: dict[int, int] = {}
        self.overwritten = picker(())  # From the inputs to those that it takes.
        self.fresh: Sequence[int] = range(len(graph.outputs))
        self.order: Sequence[int] = ()  # For its caller, to find the nodes of a failed check.
        self.take_checks(graph)

    def take_checks(self, graph: Graph) -> None:
        found = list(checks.checks_in(graph.nodes))
        self._holders = list(dict.fromkeys(holder for _, holder in found))
        self._valid = [checks.valid_range(check) for check, _ in found]
        self._resized: Resizing | None = None

    @property
    def nodes(self) -> list[Node]:
        """Those that hold a check. They speak of the lines that first made this graph."""
        return list(map(self._resized.alone, self._holders)) if self._resized else self._holders

    def start(self, inputs: list[Any]) -> tuple[list[Value], Commit | None]:
        """Do all that can fail, and return the fresh outputs. A commit may have to fill them."""
        raise NotImplementedError

    def _check(self, bounds: Sequence[Value | None]) -> None:
        failed = {}
        for position, bound in enumerate(bounds):
            if bound and (index := bound.integer()) not in self._valid[position // 2]:
                failed[position // 2] = index
        if failed:
            raise FailedChecks(failed)


class Interpreted(Program):
    def __init__(self, graph: Graph, places: Sequence[str | None]) -> None:
        super().__init__(graph, places)
        self.executable = reference.prepare(checks.inline_with_checks(graph))

    def start(self, inputs: list[Any]) -> tuple[list[Value], None]:
        totals.interpreted_runs += 1
        outputs, count = self.executable(inputs), len(self.fresh)
        self._check(outputs[count:])
        return [*outputs[:count]], None


class Shared:
    """An executable, and the canonical order of its inputs and outputs."""

    def __init__(self, executable: Any, inputs: list[int], outputs: list[int]) -> None:
        self.executable, self.inputs, self.outputs = executable, inputs, outputs
        self.identity = os.urandom(16)


class Binding(NamedTuple):
    """How a program calls an executable, whose outputs are results and then checks' bounds."""

    reads: list[int]  # For each of the executable's inputs, the program's.
    slots: list[int]  # For each of the program's outputs, the executable's.
    checked: list[int]  # For each bound, its position among the distinct ones.
    types: list[TensorType]  # Those of the outputs.


class Native(Program):
    def __init__(self, graph: Graph, shared: Shared, binding: Binding) -> None:
        super().__init__(graph, ())
        self.shared, self.binding = shared, binding
        reads, slots, checked, types = binding
        self.executable = self.shared.executable
        taken = self.executable.overwrites
        self.overwrites = {n: reads[taken[slot]] for n, slot in enumerate(slots) if slot in taken}
        self.overwritten = picker(self.overwrites.values())
        made = [n for n in range(len(slots)) if n not in self.overwrites]
        self.fresh = [n for n in made if n < len(graph.outputs)]
        self._bounds = picker(len(self.fresh) + n for n in checked)
        # The executable's arguments, as positions among the inputs and then the buffers made.
        homes = self.overwrites | {n: k for k, n in enumerate(made, len(graph.parameters))}
        self._arguments = picker(reads + [homes[n] for n in sorted(homes, key=slots.__getitem__)])
        self._bases = [1 + len(reads) + slot for slot in slots]
        self._take([types[n] for n in made])

    def resized(self, values: Values, usage: Usage) -> "Native":
        twin, resized = copy.copy(self), Resizing(values)
        twin.executable, twin.usage = self.executable.resized(values), usage
        twin._valid, twin._resized = list(map(resized, self._valid)), resized
        twin._take([resized(type) for type, _ in self._types])
        return twin

    def _take(self, types: list[TensorType]) -> None:
        self._types = [(type, hint_of(type.nbytes)) for type in types]
        self._large = [n for n, (_, size) in enumerate(self._types) if size > _LARGEST_SPARE]
        self._spares: list[list[Any]] = []  # The small outputs of the last two runs.
        self._tables: list[tuple[list[int], Any]] = []  # A steady loop uses a few in turn.

    def start(self, inputs: list[Any]) -> tuple[list[Value], Commit | None]:
        totals.compiled_runs += 1
        executable, count = self.executable, len(self.fresh)
        made = self._memory()
        addresses = [buffer.address for buffer in inputs]
        addresses += [buffer.address for buffer in made]
        for known, table in self._tables:  # noqa: B007
            if known == addresses:
                break
        else:
            table = executable.bases(self._arguments(addresses))
            self._tables = [(addresses, table), *self._tables[: _MOST_TABLES - 1]]
        bases = table[:]
        arena = executable.compute(bases)
        if self._valid:
            self._check(self._bounds(made))

        def commit(elsewhere: Mapping[int, Buffer]) -> BaseException | None:
            for position, buffer in elsewhere.items():
                bases[self._bases[position]] = buffer.address
            try:
                executable.commit(bases, arena)
            except BaseException as error:
                if not executable.has_committed(bases):
                    raise
                return error
            return None

        return made[:count], commit if self.overwrites else None

    def _memory(self) -> list[Any]:
        """Return a buffer for each output. Using a small one again is ten times as quick."""
        try:
            made = self._spares.pop(-2)  # The last run's are often inputs of this one.
        except IndexError:
            made = [None] * len(self._types)
        # A spare that nobody holds is only in the list and the argument of `getrefcount`.
        if sum(counts := [*map(sys.getrefcount, made)]) > 2 * len(made):
            for n, count in enumerate(counts):
                if count > 2:
                    made[n] = Buffer(*self._types[n])
        spares = made.copy()
        for n in self._large:
            spares[n] = None
        self._spares.append(spares)
        return made
