"""Programs: graphs made ready on a back end, and cached by structure."""

import contextlib
import gc
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from pullback._backends import reference
from pullback._backends.buffer import Value
from pullback._backends.staged import Placement, Staged
from pullback._base import timeline
from pullback._base.counters import totals
from pullback._graph import checks
from pullback._graph.graph import Graph
from pullback._graph.passes import simplify
from pullback._graph.places import places_of_outputs, with_scopes

Executable: TypeAlias = Callable[[Sequence[Any]], Sequence[Value]]
# Starts the work that fills a program's results, and overwrites inputs that nobody holds by then.
Launch: TypeAlias = Callable[[], None]

_MOST_PROGRAMS = 512


class FailedChecks(Exception):
    """The bad index of each check that failed, by its position in `checks_in`."""

    def __init__(self, indices: dict[int, int]) -> None:
        self.indices = indices


class Program:
    """A graph that is compiled or interpreted. With a `placement`, its results have `places`."""

    def __init__(self, graph: Graph, native: bool, placement: Placement | None = None) -> None:
        self._native = native
        self._output_count = len(graph.outputs)
        self._valid = [checks.valid_range(check) for check, _ in checks.checks_in(graph.nodes)]
        self.places = places_of_outputs(graph, placement.given) if placement else []
        self.executable: Executable | Staged
        graph = checks.inline_with_checks(with_scopes(graph) if native and placement else graph)
        if not native:
            self.executable = reference.prepare(graph)
        elif placement:
            self.executable = Staged(graph, placement, self.places)
        else:
            from pullback._backends import cpu  # LLVM is slow to import.

            self.executable = cpu.prepare(simplify(graph, reference.compute))
        totals.compilations += native

    def __call__(self, inputs: Sequence[Value]) -> tuple[Sequence[Value], Launch | None]:
        """Return the results. If a launch comes with them, they are empty until it is called."""
        executable, count = self.executable, self._output_count
        outputs: Sequence[Value]
        if self._native:
            totals.compiled_runs += 1
        else:
            totals.interpreted_runs += 1
        if isinstance(executable, Staged):
            self._check(zip(executable.early, executable.early_bounds(inputs), strict=True))
            outputs, launch = executable.start(inputs)
            self._check(zip(executable.late, outputs[count:], strict=True))
            return outputs[:count], launch
        outputs = executable(inputs)
        if self._valid:
            self._check(enumerate(outputs[count:]))
        return outputs[:count], None

    def _check(self, bounds: Iterable[tuple[int, Value]]) -> None:
        failed = {}
        for position, bound in bounds:
            if (index := bound.view().item()) not in self._valid[position // 2]:
                failed[position // 2] = index
        if failed:
            raise FailedChecks(failed)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Compiling makes many objects and few cycles. Looking for those would add an eighth to it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class ProgramCache:
    """The programs, compiled or interpreted, that were used last."""

    def __init__(self, native: bool) -> None:
        self._native = native
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()
        self._latest: Program | None = None

    def find(self, key: Hashable) -> Program | None:
        program = self._programs.get(key)
        if program is not None and program is not self._latest:  # A long key is dear to hash.
            self._programs[key] = self._latest = self._programs.pop(key, program)
        return program

    def add(self, key: Hashable, graph: Graph, placement: Placement | None) -> Program:
        with timeline.noting("(compiling)"), _without_collections():
            self._programs[key] = self._latest = program = Program(graph, self._native, placement)
        if len(self._programs) > _MOST_PROGRAMS:
            self._programs.popitem(last=False)
        return program


compiled, interpreted = ProgramCache(native=True), ProgramCache(native=False)
