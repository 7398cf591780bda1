"""A fused loop, and the nest that it runs as: the order of its loops, and which is a vector."""

import dataclasses
import math
from typing import NamedTuple

from pullback._backends.cpu import elementwise
from pullback._backends.cpu.kernel import lanes_for
from pullback._backends.cpu.layout import Layout, common_sizes
from pullback._backends.cpu.target import Target
from pullback._backends.cpu.terms import Storage, Term, layouts, members
from pullback._graph.node import Node, Op
from pullback._graph.sizes import ceiling, common_factor, is_size, typical

# How much is unrolled at most, and the side of a tile of a transpose.
_MOST_ITERATIONS, _MOST_TERMS, _TILE = 16, 160, 128
# The cycles of a long formula, and the lanes of the widest vectors.
_LONG, _WIDEST = 20, 16


@dataclasses.dataclass
class FusedLoop:
    """For each of `size` elements, store values in the places that are given as loads.

    Where `serial` has a stride, elements meet the same place, in order. Each is then joined by
    `combine`, if there is one, to what is there. In a loop with `totals`, those places get a
    running total instead, and the others are plain stores.
    """

    size: int
    stores: dict[Term, Term]
    serial: Layout | None = None
    combine: Op | None = None
    totals: frozenset[Term] = frozenset()
    origin: Node | None = None

    @property
    def terms(self) -> list[Term]:
        return [*self.stores, *self.stores.values()]

    @property
    def written(self) -> list[Storage]:
        return [place.place[0] for place in self.stores]

    @property
    def partial_totals(self) -> int:
        """How many interleaved totals a reduction keeps along its last axis.

        The order of a sum decides its bits, so this follows from shapes alone, never from what
        happens to be fused or from the processor. Up to 16 elements, 16 and 32 give the same.
        """
        size, stride = self.serial.digits[-1] if self.serial and self.serial.digits else (1, 0)
        if not (self.totals and stride and size >= 8):
            return 1
        return 16 if _is_at_most(size, 16) else 32

    def sizes(self) -> tuple[int, ...] | None:
        """Return the sizes of its nest, or None if its terms cannot share one."""
        sizes = common_sizes([*layouts(self.terms), self.serial or Layout.contiguous(self.size)])
        if sizes and self.serial and sizes[-1] % self.partial_totals:
            return sizes if sizes[-1] == self.serial.digits[-1].size else None
        return sizes


class Level(NamedTuple):
    """One loop of the nest. Each iteration does `lanes` of its `size` elements at once, or a
    `block` of them one by one, having transposed a square of each input that lies along this loop.

    A serial one that `is_unrolled` is written out. A parallel one keeps a total for each element,
    and the serial loops advance all of those together.
    """

    size: int
    strides: dict[Layout, int]
    is_serial: bool
    lanes: int = 1
    block: int = 1
    is_unrolled: bool = False

    @property
    def iterations(self) -> int:
        return 1 if self.is_unrolled else ceiling(self.size, self.lanes * self.block)

    def cut(self, size: int) -> list["Level"]:
        """Return an outer loop, and an inner one of `size`."""
        strides = {layout: stride * size for layout, stride in self.strides.items()}
        return [Level(self.size // size, strides, self.is_serial), self._replace(size=size)]


def nest(loop: FusedLoop, target: Target) -> list[Level]:
    """Return the loops from the outermost in: at least one parallel one, then the serial ones."""
    sizes = loop.sizes()
    assert sizes is not None
    strides = {layout: layout.strides(sizes) for layout in layouts(loop.terms)}
    is_serial = loop.serial.strides(sizes) if loop.serial else [0] * len(sizes)
    levels = [
        Level(size, {layout: each[n] for layout, each in strides.items()}, is_serial[n] != 0)
        for n, size in enumerate(sizes)
    ]
    parallel = [level for level in levels if not level.is_serial]
    serial = [level for level in levels if level.is_serial]
    if loop.partial_totals > 1:
        serial[-1] = serial[-1]._replace(lanes=loop.partial_totals)
    elif parallel:
        parallel = _vectorised(parallel, loop, target.vector_bytes // 4)
        if loop.totals and serial:
            parallel, serial = _unrolled(parallel, serial, loop, target)
    return (parallel or [Level(1, dict.fromkeys(strides, 0), False)]) + serial


def _unrolled(
    parallel: list[Level], serial: list[Level], loop: FusedLoop, target: Target
) -> tuple[list[Level], list[Level]]:
    """Write out the loops over a window's taps, whose few iterations would cost more than their
    work.
    """
    terms = members(loop.terms)
    room = min(_MOST_ITERATIONS, _MOST_TERMS // len(terms))
    if _is_at_most(serial[-1].size, room):
        count = max(n + 1 for n in range(len(serial)) if _is_at_most(_size(serial[~n:]), room))
        return parallel, [
            *serial[:-count],
            *(x._replace(is_unrolled=True) for x in serial[-count:]),
        ]
    # Totals that share a load, as the taps of a weight's gradient do, then read it only once.
    walked = [x.place[1] for x in terms if x.storage and serial[-1].strides[x.place[1]]]
    *others, vector = parallel
    room, together = min(room, (target.registers - 4) // len(loop.totals)), list[Level]()
    while others and _is_at_most(_size([others[-1], *together]), room):
        if all(others[-1].strides[layout] for layout in walked):
            break
        together.insert(0, others.pop()._replace(is_unrolled=True))
    if together:
        vector = vector._replace(lanes=min(vector.lanes, target.vector_bytes // 4))
    return [*others, vector, *together], serial


def _is_at_most(size: int, most: int) -> bool:
    return not is_size(size) and size <= most


def _size(levels: list[Level]) -> int:
    return math.prod(level.size for level in levels)


def _vectorised(levels: list[Level], loop: FusedLoop, lanes: int) -> list[Level]:
    terms = members(loop.terms)
    # A scattered store costs about two gathered loads.
    accesses = [(x.place[1], 2 if x in loop.stores else 1) for x in terms if x.storage]

    def cost(level: Level) -> float:
        scattered = sum(
            weight for layout, weight in accesses if level.strides[layout] not in (0, 1)
        )
        size = typical(level.size)
        an_iteration = scattered * min(lanes, size) + len(terms) / 2
        return an_iteration * math.ceil(size / lanes) / size

    chosen = min(reversed(levels), key=cost)
    others = [level for level in levels if level is not chosen]
    is_long = sum(map(elementwise.cost, terms)) >= _LONG
    if loop.serial and len(terms) < 16:  # More totals at once hide the latency of each.
        lanes = max(lanes, math.gcd(4 * lanes, common_factor(chosen.size)))
    elif lanes < _WIDEST and is_long and all(chosen.strides[x] in (0, 1) for x, _ in accesses):
        lanes *= 2  # The processor cannot look past so long a chain to the next iteration's.
    vector = chosen._replace(lanes=lanes_for(chosen.size, lanes))
    # In a transpose, finish the cache lines that a vector has touched before going on.
    across = [layout for layout, stride in chosen.strides.items() if abs(typical(stride)) >= 16]
    inner = [level for level in others if any(level.strides[x] == 1 for x in across)][-1:]
    others = [level for level in others if not inner or level is not inner[0]]
    if (
        inner
        and not loop.serial
        and min(vector.lanes, typical(inner[0].size)) >= 4
        and transposed(loop, vector, inner[0])
    ):
        inner = [inner[0]._replace(block=vector.lanes)]
        # Each row of a large matrix is on a page of its own, so a tile has few rows either way.
        if chosen.size % _TILE == inner[0].size % _TILE == 0:
            (rows, vector), (columns, *inner) = vector.cut(_TILE), inner[0].cut(_TILE)
            others += [level for level in (rows, columns) if level.size != 1]
    return [*others, vector, *inner]


def transposed(loop: FusedLoop, vector: Level, inner: Level) -> list[Term]:
    """Return the loads that are contiguous along the inner loop, but not along the vector."""
    loads = [term for term in members(loop.stores.values()) if term.is_load]
    return [
        x
        for x in loads
        if inner.strides[x.place[1]] == 1 and vector.strides[x.place[1]] not in (0, 1)
    ]
