"""Programs: graphs made ready on a back end, and cached by structure."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

from pullback._backends import reference
from pullback._backends.buffer import Buffer
from pullback._counters import totals
from pullback._graph import checks
from pullback._graph.graph import Graph, Outline
from pullback._graph.passes import simplify

Executable: TypeAlias = Callable[[Sequence[Buffer]], list[Buffer]]

_MOST_PROGRAMS = 512


class FailedChecks(Exception):
    """The bad index of each check that failed, by its position in `checks_in`."""

    def __init__(self, indices: dict[int, int]) -> None:
        self.indices = indices


class Program:
    """A graph on the native back end, or on the reference one."""

    def __init__(self, graph: Graph, native: bool) -> None:
        self._native = native
        self._output_count = len(graph.outputs)
        self._valid = [checks.valid_range(check) for check, _ in checks.checks_in(graph.nodes)]
        graph = checks.inline_with_checks(graph)
        if native:
            from pullback._backends import cpu  # LLVM is slow to import.

            self.executable: Executable = cpu.prepare(simplify(graph, reference.compute))
            totals.compilations += 1
        else:
            self.executable = reference.prepare(graph)

    def __call__(self, inputs: Sequence[Buffer]) -> list[Buffer]:
        outputs = self.executable(inputs)
        if self._native:
            totals.compiled_runs += 1
        else:
            totals.interpreted_runs += 1
        failed = {}
        for position, bound in enumerate(outputs[self._output_count :]):
            if (index := bound.view().item()) not in self._valid[position // 2]:
                failed[position // 2] = index
        if failed:
            raise FailedChecks(failed)
        return outputs[: self._output_count]


class ProgramCache:
    """The programs of one back end that were used last."""

    def __init__(self, native: bool) -> None:
        self._native = native
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()

    def find(self, outline: Outline) -> Program | None:
        program = self._programs.pop(outline.key, None)
        if program is not None:
            self._programs[outline.key] = program
        return program

    def add(self, outline: Outline, graph: Graph) -> Program:
        self._programs[outline.key] = program = Program(graph, self._native)
        if len(self._programs) > _MOST_PROGRAMS:
            self._programs.popitem(last=False)
        return program


compiled, interpreted = ProgramCache(native=True), ProgramCache(native=False)
