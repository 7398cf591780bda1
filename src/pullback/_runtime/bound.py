"""Bound steps: a graph that ends its step runs at once, with no node for any weight."""

import copy
import functools
import sys
from collections.abc import Hashable, Sequence
from typing import Any

from pullback._backends import programs
from pullback._backends.buffer import Buffer, Value, launching
from pullback._backends.running import FailedChecks, Program
from pullback._graph import ops
from pullback._graph.graph import Graph, collected, subgraph, uncomputed
from pullback._graph.node import Node
from pullback._graph.resizing import Resizing
from pullback._graph.sizes import Values
from pullback._runtime import pending
from pullback._runtime.context import context, rebind
from pullback._runtime.transaction import CommitPoint, shorten_journal


class Bound:
    """The graph's first outputs are the new values of the tensors that the step changes.

    `operands` and `changed` are positions among the objects of a run.
    """

    def __init__(self, graph: Graph, operands: list[int], changed: list[int]) -> None:
        self._graph, self.operands, self.changed = graph, operands, changed
        inputs = {number: n for n, number in enumerate(operands)}
        self._pairs = {output: inputs[x] for output, x in enumerate(changed) if x in inputs}
        self._form: Hashable = object()
        self._values: Values | None = None

    def at(self, values: Values) -> "Bound":
        """Return it for some values of its graph's sizes."""
        twin = copy.copy(self)
        twin._form, twin._values = (self._form, *values.variables), values
        return twin

    @functools.cached_property
    def graph(self) -> Graph:
        """The graph at its values, which a run alone does not need."""
        return Resizing(self._values)(self._graph) if self._values else self._graph

    def run(self, objects: Sequence[Any], nodes: list[Node]) -> list[Value] | None:
        """Run the graph on its operands and then `nodes`, with the step's pending work.

        It returns the other outputs, and empties `nodes`, since an old value is overwritten only
        if nobody holds it. If an operand is pending work from before the step, it returns None.
        """
        state = context.__dict__
        step = state["transaction"]
        with launching:
            inputs, others = [objects[n]._node.value for n in self.operands], []
            if nodes:
                inputs += [node.value for node in nodes]
            if state["pending"]:
                if (others := step.roots()) is None:
                    others = pending.held()
                elif not all(inputs):
                    return None
            if others or not all(inputs):
                nodes[:0] = [objects[n]._node for n in self.operands]
                program, inputs = self._with_pending(nodes, others)
            else:
                program = programs.compiled.find(self._form) or pending.compile_into(
                    programs.compiled, self._form, self._graph, self._pairs, None, self._values
                )
        nodes.clear()
        step.failures = BaseException
        try:
            values, commit = program.start(inputs)
        except FailedChecks as failed:
            raise pending.first_failure(program.nodes, failed) from None
        with CommitPoint() as point, launching:
            # Those of `others` come last, and those of `changed` that have new memory first.
            end = len(values) - len(others)
            if others:
                for position, node in enumerate(others, end):
                    node.value, node.inputs = values[position], ()
                shorten_journal(step.start)
                pending.held()  # It forgets those, so that the end of the step finds no work.
            start = end - len(self._graph.outputs) + len(self.changed)
            new = dict(zip(program.fresh, values[:start], strict=False)) if start else {}
            if commit is not None:
                elsewhere = _memory_for_held(
                    program, [objects[n]._node for n in self.changed], inputs
                )
                point.late = commit(elsewhere)
                new |= elsewhere
            for output, value in new.items() if new else ():
                tensor = objects[self.changed[output]]
                rebind(tensor, pending.data(value, tensor._node.source, None))
        return values[start:end]

    def _with_pending(
        self, operands: list[Node], others: list[Node]
    ) -> tuple[Program, list[Value]]:
        work = collected(others + operands)
        key = self._form, len(others), work.key
        if (program := programs.compiled.find(key)) is None:
            nodes = uncomputed(work.outputs)
            if any(node.op is ops.parameter for node in nodes):
                raise pending.escaped()
            results = ops.results(call := ops.call(*operands, graph=self.graph))
            graph = Graph(subgraph([*nodes, call, *results], results + others, work.inputs))
            positions = {node: n for n, node in enumerate(work.inputs)}
            pairs = {
                output: positions[operands[n]]
                for output, n in self._pairs.items()
                if operands[n] in positions
            }
            program = pending.compile_into(programs.compiled, key, graph, pairs, None)
        return program, [node.value for node in work.inputs]


def _memory_for_held(program: Program, nodes: list[Node], inputs: list[Value]) -> dict[int, Buffer]:
    """A node that only its tensor holds stays, and its value changes where it is."""
    # Each count includes a list here and the argument of `getrefcount`, and a value's `inputs` too.
    values, count = program.overwritten(inputs), sys.getrefcount
    if sum(map(count, nodes)) + sum(map(count, values)) == 3 * len(nodes) + 4 * len(values):
        return {}
    of_nodes, of_values = list(map(count, nodes)), list(map(count, values))
    return {
        output: Buffer(inputs[source].type)
        for (output, source), of_value in zip(program.overwrites.items(), of_values, strict=True)
        if of_nodes[output] > 3 or of_value > 4
    }
