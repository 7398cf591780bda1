"""The ops after one whose VJP can be 0 / 0, from which L'Hôpital's rule gets its limit.

In `sqrt(x) ** 2` at zero, the root's seed is zero and its slope infinite. The seed alone cannot
tell the gradient, but the ops that made the seed can tell how fast it vanishes.
"""

import heapq
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node
from pullback._graph.ops import collective, composite, foreign, linalg
from pullback._tensor.tensor import Tensor

# From the results' seeds and the wanted inputs' positions, to cotangents by position.
EntryRule = Callable[[list[Tensor | None], list[int]], dict[int, Tensor]]

# Their slope is infinite or has a jump at one point, where a square of the result is smooth.
ROOTS = frozenset(
    [
        ops.sqrt,
        composite.safe_sqrt,
        ops.power,
        ops.absolute,
        ops.hypot,
        ops.acos,
        ops.asin,
        ops.acosh,
    ]
)
SPECTRAL = frozenset([linalg.eigh, linalg.svd])

_SCALING = frozenset([ops.identity, ops.convert, ops.negative, ops.multiply, ops.divide])
_ADDING = frozenset([ops.add, ops.subtract, ops.sum, ops.maximum, ops.minimum, ops.where])
_CURVED = frozenset([ops.power, ops.cos, ops.cosh, ops.exp, ops.expm1])
_OPAQUE = frozenset(
    [*SPECTRAL, linalg.eig, collective.all_reduce, foreign.python, foreign.python_gradient]
)
# A region ends after this many ops, so that a long tape's regions cost in proportion to its length.
_AFTER_A_ROOT, _AFTER_A_SPECTRUM = 12, 128


class Entry(NamedTuple):
    """An op on a tape."""

    node: Node
    inputs: tuple[Node, ...]  # A node forgets these when it is read, but its derivative needs them.
    results: Sequence[Node]
    rule: EntryRule | None = None


class Region:
    """Some entries, by their places on the tape, which depend on the nodes `starts`."""

    def __init__(
        self, starts: Sequence[Node], entries: dict[int, Entry], is_a_square: bool = False
    ) -> None:
        self.starts, self.entries = starts, entries
        self.is_a_square = is_a_square  # Whether all its ops are linear, but for one last product.
        self.nodes = [*starts, *(x for entry in entries.values() for x in entry.results)]
        self.seeds: dict[Node, Tensor] = {}  # What the rest of the tape gives its nodes.

    def receive(self, node: Node, cotangent: Tensor, place: int | None) -> None:
        if place not in self.entries:
            self.seeds[node] = self.seeds[node] + cotangent if node in self.seeds else cotangent


def regions_in(entries: Sequence[Entry]) -> dict[int, Region]:
    """Return the region of each entry that needs one, by its place."""
    places = [n for n, x in enumerate(entries) if x.node.op in ROOTS or x.node.op in SPECTRAL]
    readers: dict[Node, list[int]] = {}
    for place, entry in enumerate(entries if places else ()):
        for x in entry.inputs:
            readers.setdefault(x, []).append(place)
    spectra = {n for n in places if entries[n].node.op in SPECTRAL}
    found = {n: _region_of(entries[n], entries, readers) for n in places}
    return {n: region for n, region in found.items() if region.entries or n in spectra}


def hides_a_region(graph: Graph) -> bool:
    """Whether a region would start inside a call of this graph, and go on after it."""
    if (found := graph.derived.get("hides a region")) is None:
        exposed, found = set(graph.outputs), False
        for node in reversed(graph.nodes):
            found |= node.op in SPECTRAL or (node in exposed and node.op in ROOTS)
            found |= node.op is ops.call and hides_a_region(node["graph"])
            if node in exposed and (node.op in _SCALING or node.op.moves):
                exposed.update(node.inputs)
        graph.derived["hides a region"] = found
    return bool(found)


def _region_of(first: Entry, entries: Sequence[Entry], readers: dict[Node, list[int]]) -> Region:
    is_root, starts = first.node.op in ROOTS, list(first.results)
    if is_root:  # `abs(x) * abs(x)` has the same root twice.
        others = (entries[n] for n in readers[first.inputs[0]][:_AFTER_A_ROOT])
        twins = (x for x in others if (x.node.op, x.inputs) == (first.node.op, first.inputs))
        starts += dict.fromkeys(x.results[0] for x in twins if x is not first)
    varying, taken, curved = set(starts), dict[int, Entry](), set[int]()
    waiting = sorted({n for x in starts for n in readers.get(x, ())})
    while waiting and len(taken) < (_AFTER_A_ROOT if is_root else _AFTER_A_SPECTRUM):
        entry = entries[place := heapq.heappop(waiting)]
        if place in taken or entry.rule or not _has_second_derivative(entry.node):
            continue
        degree = _degree(entry.node, [x in varying for x in entry.inputs]) if is_root else 1
        if degree:
            taken[place] = entry
        if degree == 2:
            curved.add(place)
        elif degree:
            varying.update(entry.results)
            for later in {n for x in entry.results for n in readers.get(x, ())}:
                heapq.heappush(waiting, later)
    if not is_root:
        return Region(starts, taken)
    is_a_square = [taken[n].node.op for n in curved] in ([ops.multiply], [ops.matmul])
    return Region(starts, _leading_to(curved, taken), is_a_square)


def _degree(node: Node, varies: Sequence[bool]) -> int:
    """Return 1 if an op is linear in what varies, 2 if it may square that, or 0 to stop there."""
    op = node.op
    if op is ops.call:
        return _degree_of_call(node["graph"], tuple(varies))
    if op in (ops.multiply, ops.matmul) and all(varies):
        return 2
    if op in (ops.divide, ops.power) and varies[1]:
        return 0
    return 2 if op in _CURVED else int(op in _SCALING or op in _ADDING or op.moves)


def _degree_of_call(graph: Graph, varies: tuple[bool, ...]) -> int:
    if (found := graph.derived.get(key := ("degree", varies))) is None:
        degrees = dict(zip(graph.parameters, map(int, varies), strict=True))
        seen = {1}
        for node in graph.nodes:
            given = [degrees.get(x, 0) for x in node.inputs]
            if node.op is ops.result or 1 not in given:
                degrees[node] = max(given, default=0)
            elif node.op.has_several_results or node.dtype.kind != "b":
                degrees[node] = _degree(node, [x == 1 for x in given])
                seen.add(degrees[node])
        found = graph.derived[key] = min(seen) and max(seen)
    return int(found)


def _has_second_derivative(node: Node) -> bool:
    """Whether it surely has one, which is cheap and needs no other spectrum's limit."""
    if node.op in (ops.call, ops.cond):
        bodies = (x for _, x in node.attributes if isinstance(x, Graph))
        return all(_has_second_derivative(x) for body in bodies for x in body.nodes)
    return node.op not in _OPAQUE and not any(isinstance(x, Graph) for _, x in node.attributes)


def _leading_to(ends: Collection[int], entries: dict[int, Entry]) -> dict[int, Entry]:
    needed, kept = set[Node](), []
    for place, entry in reversed(entries.items()):
        if place in ends or not needed.isdisjoint(entry.results):
            needed.update(entry.inputs)
            kept.append((place, entry))
    return dict(reversed(kept))
