"""The routine that finds the positions of each row's smallest or largest elements, in order.

Elements become signed integers that sort as they should. A few of those are ranked by counting, and
many go through a radix sort. Both are stable. If only the first few are wanted, a bound picks out
the candidates beforehand.
"""

import functools
from typing import NamedTuple

import numpy as np

from pullback._backends.cpu.code import Code, Index, Value, Variable
from pullback._backends.cpu.kernel import between
from pullback._backends.cpu.small_products import Matrix, in_pieces
from pullback._graph.types import Dtype, int32, int64

# Ranking takes the square of the length, so it pays up to about so many vectors.
_MOST_RANKED = 10
_BUCKETS = 256


class _KeysAndPositions(NamedTuple):
    """Keys, and the positions that they came from."""

    keys: Matrix
    positions: Matrix

    def put(self, place: Index, key: Value, position: Value, count: int = 1) -> None:
        self.keys.moved(0, place).store(key, count)
        self.positions.moved(0, place).store(position, count)

    def get(self, place: Index) -> tuple[Value, Value]:
        return self.keys.moved(0, place).load(), self.positions.moved(0, place).load()


def cycles(length: int, count: int) -> int:
    return 100 + length // 4 + 12 * min(length, 3 * count)


class Sorter:
    """Writes the code for rows of one `length` and dtype."""

    def __init__(self, code: Code, dtype: Dtype, length: int, largest: bool) -> None:
        self.code, self.length, self.largest = code, length, largest
        self.key = int64 if dtype.itemsize == 8 else int32
        self.position = int32 if length < 2**30 else int64
        self.lanes = max(4, code.target.vector_bytes // self.key.itemsize)
        self.items, self.spare = (
            _KeysAndPositions(
                *(self._scratch(length + self.lanes, x) for x in (self.key, self.position))
            )
            for _ in range(2)
        )

    def first(self, row: Matrix, out: Matrix, count: int) -> None:
        """Write the positions of the `count` elements that sort first."""
        code, lanes = self.code, self.lanes
        groups = -(-max(2 * count, min(self.length // 64, 8 * lanes)) // lanes) * lanes
        if 2 * groups <= self.length:
            items = self._sorted(self._candidates(row, self._bound(row, groups, count), count))
        else:

            def copy(start: Index, size: int) -> None:
                self.items.put(start, self._keys(row, start, size), self._from(start), size)

            in_pieces(code, self.length, lanes, copy)
            items = self._sorted(self.length)

        def give(start: Index, size: int) -> None:
            positions = items.positions.moved(0, start).load(lanes, size)
            out.moved(0, start).store(code.convert(positions, int64), size)

        in_pieces(code, count, lanes, give)

    def _bound(self, row: Matrix, groups: int, count: int) -> Value:
        """Return a key that at least `count` elements do not exceed, and seldom many more."""
        code, lanes, least = self.code, self.lanes, self.items.keys
        with code.loop(0, groups // lanes) as vector:
            start = vector * lanes
            self.items.put(start, self._keys(row, start, lanes), self._from(start), lanes)
        with (
            code.loop(1, self.length // groups) as iteration,
            code.loop(0, groups // lanes) as vector,
        ):
            place = least.moved(0, vector * lanes)
            keys = self._keys(row, iteration * groups + vector * lanes, lanes)
            place.store(code.intrinsic("smin", place.load(lanes), keys))
        return self._sorted(groups).get(count - 1)[0]

    def _candidates(self, row: Matrix, bound: Value, count: int) -> Value:
        """Gather the elements that are within the bound, and return how many there are."""
        code, found = self.code, Variable(self.code.constant(0, int64))

        def search(start: Index, size: int) -> None:
            keys = self._keys(row, start, size)
            hits = code.bits(keys <= bound) & (2**size - 1)
            with code.when(hits.differs(0)):
                # Once there are enough, a later one that ties with the bound is of no use.
                left = Variable(
                    code.select(found.get() < count, hits, hits & code.bits(keys < bound))
                )
                with between(code, 0, code.intrinsic("ctpop", left.get())):
                    below = left.get() - 1
                    place = code.intrinsic("ctpop", below & ~left.get()) + start
                    key = self._key(row.moved(0, place).load())
                    self.items.put(found.get(), key, code.convert(place, self.position))
                    found.set(found.get() + 1)
                    left.set(left.get() & below)

        in_pieces(code, self.length, self.lanes, search)
        return found.get()

    def _sorted(self, length: Index) -> _KeysAndPositions:
        """Sort the first of `items`. The result is there or in `spare`."""
        starts = [Variable(x.pointer) for x in self.spare]

        def by_radix() -> None:
            for start, found in zip(starts, self._by_radix(length), strict=True):
                start.set(found.pointer)

        most = _MOST_RANKED * self.lanes
        is_short = self.length <= most or length <= most
        self.code.either(is_short, functools.partial(self._by_rank, length), by_radix)
        return self._at(starts)

    def _by_rank(self, length: Index) -> None:
        code, lanes, keys = self.code, self.lanes, self.items.keys
        ranks = self._scratch((_MOST_RANKED + 1) * lanes, self.key)
        with code.loop(0, (code.constant(lanes - 1, int64) + length) / lanes) as vector:
            own, places = keys.moved(0, vector * lanes).load(lanes), self._from(vector * lanes)
            rank = Variable(code.constant(0, self.key, lanes))
            with code.loop(0, length) as other:
                key, place = keys.moved(0, other).load(), self._number(other)
                precedes = code.select(places > place, key <= own, key < own)
                rank.set(code.select(precedes, rank.get() + 1, rank.get()))
            ranks.moved(0, vector * lanes).store(rank.get())
        with code.loop(0, length) as item:
            self.spare.put(ranks.moved(0, item).load(), *self.items.get(item))

    def _by_radix(self, length: Index) -> _KeysAndPositions:
        code, passes = self.code, self.key.itemsize
        counts = self._scratch(passes * _BUCKETS, self.position)._replace(down=_BUCKETS)

        def bucket(key: Value, iteration: Index) -> Matrix:
            unsigned = code.convert(key ^ int(np.iinfo(self.key).min), int64)
            return counts.moved(iteration, unsigned >> 8 * iteration & (_BUCKETS - 1))

        with code.loop(0, passes * _BUCKETS // 16) as piece:
            counts.moved(0, 16 * piece).store(code.constant(0, self.position, 16))
        with code.loop(0, length) as item:
            key = self.items.get(item)[0]
            for count in [bucket(key, iteration) for iteration in range(passes)]:
                count.store(count.load() + 1)
        here, there = ([Variable(x.pointer) for x in each] for each in (self.items, self.spare))
        with code.loop(0, passes) as iteration:
            source, destination = self._at(here), self._at(there)
            # A byte that all keys share needs no pass.
            with code.when(bucket(source.get(0)[0], iteration).load() < self._number(length)):
                total = Variable(code.constant(0, self.position))
                with code.loop(0, _BUCKETS) as digit:
                    size = counts.moved(iteration, digit).load()
                    counts.moved(iteration, digit).store(total.get())
                    total.set(total.get() + size)
                with code.loop(0, length) as item:
                    key, position = source.get(item)
                    place = (count := bucket(key, iteration)).load()
                    count.store(place + 1)
                    destination.put(place, key, position)
                for start, new in zip(here + there, destination + source, strict=True):
                    start.set(new.pointer)
        return self._at(here)

    def _keys(self, row: Matrix, start: Index, size: int) -> Value:
        return self._key(row.moved(0, start).load(self.lanes, size))

    def _key(self, x: Value) -> Value:
        code, limits = self.code, np.iinfo(self.key)
        if x.dtype.kind == "f":
            bits = code.reinterpret(x + 0, self.key)  # The sum turns -0 into 0.
            key = code.select(bits < 0, bits ^ int(limits.max), bits)
            key = code.select(x.differs(x), int(limits.max), key)
        else:
            key = code.convert(x, self.key)
            if x.dtype.kind == "u" and x.dtype.itemsize == self.key.itemsize:
                key = key ^ int(limits.min)
        return ~key if self.largest else key

    def _from(self, start: Index) -> Value:
        return self.code.sequence(range(self.lanes), self.position) + self._number(start)

    def _number(self, index: Index) -> Value:
        return self.code.convert(self.code.alike(index, self.code.begin)[0], self.position)

    def _at(self, starts: list[Variable]) -> _KeysAndPositions:
        return _KeysAndPositions(
            *(x._replace(pointer=y.get()) for x, y in zip(self.items, starts, strict=True))
        )

    def _scratch(self, size: int, dtype: Dtype) -> Matrix:
        return Matrix(self.code.scratch(size * dtype.itemsize), dtype, 0)
