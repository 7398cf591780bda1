"""Bound steps: a whole graph run on computed tensors, with no node for any weight."""

import sys
from collections.abc import Sequence
from operator import attrgetter

from pullback._backends import programs
from pullback._backends.buffer import Buffer, Value, launching
from pullback._graph.graph import Graph
from pullback._runtime import pending
from pullback._runtime.context import Handle, rebind
from pullback._runtime.transaction import CommitPoint

_node, _value = attrgetter("_node"), attrgetter("_node.value")


class Bound:
    """The graph's first outputs are the new values of the tensors that the step changes.

    `replaced` gives for each of those the position of its old value among the inputs, or None.
    """

    def __init__(self, graph: Graph, replaced: Sequence[int | None]) -> None:
        self._graph = graph
        pairs = {output: n for output, n in enumerate(replaced) if n is not None}
        key = graph, tuple(pairs.items())
        self._program = program = programs.compiled.find(key) or pending.compile_into(
            programs.compiled, key, graph, pairs, None
        )
        self._sources = list(program.overwrites.values())
        self._not_in_place = [output for output in program.fresh if output < len(replaced)]

    def run(self, operands: Sequence[Handle], changed: Sequence[Handle]) -> Sequence[Value] | None:
        """Return the other outputs, or None if an operand is pending. Nothing can undo the run."""
        program = self._program
        with launching:
            inputs = list(map(_value, operands))
        if None in inputs:
            return None
        try:
            values, commit = program.start(inputs)
        except programs.FailedChecks as failed:
            raise pending.first_failure(self._graph.nodes, failed) from None
        if commit is not None:
            with CommitPoint() as point, launching:
                elsewhere = self._memory_for_held(operands, inputs)
                point.late = commit(elsewhere)
                for output, buffer in elsewhere.items():
                    self._replace(changed[output], buffer, output)
        for output, value in zip(self._not_in_place, values, strict=False):
            self._replace(changed[output], value, output)
        return values[len(self._not_in_place) :]

    def _memory_for_held(
        self, operands: Sequence[Handle], inputs: list[Value]
    ) -> dict[int, Buffer]:
        """A node that only its tensor holds stays, and its value changes where it is."""
        sources = self._sources
        # Each count includes the argument of `getrefcount`, and a value's includes `inputs`.
        of_nodes = list(map(sys.getrefcount, map(_node, map(operands.__getitem__, sources))))
        of_values = list(map(sys.getrefcount, map(inputs.__getitem__, sources)))
        if max(of_nodes) <= 2 and max(of_values) <= 3:
            return {}
        counts = zip(self._program.overwrites, sources, of_nodes, of_values, strict=True)
        return {
            output: Buffer(inputs[source].type)
            for output, source, of_node, of_value in counts
            if of_node > 2 or of_value > 3
        }

    def _replace(self, handle: Handle, value: Value, output: int) -> None:
        rebind(handle, pending.data(value, self._graph.outputs[output].source, None))
