"""One traced call, and the recording from which later calls are replayed."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from pullback._base import trees
from pullback._base.source import Source, here
from pullback._capture.survey import Survey, is_immutable
from pullback._capture.template import Reference, Template
from pullback._capture.tracer import Tracer
from pullback._graph.graph import Graph, outline, uncomputed
from pullback._graph.node import Node
from pullback._runtime import pending
from pullback._runtime.context import context, rebind_to_results
from pullback._tensor.applying import nodes_of_call, wrap
from pullback._tensor.tensor import Tensor


@dataclasses.dataclass
class Recording:
    """What a call does, in terms of its tensors.

    These are numbered: the survey's, then `hidden`, then those from `hosts`, then the new ones.
    """

    graph: Graph
    surveyed: int
    hidden: list[Tensor]  # Captured tensors that no survey meets, then constants.
    captured: list[tuple[Tensor, Any]]  # The former, with their types.
    hosts: list[Callable[[], Tensor]]
    operands: list[int]
    writes: list[int]  # Tensors changed in place. The first outputs are their new values.
    assigned: list[int]  # Places of the survey that were given another object.
    template: Template  # The result, or with any `assigned`, a tuple of it and their values.
    pinned: list[Any]

    def fits(self, survey: Survey) -> bool:
        return not self.captured or all(
            tensor._node.type == type and id(tensor) not in survey.positions
            for tensor, type in self.captured
        )

    def first_difference(self, other: "Recording") -> Source | None:
        """Return the line of the first op that differs in another trace of the same call."""
        for ours, theirs, our_inputs, their_inputs in zip(
            self.graph.nodes, other.graph.nodes, self._inputs(), other._inputs(), strict=False
        ):
            if (ours.op, ours.attributes, our_inputs) != (
                theirs.op,
                theirs.attributes,
                their_inputs,
            ):
                return theirs.source
        return None if self._summary() == other._summary() else here()

    def _operand_values(self) -> list[Any]:
        """Describe each operand: a constant by its value, and any other by where it is from."""
        described: dict[int, Any] = {
            number: tensor._node.value.view().tobytes()
            for number, tensor in enumerate(self.hidden, self.surveyed)
            if number >= self.surveyed + len(self.captured)
        }
        described |= {n: x._node for n, (x, _) in enumerate(self.captured, self.surveyed)}
        return [described.get(number, number) for number in self.operands]

    def _inputs(self) -> list[list[Any]]:
        values = dict(zip(self.graph.parameters, self._operand_values(), strict=True))
        return [[values.get(operand) for operand in node.inputs] for node in self.graph.nodes]

    def _summary(self) -> tuple[Any, ...]:
        leaves: list[Any] = []
        trees.transform(self.template.tree, lambda leaf: leaves.append(repr(leaf)), {})
        return self.graph, self._operand_values(), self.writes, self.assigned, leaves

    def replay(
        self, survey: Survey, is_whole_step: bool, from_hosts: list[Tensor] | None = None
    ) -> tuple[Any, list[Node]]:
        """Return the call's result, and the nodes that it left pending."""
        if from_hosts is None:
            from_hosts = [function() for function in self.hosts]
        tensors = survey.tensors + self.hidden + from_hosts
        operands = [tensors[number]._node for number in self.operands]
        computed = pending.call_at_once(self.graph, operands) if is_whole_step else None
        if (outputs := computed) is None:
            call, outputs = nodes_of_call(self.graph, operands)
            for tape in context.tapes:
                tape.record(call, outputs)
        if self.writes:
            rebind_to_results([tensors[number] for number in self.writes], outputs)
        tensors += map(wrap, outputs[len(self.writes) :])
        if not is_whole_step:
            pending.limit()
        result = self.template.filled(tensors, survey.values)
        if self.assigned:
            result, *values = result
            for position, value in zip(self.assigned, values, strict=True):
                survey.assign(position, value)
        return result, [] if computed else outputs


class Trace(Tracer):
    """Watches one call run on its real tensors."""

    def recording(self, result: Any, before: Survey, after: Survey) -> Recording | None:
        """Return the call's recording, and undo its changes so that a replay can make them."""
        assigned = before.reassigned(after)
        references: list[tuple[Reference, Tensor]] = []

        def refer(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                self.see(leaf)
                if id(leaf) not in self.outer and _is_state(leaf):
                    self.refuse("makes a buffer or a frozen tensor")
                references.append((Reference(-1, is_tensor=True), leaf))
                if id(leaf) not in self.outer and type(leaf) is not Tensor:
                    references[-1][0].kind = type(leaf)
                return references[-1][0]
            if not is_immutable(leaf):
                self.refuse(f"returns or stores a new {type(leaf).__name__}")
            return leaf

        existing = {
            identity: Reference(position, is_tensor=False)
            for identity, position in before.positions.items()
            if not isinstance(before.values[position], Tensor)
        }
        kept = (result, *[after.values[position] for position in assigned]) if assigned else result
        template = trees.transform(kept, refer, existing)
        if self.refusal:
            return None

        changed = list(self.writes())
        fresh = [tensor for _, tensor in references if id(tensor) not in self.outer]
        from_hosts = [tensor for _, tensor in self.hosts]
        outputs = [tensor._node for tensor in changed + fresh]
        owners = {placeholder: tensor for tensor, _, placeholder in self.outer.values()}
        work = outline(uncomputed(outputs, owners), outputs)
        constants = {node: wrap(node) for node in work.inputs if node not in owners}
        provided = set(map(id, before.tensors + from_hosts))
        captured = [tensor for tensor in owners.values() if id(tensor) not in provided]
        hidden = captured + list(constants.values())
        inputs = before.tensors + hidden + from_hosts
        number = {id(tensor): position for position, tensor in enumerate(inputs)}
        made = dict(zip(map(id, fresh), itertools.count(len(inputs))))
        for reference, tensor in references:
            reference.position = (number if id(tensor) in self.outer else made)[id(tensor)]
        for tensor, original, _ in self.outer.values():
            tensor._node = original
        return Recording(
            Graph(work),
            len(before.tensors),
            hidden,
            [(tensor, tensor._node.type) for tensor in captured],
            [function for function, _ in self.hosts],
            [number[id((owners if node in owners else constants)[node])] for node in work.inputs],
            [number[id(tensor)] for tensor in changed],
            assigned,
            Template(template),
            before.pinned,
        )


def _is_state(tensor: Tensor) -> bool:
    return tensor._frozen or (type(tensor) is not Tensor and not tensor._is_parameter)
