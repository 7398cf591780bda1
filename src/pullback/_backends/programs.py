"""Programs: graphs made ready on a back end, and cached by structure."""

import copy
import os
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from pullback._backends import reference
from pullback._backends.buffer import Buffer, Value
from pullback._backends.staged import Placement, Staged
from pullback._backends.templates import Family, Usage
from pullback._base import timeline
from pullback._base.collector import without_collections
from pullback._base.counters import totals
from pullback._base.picking import picker
from pullback._graph import checks, stages
from pullback._graph.canonical import canonical
from pullback._graph.graph import Graph
from pullback._graph.node import Node
from pullback._graph.passes import simplify
from pullback._graph.places import places_of_outputs, with_scopes
from pullback._graph.resizing import Resizing
from pullback._graph.sizes import Values, hint_of
from pullback._graph.skeletons import skeleton_of
from pullback._graph.types import TensorType

# Ends a run, and overwrites inputs. It takes other memory for the outputs that must not. If a
# signal's handler raises when all is written, it returns that exception.
Commit: TypeAlias = Callable[[Mapping[int, Buffer]], BaseException | None]
# For some outputs, by position, the input whose memory it may take.
Pairs: TypeAlias = Mapping[int, int]

_MOST_PROGRAMS, _MOST_FAMILIES, _MOST_TABLES, _LARGEST_SPARE = 512, 64, 16, 2**12


class FailedChecks(Exception):
    """The bad index of each check that failed, by its position in `checks_in`."""

    def __init__(self, indices: dict[int, int]) -> None:
        self.indices = indices


class Program:
    """A graph that is ready to run. With a `placement`, its results have `places`.

    Each output in `overwrites` takes the memory of an input. The others are `fresh`.
    """

    usage: Usage | None = None  # If its code serves other sizes too.
    is_from_disk = False  # It then knows too little for a profile.

    def __init__(self, graph: Graph, placement: Placement | None) -> None:
        self.places = places_of_outputs(graph, placement.given) if placement else []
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

    def start(self, inputs: list[Any]) -> tuple[Sequence[Value], Commit | None]:
        """Do all that can fail, and return the fresh outputs. A commit may have to fill them."""
        raise NotImplementedError

    def _check(self, bounds: Sequence[Value | None]) -> None:
        failed = {}
        for position, bound in enumerate(bounds):
            if bound and (index := bound.integer()) not in self._valid[position // 2]:
                failed[position // 2] = index
        if failed:
            raise FailedChecks(failed)


class _Interpreted(Program):
    def __init__(self, graph: Graph, placement: Placement | None) -> None:
        super().__init__(graph, placement)
        self.executable = reference.prepare(checks.inline_with_checks(graph))

    def start(self, inputs: list[Any]) -> tuple[Sequence[Value], None]:
        totals.interpreted_runs += 1
        outputs, count = self.executable(inputs), len(self.fresh)
        self._check(outputs[count:])
        return outputs[:count], None


class _Shared:
    """An executable, and the canonical order of its inputs and outputs."""

    def __init__(self, executable: Any, inputs: list[int], outputs: list[int]) -> None:
        self.executable, self.inputs, self.outputs = executable, inputs, outputs
        self.identity = os.urandom(16)


class _Binding(NamedTuple):
    """Which input of a program each of an executable's is, and where each output is found."""

    shared: _Shared
    reads: list[int]
    slots: list[int]


class _Native(Program):
    def __init__(
        self, graph: Graph, binding: _Binding, checked: list[int], types: list[TensorType]
    ) -> None:
        super().__init__(graph, None)
        self.shared, reads, slots = binding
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
        self.how = reads, slots, checked, types
        self._take([types[n] for n in made])

    def resized(self, values: Values, usage: Usage) -> "_Native":
        twin, resized = copy.copy(self), Resizing(values)
        twin.executable, twin.usage = self.executable.resized(values), usage
        twin._valid, twin._resized = list(map(resized, self._valid)), resized
        twin._take([resized(type) for type, _ in self._types])
        return twin

    def _take(self, types: list[TensorType]) -> None:
        self._types = [(type, hint_of(type.nbytes)) for type in types]
        self._large = [n for n, (_, size) in enumerate(self._types) if size > _LARGEST_SPARE]
        self._spares: list[list[Any]] = []  # The small outputs of the last two runs.
        self._tables: dict[tuple[int, ...], Any] = {}  # A steady loop takes turns among a few.

    def start(self, inputs: list[Any]) -> tuple[Sequence[Value], Commit | None]:
        totals.compiled_runs += 1
        executable, count = self.executable, len(self.fresh)
        made = self._memory()
        addresses = tuple([buffer.address for buffer in inputs + made])
        if (table := self._tables.get(addresses)) is None:
            if len(self._tables) >= _MOST_TABLES:
                self._tables.clear()
            table = self._tables[addresses] = executable.bases(self._arguments(addresses))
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

    def _memory(self) -> list[Buffer]:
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


class _Placed(Program):
    def __init__(
        self, graph: Graph, placement: Placement, binding: _Binding, checked: list[int]
    ) -> None:
        super().__init__(graph, placement)
        self._shared, self._reads, slots = binding
        self.executable: Staged = self._shared.executable
        count = len(graph.outputs)
        self._slots, self._bounds = slots[:count], [slots[count + n] - count for n in checked]

    def start(self, inputs: list[Any]) -> tuple[Sequence[Value], Commit | None]:
        totals.compiled_runs += 1
        staged, inputs = self.executable, [inputs[n] for n in self._reads]
        self._check_some(staged.early, staged.early_bounds(inputs))
        outputs, launch = staged.start(inputs)
        self._check_some(staged.late, outputs[len(self._slots) :])
        return [outputs[slot] for slot in self._slots], (lambda _: launch()) if launch else None

    def _check_some(self, slots: list[int], bounds: list[Value]) -> None:
        self._check(list(map(dict(zip(slots, bounds, strict=True)).get, self._bounds)))


class ProgramCache:
    """The programs, compiled or interpreted, that were used last.

    A step that is traced, followed or replayed has three keys. Their programs share one executable,
    which is found by the canonical form of the simplified graph.
    """

    def __init__(self, native: bool) -> None:
        self._native = native
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()
        self._shared = weakref.WeakValueDictionary[Hashable, _Shared]()
        self._latest: Program | None = None
        self._families: OrderedDict[Hashable, Family] = OrderedDict()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._programs

    def find(self, key: Hashable) -> Program | None:
        program = self._programs.get(key)
        if program is not None and program is not self._latest:  # A long key is slow to hash.
            self._programs[key] = self._latest = self._programs.pop(key, program)
        if program is not None and (
            program.usage.is_steady()
            if program.usage
            else program.is_from_disk and timeline.profiles
        ):
            return None  # Its caller adds it again.
        return program

    def add(
        self,
        key: Hashable,
        graph: Graph,
        pairs: Pairs,
        placement: Placement | None,
        values: Values | None = None,
    ) -> Program:
        """If the graph's sizes vary, the program is for their `values`."""
        # Compiling makes many objects and few cycles. Looking for those would add an eighth to it.
        with timeline.noting("(compiling)"), without_collections():
            if not self._native or placement:
                program = self._new(graph, pairs, placement)
            elif key in self:
                program = self._through_disk(Resizing(values)(graph) if values else graph, pairs)
            else:
                program = self._for_any_size(graph, pairs, values)
        self._programs[key] = self._latest = program
        if len(self._programs) > _MOST_PROGRAMS:
            self._programs.popitem(last=False)
        return program

    def _for_any_size(self, graph: Graph, pairs: Pairs, values: Values | None) -> Program:
        def compile(graph: Graph) -> Program:
            return self._new(graph, pairs, None)

        program: Program | None
        if values:
            if program := self._family(graph, pairs).for_values(graph, values, compile):
                return program
            graph = Resizing(values)(graph)
        structure, numbers = skeleton_of(graph)
        family, before = self._family(structure, pairs), totals.compilations
        if program := family.for_numbers(graph, numbers, compile):
            program.take_checks(graph)
            return program
        program = self._through_disk(graph, pairs)
        family.compilations += totals.compilations > before
        return program

    def _through_disk(self, graph: Graph, pairs: Pairs) -> Program:
        from pullback._backends.cpu import stored
        from pullback._backends.cpu.executable import Executable

        path = stored.path_for(graph, pairs)
        if step := None if timeline.profiles else path and stored.read(path):
            shared = self._shared.get(step.identity)
            if not shared and (executable := Executable.of(step.schedule, step.overwrites)):
                shared = self._shared[step.identity] = _Shared(executable, [], [])
                totals.compilations += 1
            if shared:
                reads, slots, checked, types = step.how
                program = _Native(graph, _Binding(shared, reads, slots), checked, types)
                program.is_from_disk = True
                return program
        made = self._new(graph, pairs, None)
        if path and isinstance(made, _Native):
            self._shared[made.shared.identity], code = made.shared, made.executable
            stored.write(
                path, stored.Step(made.shared.identity, code.schedule, code.overwrites, made.how)
            )
        return made

    def _family(self, structure: Hashable, pairs: Pairs) -> Family:
        key = structure, *pairs.items()
        self._families[key] = family = self._families.pop(key, None) or Family()
        if len(self._families) > _MOST_FAMILIES:
            self._families.popitem(last=False)
        return family

    def _new(self, graph: Graph, pairs: Pairs, placement: Placement | None) -> Program:
        if not self._native:
            return _Interpreted(graph, placement)
        inlined = checks.inline_with_checks(with_scopes(graph) if placement else graph)
        inlined = stages.settled(inlined, placement.given) if placement else inlined
        inlined = simplify(inlined, reference.compute)
        # A backward pass repeats the checks of its forward pass, and one bound serves both.
        results, bounds = (
            inlined.outputs[: len(graph.outputs)],
            inlined.outputs[len(graph.outputs) :],
        )
        distinct = {node: n for n, node in enumerate(dict.fromkeys(bounds))}
        if len(distinct) < len(bounds):
            inlined = Graph.between(inlined.parameters, [*results, *distinct])
        places = places_of_outputs(graph, placement.given) if placement else []
        binding = self._bound(inlined, len(results), pairs, placement, places)
        checked = [distinct[node] for node in bounds]
        if placement:
            return _Placed(graph, placement, binding, checked)
        return _Native(graph, binding, checked, [node.type for node in inlined.outputs])

    def _bound(
        self,
        graph: Graph,
        results: int,
        pairs: Pairs,
        placement: Placement | None,
        places: Sequence[str | None],
    ) -> _Binding:
        """Find or compile the executable of a graph whose outputs are `results`, then bounds."""
        structure, inputs, outputs = canonical(graph, results)
        rank = {position: n for n, position in enumerate(inputs)}
        key: list[Hashable] = [structure, *[rank.get(pairs.get(n, -1)) for n in outputs]]
        if placement:
            key += placement.default, *[placement.given[n] for n in inputs]
            key += [places[n] for n in outputs[:results]]
            key += [placement.rows[n] for n in inputs] if placement.rows else ()
        if (shared := self._shared.get(tuple(key))) is None:
            # The executable keeps the graph's own order, which is the same in every process.
            used = {position: n for n, position in enumerate(sorted(inputs))}
            if len(used) < len(graph.parameters):
                graph = Graph.between([graph.parameters[n] for n in used], graph.outputs)
            pairs = {output: used[n] for output, n in pairs.items() if n in used}
            if placement:
                executable: Any = Staged(graph, placement.of_inputs(used), places, pairs)
            else:
                from pullback._backends import cpu  # LLVM is slow to import.

                executable = cpu.prepare(graph, pairs)
            totals.compilations += 1
            shared = _Shared(executable, [used[n] for n in inputs], outputs)
            self._shared[tuple(key)] = shared
        reads = [ours for _, ours in sorted(zip(shared.inputs, inputs, strict=True))]
        slots = [theirs for _, theirs in sorted(zip(outputs, shared.outputs, strict=True))]
        return _Binding(shared, reads, slots)


compiled, interpreted = ProgramCache(native=True), ProgramCache(native=False)
