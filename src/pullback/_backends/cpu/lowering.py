"""From a graph to a list of kernels, by deciding which values are stored and which are fused.

Each node becomes a term. An elementwise op or a view only extends its inputs' terms, so it costs
nothing until something needs it in memory.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from pullback._backends.cpu import elementwise, views
from pullback._backends.cpu.layout import Layout, common_sizes
from pullback._backends.cpu.nests import FusedLoop
from pullback._backends.cpu.regions import HostCall, Step
from pullback._backends.cpu.target import Target
from pullback._backends.cpu.terms import Storage, Term, layouts, members, storages
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node, Op
from pullback._graph.sizes import is_size, length_of, span, typical
from pullback._graph.types import Shape

MOST_FUSED = 96
_CHEAP, _SHORT = 4, 16


class Lowering:
    """`rules` map each op that is not elementwise to `rule(lowering, node, **attributes)`.

    A rule returns a term, or a list of them for an op with several results. In the body of a loop,
    work on the `constants` alone is done only once.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Term],
        target: Target,
        rules: Mapping[Op, Callable[..., Any]],
        constants: Collection[Storage] = (),
    ) -> None:
        self.target, self.rules, self.constants = target, rules, set(constants)
        self.steps: list[Step] = []
        self.origin: Node | None = None  # What a profile is to blame for the next step.
        self._terms = dict(zip(graph.parameters, inputs, strict=True))
        self._copies: dict[tuple[Term, int], Term] = {}
        self._readers: defaultdict[Node, set[Node]] = defaultdict(set)
        for node in graph.nodes:
            for operand in node.inputs:
                self._readers[operand].add(node)

        results, several = set(graph.outputs), {}
        # Constants come first, so that a pad's fill is known when its input is stored.
        for node in sorted(graph.nodes, key=lambda node: node.op is not ops.constant):
            self.origin = node
            if node.op.has_several_results:
                several[node] = self._lowered(node)
                continue
            is_result = node.op is ops.result
            self._terms[node] = (
                several[node.inputs[0]][node["index"]] if is_result else self._lowered(node)
            )
            if node in results or self._is_worth_storing(node):
                self.load(node)
        self.outputs = self._distinct_outputs(graph, set(storages(inputs)))

    def term(self, node: Node) -> Term:
        term = self._terms[node]
        return self._copies.get((term, node.type.size), term)

    def readers(self, node: Node) -> Collection[Node]:
        return self._readers[node]

    def load(self, node: Node) -> Term:
        """Return a node's value as a load, with any layout."""
        term = self.term(node)
        if term.is_load:
            return term
        reader, self.origin = self.origin, node
        try:
            return self._stored(node, term)
        finally:
            self.origin = reader

    def _stored(self, node: Node, term: Term) -> Term:
        pads = [x for x in self._readers[node] if x.op is ops.pad and x.inputs[0] is node]
        if len(pads) != 1 or pads[0].inputs[1] not in self._terms or not node.type.size:
            return self.store(term, node.shape)
        # Putting it straight into its padded form spares a copy.
        (pad,) = pads
        self._copies[term, node.type.size] = inside = self.part(
            self.padded(pad), pad.shape, pad["ranges"]
        )
        return inside

    def padded(self, pad: Node) -> Term:
        """Return the result of a `pad`, which is written once however often it is asked for."""
        if pad not in self._terms:
            (x, fill), ranges, shape = pad.inputs, pad["ranges"], pad.shape
            whole = Storage(pad.type.size, pad.dtype).whole()
            for source, region in [*((fill, each) for each in _around(ranges, shape)), (x, ranges)]:
                if all(region):
                    sizes = tuple(map(length_of, region))
                    values = self.spread(self.term(source), source.shape, sizes)
                    self.write(self.part(whole, shape, region), values, sizes)
            self._terms[pad] = whole
        return self._terms[pad]

    def store(self, term: Term, shape: Shape) -> Term:
        """Return a term as a contiguous load, of which every view can be taken."""
        size = math.prod(shape)
        if term.is_load and term.place[1].digits == Layout.contiguous(size).digits:
            return term
        self._copies[term, size] = copy = Storage(size, term.dtype).whole()
        self.write(copy, term, shape)
        if self.constants and self.constants.issuperset(storages([term])):
            self.constants.add(copy.place[0])
        return copy

    def write(self, destination: Term, term: Term, shape: Shape, **how: Any) -> None:
        """Add a loop that stores a term. `how` is for `FusedLoop`."""
        loop = FusedLoop(math.prod(shape), {destination: term}, origin=self.origin, **how)
        if loop.size:
            if loop.sizes() is None:
                loop.stores[destination] = self.store(term, shape)
            self.steps.append(loop)

    def view(self, term: Term, shape: Shape, view: views.View) -> Term:
        """Return a view of a term. If its layouts do not allow that, it is stored first."""
        moved = {layout: views.viewed(layout, shape, view) for layout in layouts([term])}
        possible = {old: new for old, new in moved.items() if new}
        if len(possible) < len(moved) or common_sizes(possible.values()) is None:
            return self.view(self.store(term, shape), shape, view)
        return term.rebuilt(possible.__getitem__)

    def part(self, term: Term, shape: Shape, ranges: tuple[range, ...]) -> Term:
        return self.view(term, shape, views.sliced(ranges, shape))

    def spread(self, term: Term, shape: Shape, wider: Shape) -> Term:
        """Broadcast a term. An expensive one is stored, and not computed for each use."""
        if math.prod(shape) == math.prod(wider):
            return term
        shape = (1,) * (len(wider) - len(shape)) + shape
        filled = (*shape[:-1], wider[-1])
        is_small = typical(math.prod(filled)) * _SHORT <= typical(math.prod(wider))
        is_short = not is_size(wider[-1]) and shape[-1] < wider[-1] < _SHORT
        if is_small and is_short and typical(math.prod(shape[-2:])) > 1:
            # Repeated along a short last axis in memory, it lets vectors span the axis before.
            term, shape = self.store(self.spread(term, shape, filled), filled), filled
        term = term if _is_cheap(term, shape) else self.store(term, shape)
        return self.view(term, shape, views.broadcast(wider))

    def _lowered(self, node: Node) -> Any:
        if node.op in elementwise.rules:
            return self._elementwise(node)
        if node.op in self.rules or not node.op.on_host:
            return self.rules[node.op](self, node, **dict(node.attributes))
        inputs = [self.store(self.term(x), x.shape) for x in node.inputs]
        outputs = [Storage(type.size, type.dtype) for type in node.result_types]
        self.steps.append(HostCall(node, inputs, outputs))
        terms = [storage.whole() for storage in outputs]
        return terms if node.op.has_several_results else terms[0]

    def _is_worth_storing(self, node: Node) -> bool:
        term, readers = self.term(node), self._readers[node]
        is_broadcast = any(
            x.op in elementwise.rules and typical(x.type.size) > typical(node.type.size)
            for x in readers
        )
        is_repeated = len(readers) > 1 or is_broadcast
        return len(term.below) > MOST_FUSED or (is_repeated and not _is_cheap(term, node.shape))

    def _elementwise(self, node: Node) -> Term:
        inputs = [self.spread(self.term(x), x.shape, node.shape) for x in node.inputs]
        if common_sizes(layouts(inputs)) is None:
            stored = [self.store(self.term(x), x.shape) for x in node.inputs]
            inputs = [
                self.spread(t, x.shape, node.shape)
                for t, x in zip(stored, node.inputs, strict=True)
            ]
        return Term.of(node.op, node.dtype, tuple(inputs))

    def _distinct_outputs(self, graph: Graph, taken: set[Storage]) -> list[Storage]:
        """Give each output memory of its own, which is all of a storage."""
        outputs = []
        for node in graph.outputs:
            term = self.term(node)
            if (
                term.storage in taken
                or not term.storage
                or term is not term.storage.whole()
                or term.storage.size != node.type.size
            ):
                copy = Storage(node.type.size, node.dtype).whole()
                self.write(copy, term, node.shape)
                term = copy
            outputs.append(term.place[0])
            taken.add(outputs[-1])
        return outputs


def _around(ranges: tuple[range, ...], shape: Shape) -> list[tuple[range, ...]]:
    """Return regions that cover all of `shape` outside of `ranges`."""
    everything = tuple(map(span, shape))
    if not all(positions and positions.step == 1 for positions in ranges):
        return [everything] * (tuple(map(length_of, ranges)) != shape)
    return [
        (*ranges[:axis], border, *everything[axis + 1 :])
        for axis, inside in enumerate(ranges)
        for border in (span(inside.start), span(inside.stop, shape[axis]))
    ]


def _is_cheap(term: Term, shape: Shape) -> bool:
    """Whether computing a term again costs about as little as loading it in order would."""
    parts, size = members([term]), typical(math.prod(shape))
    loads = [each.place[1] for each in parts if each.storage]
    large = [layout for layout in loads if 1 < layout.distinct >= size / 2]
    is_transposed = any(layout.is_across for layout in large)
    return len(large) <= 1 and not is_transposed and sum(map(elementwise.cost, parts)) <= _CHEAP
