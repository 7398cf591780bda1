"""The loop emitter: fused elementwise ops, views, gathers, scatters and reductions."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from pullback._backends.buffer import ALIGNMENT
from pullback._backends.cpu import elementwise
from pullback._backends.cpu.code import Code, Index, Value, Variable
from pullback._backends.cpu.kernel import Blocks, Kernel, advance, in_vectors, up_to, with_edge
from pullback._backends.cpu.layout import Layout
from pullback._backends.cpu.nests import FusedLoop, Level, nest, transposed
from pullback._backends.cpu.target import Target
from pullback._backends.cpu.terms import Storage, Term, members
from pullback._backends.cpu.transposes import transpose
from pullback._graph import ops
from pullback._graph.sizes import smaller, typical
from pullback._graph.types import extremes, int64

_UNIT_ELEMENTS, _BEYOND_THE_CACHE = 2048, 2**18


def emit(loop: FusedLoop, target: Target, known: dict[Hashable, Kernel]) -> Kernel:
    """Loops that differ only in where their arguments lie have one text, kept in `known`."""
    terms, arguments = members(loop.terms), _arguments(loop)
    numbers: dict[Any, int] = {each: n for n, each in enumerate([*terms, *arguments])}

    def described(term: Term) -> Hashable:
        place = (
            (numbers[term.storage, term.layout.offset], term.layout.digits)
            if term.storage and term.layout
            else term.layout
        )
        return (
            term.op,
            term.dtype,
            place,
            not term.is_load and term.detail,
            *map(numbers.get, term.inputs),
        )

    stores = [(numbers[x], numbers[term], x in loop.totals) for x, term in loop.stores.items()]
    key = loop.size, loop.serial, loop.combine, bool(loop.totals), *stores, *map(described, terms)
    if key not in known:
        code = Code(target)
        emitter = _LoopEmitter(
            loop, code, {each: code.argument(n) for n, each in enumerate(arguments)}
        )
        # One whose size varies may be empty.
        units = emitter.write(code.begin, code.end) * smaller(loop.size, 1)
        known[key] = Kernel.of(code, arguments, units, cycles(loop, emitter.vector.lanes))
    return known[key]._replace(arguments=arguments)


def write(loop: FusedLoop, code: Code, start_of: Callable[[Storage], Value]) -> None:
    """Write all of a loop into a larger kernel."""
    pointers = {(x, n): code.at(start_of(x), n, x.dtype) for x, n in _arguments(loop)}
    _LoopEmitter(loop, code, pointers).write(0, None)


def _arguments(loop: FusedLoop) -> list[tuple[Storage, int]]:
    places = [term.place for term in members(loop.terms) if term.storage]
    return list(dict.fromkeys((storage, layout.offset) for storage, layout in places))


def cycles(loop: FusedLoop, lanes: int = 16) -> float:
    work = sum(elementwise.cost(term) + 4 * bool(term.storage) for term in members(loop.terms))
    return typical(loop.size) * work / min(lanes, 16)


class _NestState(NamedTuple):
    """What is known at one depth of the nest."""

    positions: dict[Layout, Index]
    values: dict[Term, Value]
    lanes_in_use: int
    totals: dict[Term, Variable]

    def moved(self, level: Level, iteration: Index) -> _NestState:
        strides = {layout: stride * level.lanes for layout, stride in level.strides.items()}
        positions = {x: advance(at, iteration, strides[x]) for x, at in self.positions.items()}
        return self._replace(positions=positions)


class _LoopEmitter:
    def __init__(
        self, loop: FusedLoop, code: Code, pointers: dict[tuple[Storage, int], Value]
    ) -> None:
        self.loop, self.code, self.levels = loop, code, nest(loop, code.target)
        self.pointers = pointers
        self.parallel = sum(not level.is_serial for level in self.levels)
        self.vector = max(self.levels, key=lambda level: level.lanes)
        # Totals of columns cross memory in long strides, which hardware does not follow.
        self.looks_ahead = (
            bool(loop.totals)
            and typical(loop.size) >= _BEYOND_THE_CACHE
            and 0 < self.levels.index(self.vector) < self.parallel
            and self.vector.iterations != 1
            and not self.levels[-1].is_unrolled
        )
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

    def write(self, begin: Index, end: Index | None) -> int:
        """Write the units from `begin` up to `end`, or to the last. Return how many there are."""
        code, parallel = self.code, self.levels[: self.parallel]
        elements_an_iteration = typical(self.loop.size) / typical(
            math.prod(x.iterations for x in parallel)
        )
        blocks = Blocks.of(
            [level.iterations for level in parallel], _UNIT_ELEMENTS / elements_an_iteration
        )
        start = self._arrive(0, _NestState(dict.fromkeys(self.vector.strides, 0), {}, 1, {}))
        with code.loop(begin, blocks.total if end is None else end) as unit:
            self.ranges = blocks.ranges(code, unit)
            self.ranges += [(0, level.iterations) for level in self.levels[self.parallel :]]
            self._descend(0, [start])
        return blocks.total

    def _descend(self, depth: int, states: list[_NestState]) -> None:
        """Emit the loops from `depth` inwards, for places that advance together."""
        totals_here = self.loop.totals and depth == self.parallel
        if totals_here:
            summed = [x for x in self.loop.stores if x in self.loop.totals]
            states = [
                state._replace(totals={x: Variable(self._neutral(x)) for x in summed})
                for state in states
            ]
        if depth == len(self.levels):
            for state in states:
                if self.looks_ahead:
                    self._prefetch(state)
                self._innermost(state)
        elif not (level := self.levels[depth]).is_unrolled:
            self._iterations(depth, states)
        elif level.is_serial:
            for iteration in range(level.size):
                self._descend(depth + 1, [self._entered(depth, x, iteration) for x in states])
        else:
            iterations = range(level.size)
            self._descend(
                depth + 1, [self._entered(depth, x, n) for x in states for n in iterations]
            )
        for state in states if totals_here else ():
            for destination, total in state.totals.items():
                self._store(destination, self._across_lanes(total.get()), state)

    def _iterations(self, depth: int, states: list[_NestState]) -> None:
        level, (start, stop) = self.levels[depth], self.ranges[depth]
        with (
            contextlib.nullcontext(start)
            if stop is None
            else self.code.loop(start, stop) as iteration
        ):

            def body(count: int) -> None:
                inner = (
                    [x._replace(lanes_in_use=count) for x in states] if level.lanes > 1 else states
                )
                if level.block > 1:
                    self._block(level, count, inner[0].moved(level, iteration * level.block))
                else:
                    self._descend(depth + 1, [self._entered(depth, x, iteration) for x in inner])

            with_edge(self.code, iteration, level.size, level.lanes * level.block, body)

    def _entered(self, depth: int, state: _NestState, iteration: Index) -> _NestState:
        return self._arrive(depth + 1, state.moved(self.levels[depth], iteration))

    def _block(self, level: Level, count: int, state: _NestState) -> None:
        """Emit `count` innermost iterations. Transposing loaded rows is faster than gathering."""
        code, lanes, squares = self.code, self.vector.lanes, {}
        for term in transposed(self.loop, self.vector, level):
            (storage, layout), dtype = term.place, term.dtype
            corner = code.at(self.pointers[storage, layout.offset], state.positions[layout], dtype)
            rows = [
                code.load(code.at(corner, lane * self._stride(layout), dtype), dtype, lanes, count)
                for lane in up_to(state.lanes_in_use, lanes)
            ]
            squares[term] = square = code.reserve(
                f"[{lanes * lanes * dtype.itemsize} x i8], align 64"
            )
            for number, column in enumerate(transpose(rows)[: len(up_to(count, lanes))]):
                code.store(column, code.at(square, number * lanes, dtype), lanes)
        with code.loop(0, count) as iteration:
            values = state.values | {
                term: code.load(
                    code.at(square, iteration * lanes, term.dtype), term.dtype, lanes, lanes
                )
                for term, square in squares.items()
            }
            inner = state._replace(values=values)
            self._innermost(self._entered(len(self.levels) - 1, inner, iteration))

    def _arrive(self, depth: int, state: _NestState) -> _NestState:
        state = state._replace(values=dict(state.values))
        for term, its_depth in self.depths.items():
            if its_depth == depth and term not in state.values:
                state.values[term] = self._compute(term, state)
        return state

    def _compute(self, term: Term, state: _NestState) -> Value:
        code = self.code
        if term.op is ops.iota:
            assert term.layout
            start = state.positions[term.layout] + code.constant(term.layout.offset, int64)
            return start + self._lane_steps(term.layout) if self._stride(term.layout) else start
        if term.storage:
            pointer, is_vector = self._address(term, state)
            return code.load(
                pointer, term.dtype, *((self.vector.lanes, state.lanes_in_use) if is_vector else ())
            )
        return elementwise.compute(code, term, [state.values[each] for each in term.inputs])

    def _prefetch(self, state: _NestState) -> None:
        """Ask for what the next iteration of the loop around the vectors will load here."""
        code, outer = self.code, self.levels[self.levels.index(self.vector) - 1]
        for term in [x for x in self.depths if x.is_load and self._stride(x.place[1]) == 1]:
            if (ahead := outer.strides[term.place[1]]) and self.levels[-1].strides[term.place[1]]:
                pointer, line = self._address(term, state)[0], ALIGNMENT // term.dtype.itemsize
                for lane in in_vectors(state.lanes_in_use, self.vector.lanes, line):
                    code.prefetch(code.at(pointer, ahead + lane, term.dtype))

    def _innermost(self, state: _NestState) -> None:
        for destination, term in self.loop.stores.items():
            value = state.values[term]
            if destination not in self.loop.totals:
                if self.loop.combine and not self.loop.totals:
                    value = self._combine(self._compute(destination, state), value)
                self._store(destination, value, state)
                continue
            if self.vector.is_serial and state.lanes_in_use != self.vector.lanes:
                in_use = self.code.mask(self.vector.lanes, state.lanes_in_use)
                value = self.code.select(in_use, value, self._neutral(destination))
            total = state.totals[destination]
            total.set(self._combine(total.get(), value))

    def _store(self, destination: Term, value: Value, state: _NestState) -> None:
        pointer, is_vector = self._address(destination, state)
        if is_vector:
            self.code.store(self.code.splat(value, self.vector.lanes), pointer, state.lanes_in_use)
        else:
            self.code.store(value, pointer)

    def _address(self, term: Term, state: _NestState) -> tuple[Value, bool]:
        """Return a pointer, or one for each lane, and whether the lanes differ."""
        code, (storage, layout) = self.code, term.place
        position, stride = state.positions[layout], self._stride(layout)
        if term.op is ops.gather:
            row = code.clamp(state.values[term.inputs[0]], 0, term.detail.size - 1)
            position = advance(position, row, term.detail.stride)
        pointer = code.at(self.pointers[storage, layout.offset], position, term.dtype)
        if stride and (stride != 1 or pointer.lanes > 1):
            pointer = code.at(pointer, self._lane_steps(layout), term.dtype)
        return pointer, stride != 0 or pointer.lanes > 1

    def _stride(self, layout: Layout) -> int:
        return self.vector.strides[layout] if self.vector.lanes > 1 else 0

    def _lane_steps(self, layout: Layout) -> Value:
        return self.code.steps(self.vector.lanes, self._stride(layout))

    def _combine(self, old: Value, new: Value) -> Value:
        assert self.loop.combine
        combined: Value = elementwise.rules[self.loop.combine](self.code, old, new)
        return combined

    def _neutral(self, like: Term) -> Value:
        lowest, highest = extremes(like.dtype)
        # Only a negative zero leaves every float as it is.
        number = {ops.maximum: lowest, ops.minimum: highest}.get(self.loop.combine or ops.add, -0.0)
        return self.code.constant(number, like.dtype, self.vector.lanes)

    def _across_lanes(self, total: Value) -> Value:
        while self.vector.is_serial and (half := total.lanes // 2):
            halves = [self.code.shuffle(total, range(start, start + half)) for start in (0, half)]
            total = functools.reduce(self._combine, halves)
        return total
