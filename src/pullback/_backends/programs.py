"""Compiling a graph into a program, and caching it by the graph's structure."""

import weakref
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

from pullback._backends import reference
from pullback._backends.running import Binding, Interpreted, Native, Pairs, Program, Shared
from pullback._backends.staged import Placed, Placement, Staged
from pullback._backends.templates import Family
from pullback._base import timeline
from pullback._base.collector import without_collections
from pullback._base.counters import totals
from pullback._graph import checks, stages
from pullback._graph.canonical import canonical
from pullback._graph.graph import Graph
from pullback._graph.passes import simplify
from pullback._graph.places import places_of_outputs, with_scopes
from pullback._graph.resizing import Resizing
from pullback._graph.sizes import Values
from pullback._graph.skeletons import skeleton_of

_MOST_PROGRAMS, _MOST_FAMILIES = 512, 64


class ProgramCache:
    """The programs, compiled or interpreted, that were used last.

    A step that is traced, followed or replayed has three keys. Their programs share one executable,
    which is found by the canonical form of the simplified graph.
    """

    def __init__(self, native: bool) -> None:
        self._native = native
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()
        self._shared = weakref.WeakValueDictionary[Hashable, Shared]()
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
        from pullback._backends.cpu import stored  # LLVM is slow to import.

        path = stored.path_for(graph, pairs)
        if path and not timeline.profiles and (found := stored.read(path, graph, self._shared)):
            return found
        program = self._new(graph, pairs, None)
        if path and isinstance(program, Native):
            stored.write(path, program, self._shared)
        return program

    def _family(self, structure: Hashable, pairs: Pairs) -> Family:
        key = structure, *pairs.items()
        self._families[key] = family = self._families.pop(key, None) or Family()
        if len(self._families) > _MOST_FAMILIES:
            self._families.popitem(last=False)
        return family

    def _new(self, graph: Graph, pairs: Pairs, placement: Placement | None) -> Program:
        places = places_of_outputs(graph, placement.given) if placement else []
        if not self._native:
            return Interpreted(graph, places)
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
        shared, reads, slots = self._executable(inlined, len(results), pairs, placement, places)
        checked, types = [distinct[x] for x in bounds], [x.type for x in inlined.outputs]
        binding = Binding(reads, slots, checked, types)
        return (
            Placed(graph, places, shared, binding) if placement else Native(graph, shared, binding)
        )

    def _executable(
        self,
        graph: Graph,
        results: int,
        pairs: Pairs,
        placement: Placement | None,
        places: Sequence[str | None],
    ) -> tuple[Shared, list[int], list[int]]:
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
            shared = Shared(executable, [used[n] for n in inputs], outputs)
            self._shared[tuple(key)] = shared
        reads = [ours for _, ours in sorted(zip(shared.inputs, inputs, strict=True))]
        slots = [theirs for _, theirs in sorted(zip(outputs, shared.outputs, strict=True))]
        return shared, reads, slots


compiled, interpreted = ProgramCache(native=True), ProgramCache(native=False)
