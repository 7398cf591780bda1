"""The values of a step, with the ops that made them, through any calls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pullback._graph import ops, sizes
from pullback._graph.graph import Graph
from pullback._graph.node import Node
from pullback._graph.types import Dtype
from pullback._runtime.context import node_of
from pullback._tensor.applying import apply_several, call
from pullback._tensor.tensor import Tensor
from pullback.train._step.kinds import (
    CALLS,
    FIXED,
    Kind,
    Spread,
    spreads_in,
)

_DEEPEST = 10


class Value(NamedTuple):
    """A node of the step itself, or of a graph that it calls."""

    node: Node
    scope: "Scope"

    @property
    def kind(self) -> Kind:
        return self.spread.kind

    @property
    def spread(self) -> Spread:
        return self.scope.spreads.get(self.node, FIXED)

    @property
    def inputs(self) -> list["Value"]:
        return [Value(node, self.scope) for node in self.scope.inputs_of(self.node)]

    def tensor(self) -> Tensor:
        return self.scope.tensor_of(self.node)

    def opened(self) -> "Value":
        """Return the same value as the op that makes it, inside any calls."""
        node, scope = self
        while True:
            if node in scope.outermost.aliases:
                return Value(node, scope)
            if node in scope.arguments:
                node, scope = scope.arguments[node]
            elif node.op is ops.result and (made := scope.inputs_of(node)) and made[0].op in CALLS:
                scope = scope.entered(made[0])
                node = made[0]["graph"].outputs[node["index"]]
            else:
                return Value(node, scope)

    def number(self) -> float | None:
        """Return the Python number or constant that this is. A tensor may change, so is none."""
        node, scope = made = self.opened()
        if node.op is ops.convert and made.inputs and not self.kind:
            return made.inputs[0].number()
        if node.op is ops.identity and made.inputs and made.inputs[0].node.op is ops.size:
            return made.inputs[0].number()
        if node.op is ops.size and not node.shape:
            varying: float = sizes.call(_rounded, node["value"], node.dtype)
            return varying
        if node.op is ops.constant and not node.shape:
            return float(np.frombuffer(node["bits"], node.dtype)[0])
        if node.op is not ops.parameter or node.shape or node.value is None or self.kind:
            return None
        return float(node.value.view()) if node.serial > scope.outermost.start else None

    def key(self) -> Any:
        """Return a key that only equal values share."""
        return self._described(set(), _DEEPEST)

    def sources(self, depth: int = _DEEPEST) -> set[Any]:
        """Return the paths of the batch's tensors that it comes from, and where it slices them."""
        self._described(found := set[Any](), depth)
        return found

    def _described(self, sources: set[Any], depth: int) -> Any:
        step = self.scope.outermost
        if self.node in step.paths:
            sources.add(step.paths[self.node])
            return step.paths[self.node]
        if self.node in step.aliases:
            return step.aliases[self.node]._described(sources, depth)
        if (number := self.number()) is not None:
            return number
        if (inner := self.opened()) != self:
            return inner._described(sources, depth)
        node, inputs = self.node, self.inputs
        if node.op is ops.identity and inputs:
            return inputs[0]._described(sources, depth)
        if not (depth and inputs):
            return self
        is_part = node.op is ops.slice and self.kind is not Kind.ONE_SAMPLE
        if is_part and any(starts := tuple(sizes.decided(x.start) for x in node["ranges"])):
            sources.add(starts)
        return node.op, node.attributes, *[x._described(sources, depth - 1) for x in inputs]


def _rounded(number: float, dtype: Dtype) -> float:
    return float(np.asarray(number, dtype))


class Scope:
    """The nodes of one call of a graph."""

    outermost: "StepScope"
    spreads: dict[Node, Spread]
    arguments: dict[Node, Value]
    meaning: str | None = None  # What a loss has labelled this call with.

    def __init__(self, node: Node, caller: "Scope") -> None:
        operands = Value(node, caller).inputs
        self._op, self._graph = node.op, node["graph"]
        self.outermost = caller.outermost
        self.meaning = (dict(node.attributes).get("label") or [None])[0]
        self.spreads = spreads_in(self._graph, tuple([x.spread for x in operands]))
        self.arguments = dict(zip(self._graph.parameters, operands, strict=True))
        self._entered: dict[Node, Scope] = {}

    def inputs_of(self, node: Node) -> Sequence[Node]:
        return node.inputs

    def entered(self, node: Node) -> "Scope":
        if node not in self._entered:
            self._entered[node] = Scope(node, self)
        return self._entered[node]

    def close(self) -> None:
        """Let go of all nodes now. Held in a cycle, the old weights could not be overwritten."""
        for scope in self._entered.values():
            scope.close()
        vars(self).clear()

    def tensor_of(self, node: Node) -> Tensor:
        """Compute it by a second call, which merges with the first when the two are inlined."""
        if node in self.arguments:
            return self.arguments[node].tensor()
        if (key := ("part", node)) not in self._graph.derived:
            whole = Graph.between(self._graph.parameters, [node])
            used = {operand for each in whole.nodes for operand in each.inputs}
            pairs = zip(self._graph.parameters, whole.parameters, strict=True)
            needed = [ours for ours, theirs in pairs if theirs in used]
            self._graph.derived[key] = Graph.between(needed, [node]), needed
        part, needed = self._graph.derived[key]
        operands = [self.arguments[x].tensor() for x in needed]
        if self._op is ops.call:
            return call(part, list(map(node_of, operands)))[0]
        return apply_several(self._op, *operands, graph=part)[0]


class StepScope(Scope):
    """The nodes of the step itself, which began at the serial number `start`."""

    start: int
    paths: dict[Node, str]  # The batch's own tensors.
    aliases: dict[Node, Value]  # Those in another order of samples.
