"""The loop emitter: fused elementwise ops, views, gathers, scatters and reductions."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from pullback._backends.cpu.code import Code, Index, Value, Variable
from pullback._backends.cpu.kernel import Blocks, Kernel, advance, with_edge
from pullback._backends.cpu.layout import Layout, common_sizes
from pullback._backends.cpu.rules import elementwise
from pullback._backends.cpu.target import Target
from pullback._backends.cpu.terms import Term, layouts, members
from pullback._graph import ops
from pullback._graph.node import Op
from pullback._graph.types import extremes, int64

_UNIT_ELEMENTS = 2048


@dataclasses.dataclass
class Loop:
    """For each of `size` elements, store values in the places that are given as loads.

    Where `serial` has a stride, elements meet the same place, in order. Each is then joined by
    `combine`, if there is one, to what is there or, if the loop `reduces`, to a running total.
    """

    size: int
    stores: dict[Term, Term]
    serial: Layout | None = None
    combine: Op | None = None
    reduces: bool = False

    @property
    def terms(self) -> list[Term]:
        return [*self.stores, *self.stores.values()]

    @property
    def partial_totals(self) -> int:
        """How many interleaved totals a reduction keeps along its last axis.

        The order of a sum decides its bits, so this follows from shapes alone, never from what
        happens to be fused or from the processor.
        """
        size, stride = self.serial.digits[-1] if self.serial and self.serial.digits else (1, 0)
        return 1 if not (self.reduces and stride and size >= 8) else 16 if size < 64 else 32

    def sizes(self) -> tuple[int, ...] | None:
        """Return the sizes of its nest, or None if its terms cannot share one."""
        sizes = common_sizes([*layouts(self.terms), self.serial or Layout.contiguous(self.size)])
        if sizes and self.serial and sizes[-1] % self.partial_totals:
            return sizes if sizes[-1] == self.serial.digits[-1].size else None
        return sizes

    def emit(self, target: Target) -> Kernel:
        return _Emitter(self, target).kernel()


class _Level(NamedTuple):
    """One loop of the nest. Each turn does `lanes` of its `size` elements."""

    size: int
    strides: dict[Layout, int]
    is_serial: bool
    lanes: int = 1

    @property
    def turns(self) -> int:
        return math.ceil(self.size / self.lanes)


def _nest(loop: Loop, target: Target) -> list[_Level]:
    """Order the loops, parallel ones first, and choose the one that is vectorised."""
    sizes, terms = loop.sizes(), members(loop.terms)
    assert sizes is not None
    strides = {layout: layout.strides(sizes) for layout in layouts(loop.terms)}
    serial = loop.serial.strides(sizes) if loop.serial else [0] * len(sizes)
    levels = [
        _Level(size, {layout: each[n] for layout, each in strides.items()}, serial[n] != 0)
        for n, size in enumerate(sizes)
    ]
    parallel = [level for level in levels if not level.is_serial]
    ordered = [level for level in levels if level.is_serial]
    lanes = target.vector_bytes // 4
    if loop.partial_totals > 1:
        ordered[-1] = ordered[-1]._replace(lanes=loop.partial_totals)
    elif parallel:

        def cost(level: _Level) -> float:
            moved = [
                (2 if term in loop.stores else 1) * min(lanes, level.size)
                for term in terms
                if term.storage and term.layout and level.strides[term.layout] not in (0, 1)
            ]
            return (sum(moved) + len(terms) / 2) * math.ceil(level.size / lanes) / level.size

        chosen = min(reversed(parallel), key=cost)
        parallel = [level for level in parallel if level is not chosen]
        if loop.reduces and len(terms) < 16:  # More totals at once hide the latency of each.
            lanes *= next(
                times for times in (4, 2, 1) if times == 1 or chosen.size % (lanes * times) == 0
            )
        # In a transpose, finish the cache lines that a vector has touched before going on.
        across = [layout for layout, stride in chosen.strides.items() if abs(stride) >= 16]
        inner = [level for level in parallel if any(level.strides[x] == 1 for x in across)][-1:]
        parallel = [level for level in parallel if not inner or level is not inner[0]]
        parallel += [chosen._replace(lanes=min(lanes, 1 << (chosen.size - 1).bit_length())), *inner]
    return (parallel or [_Level(1, dict.fromkeys(strides, 0), False)]) + ordered


class _Place(NamedTuple):
    """What is known at one depth of the nest."""

    positions: dict[Layout, Index]
    values: dict[Term, Value]
    count: int  # type: ignore[assignment]  # How many lanes of a vector are in use.


class _Emitter:
    def __init__(self, loop: Loop, target: Target) -> None:
        self.loop, self.code, self.levels = loop, Code(target), _nest(loop, target)
        self.parallel = sum(not level.is_serial for level in self.levels)
        self.vector = max(self.levels, key=lambda level: level.lanes)
        self.totals: dict[Term, Variable] = {}
        self.ranges: list[tuple[Index, Index | None]] = []
        # Each term is computed in the outermost loop in which all that it needs is known.
        self.depths: dict[Term, int] = {}
        computed = members(
            [*loop.stores.values(), *(x for place in loop.stores for x in place.inputs)]
        )
        for term in computed:
            moves = [
                n + 1
                for n, level in enumerate(self.levels)
                if term.layout and level.strides[term.layout]
            ]
            self.depths[term] = max([0, *moves, *(self.depths[each] for each in term.inputs)])
        places = [term.place for term in [*computed, *loop.stores] if term.storage]
        self.arguments = list(dict.fromkeys((storage, layout.offset) for storage, layout in places))
        self.pointers = {each: self.code.argument(n) for n, each in enumerate(self.arguments)}

    def kernel(self) -> Kernel:
        code, parallel = self.code, self.levels[: self.parallel]
        elements_a_turn = self.loop.size / math.prod(level.turns for level in parallel)
        blocks = Blocks.of([level.turns for level in parallel], _UNIT_ELEMENTS / elements_a_turn)
        start = self._arrive(0, _Place(dict.fromkeys(self.vector.strides, 0), {}, 1))
        with code.loop(code.begin, code.end) as unit:
            self.ranges = blocks.ranges(code, unit)
            self.ranges += [(0, level.turns) for level in self.levels[self.parallel :]]
            self._descend(0, start)
        work = sum(
            elementwise.cost(term) + 4 * bool(term.storage) for term in members(self.loop.terms)
        )
        cycles = self.loop.size * work / min(self.vector.lanes, 16)
        return Kernel(code.text(), self.arguments, blocks.count, cycles)

    def _descend(self, depth: int, place: _Place) -> None:
        """Emit the loops from `depth` inwards."""
        totals_here = self.loop.reduces and depth == self.parallel
        if totals_here:
            self.totals = {x: Variable(self._neutral(x)) for x in self.loop.stores}
        if depth == len(self.levels):
            self._innermost(place)
        else:
            level, (start, stop) = self.levels[depth], self.ranges[depth]
            with (
                contextlib.nullcontext(start)
                if stop is None
                else self.code.loop(start, stop) as turn
            ):
                positions = {
                    layout: advance(position, turn, level.strides[layout] * level.lanes)
                    for layout, position in place.positions.items()
                }

                def body(count: int) -> None:
                    inner = _Place(
                        positions, place.values, count if level.lanes > 1 else place.count
                    )
                    self._descend(depth + 1, self._arrive(depth + 1, inner))

                with_edge(self.code, turn, level.size, level.lanes, body)
        if totals_here:
            for destination, total in self.totals.items():
                self._store(destination, self._across_lanes(total.get()), place)

    def _arrive(self, depth: int, place: _Place) -> _Place:
        place = place._replace(values=dict(place.values))
        for term, its_depth in self.depths.items():
            if its_depth == depth:
                place.values[term] = self._compute(term, place)
        return place

    def _compute(self, term: Term, place: _Place) -> Value:
        code = self.code
        if term.op is ops.constant:
            return code.constant(np.frombuffer(term.detail, term.dtype)[0], term.dtype)
        if term.op is ops.iota:
            assert term.layout
            start = place.positions[term.layout] + code.constant(term.layout.offset, int64)
            return start + self._lane_steps(term.layout) if self._stride(term.layout) else start
        if term.storage:
            pointer, is_vector = self._address(term, place)
            return code.load(
                pointer, term.dtype, *((self.vector.lanes, place.count) if is_vector else ())
            )
        return elementwise.compute(code, term, [place.values[each] for each in term.inputs])

    def _innermost(self, place: _Place) -> None:
        for destination, term in self.loop.stores.items():
            value = place.values[term]
            if not self.loop.reduces:
                if self.loop.combine:
                    value = self._combine(self._compute(destination, place), value)
                self._store(destination, value, place)
                continue
            if self.vector.is_serial and place.count < self.vector.lanes:
                in_use = self.code.mask(self.vector.lanes, place.count)
                value = self.code.select(in_use, value, self._neutral(destination))
            total = self.totals[destination]
            total.set(self._combine(total.get(), value))

    def _store(self, destination: Term, value: Value, place: _Place) -> None:
        pointer, is_vector = self._address(destination, place)
        if is_vector:
            self.code.store(self.code.splat(value, self.vector.lanes), pointer, place.count)
        else:
            self.code.store(value, pointer)

    def _address(self, term: Term, place: _Place) -> tuple[Value, bool]:
        """Return a pointer, or one for each lane, and whether the lanes differ."""
        code, (storage, layout) = self.code, term.place
        position, stride = place.positions[layout], self._stride(layout)
        if term.op is ops.gather:
            row = code.clamp(place.values[term.inputs[0]], 0, term.detail.size - 1)
            position = advance(position, row, term.detail.stride)
        pointer = code.at(self.pointers[storage, layout.offset], position, term.dtype)
        if stride and (stride != 1 or pointer.lanes > 1):
            pointer = code.at(pointer, self._lane_steps(layout), term.dtype)
        return pointer, stride != 0 or pointer.lanes > 1

    def _stride(self, layout: Layout) -> int:
        return self.vector.strides[layout] if self.vector.lanes > 1 else 0

    def _lane_steps(self, layout: Layout) -> Value:
        return self.code.sequence(
            [lane * self._stride(layout) for lane in range(self.vector.lanes)], int64
        )

    def _combine(self, old: Value, new: Value) -> Value:
        assert self.loop.combine
        combined: Value = elementwise.rules[self.loop.combine](self.code, old, new)
        return combined

    def _neutral(self, like: Term) -> Value:
        lowest, highest = extremes(like.dtype)
        number = {ops.maximum: lowest, ops.minimum: highest}.get(self.loop.combine or ops.add, 0)
        return self.code.constant(number, like.dtype, self.vector.lanes)

    def _across_lanes(self, total: Value) -> Value:
        while self.vector.is_serial and (half := total.lanes // 2):
            halves = [self.code.shuffle(total, range(start, start + half)) for start in (0, half)]
            total = functools.reduce(self._combine, halves)
        return total
