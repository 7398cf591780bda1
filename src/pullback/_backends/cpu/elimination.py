"""Routines for LU and Cholesky factors, and for solving with them, in float64 at any size.

They take a matrix one strip of columns at a time. A strip stays in the cache while it meets all the
factors to its left, a register tile at a time. Each element loses its products in order, as in
plain elimination, so neither the width of the vectors nor the cut into panels changes a bit.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

from pullback._backends.cpu.code import Code, Index, Value, Variable
from pullback._backends.cpu.kernel import between
from pullback._backends.cpu.small_products import Matrix, in_pieces
from pullback._backends.cpu.target import Target
from pullback._graph.types import boolean, float64, int64

_Row: TypeAlias = list[Value]

# Factors are padded with the identity to whole strips, on any processor.
_WIDEST = 24
# The bits of a matrix's form: whether anything but zeros lies below its diagonal, and above it.
_BELOW, _ABOVE = 1, 2


def padded_size(size: int) -> int:
    step = 4 if size <= 4 else 8 if size <= _WIDEST else _WIDEST
    return -(-size // step) * step


def in_whole_tiles(size: int) -> int:
    """Return the least padded size that a `Solver` takes, on any processor."""
    return size + -size % (4 if size <= 4 else 8)


def panels(size: int, count: int) -> list[range]:
    """Cut the columns into at most `count` ranges of whole strips."""
    step = _WIDEST * math.ceil(size / count / _WIDEST)
    return [range(start, min(start + step, size)) for start in range(0, size, step)]


def _lanes(target: Target, size: int) -> int:
    """How many float64 are in a vector, and how many rows in a tile."""
    return 8 if size > 4 and target.vector_bytes >= 64 else 4


class _Strip:
    """Some columns of all the rows, to be combined with the `factors` of a matrix of `size`."""

    def __init__(self, code: Code, factors: Matrix, size: int, lanes: int, vectors: int) -> None:
        self.code, self.factors, self.size, self.lanes = code, factors, size, lanes
        self.height, self.width = _lanes(code.target, size), lanes * vectors
        self.starts = range(0, self.width, lanes)
        self.own = Matrix(code.scratch(8 * factors.down * self.width), float64, self.width)

    def load(self, matrix: Matrix) -> _Row:
        return [matrix.moved(0, start).load(self.lanes) for start in self.starts]

    def store(self, matrix: Matrix, row: _Row) -> None:
        for start, vector in zip(self.starts, row, strict=True):
            matrix.moved(0, start).store(vector)

    def copy(self, source: Matrix, destination: Matrix, first: Index, stop: Index) -> None:
        with self.code.loop(first, stop) as row:
            self.store(destination.moved(row), self.load(source.moved(row)))

    def less(self, row: _Row, factor: Value, other: _Row) -> _Row:
        factor = -self.code.splat(factor, self.lanes)
        return [self.code.multiply_add(factor, y, x) for x, y in zip(row, other, strict=True)]

    def reduced(self, top: Index, count: Index, known: Callable[[Index], Index]) -> list[_Row]:
        """Return a tile's rows, less their products with `count` rows that are already solved."""
        tile = [list(map(Variable, self.load(self.own.moved(top + n)))) for n in range(self.height)]
        factors = self.factors.moved(top)
        with between(self.code, 0, count) as iteration:
            place = known(iteration)
            solved, column = self.load(self.own.moved(place)), factors.moved(0, place)
            for n, totals in enumerate(tile):
                row = self.less([x.get() for x in totals], column.moved(n).load(), solved)
                for total, vector in zip(totals, row, strict=True):
                    total.set(vector)
        return [[x.get() for x in totals] for totals in tile]

    def forward(self, tiles: Index, solved: Index, divides: Value | bool, done: int = 0) -> None:
        """Substitute down through so many tiles. Those past the first `solved` only lose the
        products with those. The products with the first `done` rows are gone already.
        """
        code = self.code
        with between(code, done // self.height, tiles) as tile:
            stop = code.intrinsic("smin", code.constant(0, int64) + tile, solved) * self.height
            rows = self.reduced(
                top := tile * self.height, stop - done, lambda iteration: iteration + done
            )
            code.either(
                tile < solved,
                lambda: self._put(top, self._solved(top, rows, range(self.height), divides)),
                lambda: self._put(top, rows),
            )

    def backward(self, tiles: int, divides: Value | bool) -> None:
        height = self.height
        with self.code.loop(0, tiles) as iteration:
            top = (tiles - 1 - iteration) * height
            rows = self.reduced(
                top, iteration * height, lambda iteration: tiles * height - 1 - iteration
            )
            self._put(top, self._solved(top, rows, range(height)[::-1], divides))

    def _solved(
        self, top: Index, rows: list[_Row], order: range, divides: Value | bool
    ) -> list[_Row]:
        code, corner, rows = self.code, self.factors.moved(top, top), list(rows)
        for done, n in enumerate(order, 1):
            if divides is not False:
                pivot = corner.moved(n, n).load()
                pivot = pivot if divides is True else code.select(divides, pivot, 1)
                rows[n] = [x / pivot for x in rows[n]]
            for later in order[done:]:
                rows[later] = self.less(rows[later], corner.moved(later, n).load(), rows[n])
        return rows

    def _put(self, top: Index, rows: list[_Row]) -> None:
        for n, row in enumerate(rows):
            self.store(self.own.moved(top + n), row)


def strip_of_factors(target: Target, size: int) -> tuple[int, int]:
    """Return its lanes and its vectors."""
    lanes = _lanes(target, size)
    return lanes, next(n for n in (3, 2, 1) if padded_size(size) % (n * lanes) == 0)


class Factoriser(_Strip):
    """Factorises a matrix in `factors`."""

    def __init__(self, code: Code, factors: Matrix, size: int) -> None:
        super().__init__(code, factors, size, *strip_of_factors(code.target, size))
        self.strips = -(-size // self.width)
        if self.strips == 1 and factors.down == self.width:
            self.own = factors

    def take(self, matrix: Matrix) -> tuple[Value, Value]:
        """Copy the matrix in. Return whether it is finite, and its form."""
        code, lanes, padded = self.code, self.lanes, self.factors.down
        bad, below, above = (Variable(code.constant(False, boolean, lanes)) for _ in range(3))
        if padded > self.size:
            with code.loop(0, padded) as row, code.loop(0, padded // lanes) as vector:
                ones = code.convert(self._columns(vector * lanes).equals(row), float64)
                self.factors.moved(row, vector * lanes).store(ones)
        with code.loop(0, self.size) as row:

            def copy(start: Index, count: int) -> None:
                x = code.convert(matrix.moved(row, start).load(lanes, count), float64)
                x = x if count == lanes else code.select(code.mask(lanes, count), x, 0)
                self.factors.moved(row, start).store(x)
                bad.set(bad.get() | ~(code.intrinsic("fabs", x) < math.inf))
                below.set(below.get() | (x.differs(0) & (self._columns(start) < row)))
                above.set(above.get() | (x.differs(0) & (self._columns(start) > row)))

            in_pieces(code, self.size, lanes, copy)
        sides = [code.convert(code.bits(x.get()).differs(0), int64) for x in (below, above)]
        return code.bits(bad.get()).equals(0), sides[0] * _BELOW + sides[1] * _ABOVE

    def eliminate(self, panel: range, order: Matrix, sign: Matrix, form: Value) -> None:
        """Eliminate some columns with partial pivoting, unless the matrix is triangular already.

        `order` says which row of the matrix each row of the factors stands for, and each swap
        iterations the `sign`.
        """
        code, strips = self.code, (panel.start // self.width, -(-panel.stop // self.width))
        with code.when(form.equals(_BELOW | _ABOVE)), code.loop(*strips) as strip:
            left = strip * self.width
            if self.own is not self.factors:
                self._reduce(left, panel.start, strip * (self.width // self.height))
            with code.loop(left, self._end(left)) as k:
                largest = self._pivot_row(k, k - left)
                with code.when(largest.differs(k)):
                    sign.store(-sign.load())
                    self._swap(order, k, largest)
                pivot = self.own.moved(k, k - left).load()
                pivot, top = code.select(pivot.equals(0), 1, pivot), self.load(self.own.moved(k))
                with between(code, k + 1, self.size) as row:
                    factor = self.own.moved(row, k - left).load() / pivot
                    self._eliminate(row, k - left, factor, top)
            if self.own is not self.factors:
                self.copy(self.own, self.factors.moved(0, left), panel.start, self.size)

    def apply(self, panel: range, strip: Index, form: Value) -> None:
        """Take the products with an eliminated panel off one of the strips to its right."""
        with self.code.when(form.equals(_BELOW | _ABOVE)):
            left = strip * self.width + panel.stop
            self._reduce(left, panel.start, panel.stop // self.height)
            self.copy(self.own, self.factors.moved(0, left), panel.start, self.size)

    def _reduce(self, left: Index, done: int, solved: Index) -> None:
        tiles = -(-self.size // self.height)
        self.copy(self.factors.moved(0, left), self.own, done, tiles * self.height)
        self.forward(tiles, solved, divides=False, done=done)

    def determinants_sign(self, of_swaps: Value) -> Value:
        code, sign = self.code, Variable(of_swaps)
        with code.loop(0, self.size) as k:
            pivot = self.factors.moved(k, k).load()
            unit = code.select(pivot > 0, 1, code.select(pivot < 0, -1, pivot))
            sign.set(sign.get() * unit)
        return sign.get() + 0

    def cholesky(self, is_finite: Value) -> Value:
        """Leave the factor of a symmetric matrix in the lower triangle. Return if it has one."""
        code, own, is_definite = self.code, self.own, Variable(is_finite)
        with code.loop(0, self.strips) as strip:
            left, tiles = strip * self.width, self.width // self.height
            if own is not self.factors:
                self.copy(self.factors.moved(0, left), own, 0, left + self.width)
                self.forward(strip * tiles, strip * tiles, divides=True)
                with between(code, 0, left) as row, code.loop(0, self.width) as column:
                    self.factors.moved(left + column, row).store(own.moved(row, column).load())
                with code.loop(0, tiles) as tile:
                    top = left + tile * self.height
                    self._put(top, self.reduced(top, left, lambda iteration: iteration))
            with code.loop(left, end := self._end(left)) as k:
                pivot = own.moved(k, k - left).load()
                is_definite.set(is_definite.get() & (pivot > 0))
                root, top_row = code.intrinsic("sqrt", pivot), self.load(own.moved(k))
                top_row = self._from_column(k - left, top_row, root, [x / root for x in top_row])
                self.store(own.moved(k), top_row)
                with between(code, k + 1, end) as row:
                    self._eliminate(row, k - left, own.moved(k, row - left).load(), top_row)
            if own is not self.factors:
                self.copy(own, self.factors.moved(0, left), left, left + self.width)
        return is_definite.get()

    def _end(self, left: Index) -> Value:
        return self.code.intrinsic("smin", self.code.constant(self.width, int64) + left, self.size)

    def _pivot_row(self, k: Index, column: Index) -> Value:
        code = self.code
        best, largest = Variable(code.constant(0, int64) + k), Variable(code.constant(0, float64))
        with code.loop(k, self.size) as row:
            size = code.intrinsic("fabs", self.own.moved(row, column).load())
            is_larger = size > largest.get()
            best.set(code.select(is_larger, row, best.get()))
            largest.set(code.select(is_larger, size, largest.get()))
        return best.get()

    def _swap(self, order: Matrix, one: Index, other: Index) -> None:
        def exchange(first: Matrix, second: Matrix, lanes: int) -> None:
            values = first.load(lanes), second.load(lanes)
            first.store(values[1])
            second.store(values[0])

        exchange(order.moved(0, one), order.moved(0, other), 1)
        for matrix in [self.own] if self.own is self.factors else [self.own, self.factors]:
            with self.code.loop(0, matrix.down // self.lanes) as vector:
                start = vector * self.lanes
                exchange(matrix.moved(one, start), matrix.moved(other, start), self.lanes)

    def _eliminate(self, row: Index, column: Index, factor: Value, top: _Row) -> None:
        """Take a multiple of the pivot's row off another, and note the factor in its column."""
        old = self.load(place := self.own.moved(row))
        self.store(place, self._from_column(column, old, factor, self.less(old, factor, top)))

    def _from_column(self, column: Index, before: _Row, at: Value, after: _Row) -> _Row:
        code, places = self.code, map(self._columns, self.starts)
        return [
            code.select(place > column, new, code.select(place.equals(column), at, old))
            for place, old, new in zip(places, before, after, strict=True)
        ]

    def _columns(self, start: Index) -> Value:
        return self.code.sequence(range(self.lanes), int64) + start


def strip_of(target: Target, size: int, columns: int) -> tuple[int, int]:
    """Return the lanes and the vectors of a strip of right sides."""
    lanes = min(_lanes(target, max(size, columns)), 1 << (columns - 1).bit_length())
    vectors = -(-columns // lanes)
    return lanes, -(-vectors // -(-vectors // 3))


class Solver(_Strip):
    """Solves for one strip of right sides, with the factors of `lu` or their transpose."""

    def take(self, right: Matrix, order: Matrix | None, columns: int) -> None:
        code, counts = self.code, self._counts(columns)
        zero = code.constant(0, float64, self.lanes)
        with code.loop(0, self.size) as row:
            source = right.moved(order.moved(0, row).load() if order else row)
            vectors = [source.moved(0, x).load(self.lanes, count) for x, count in counts.items()]
            vectors = [code.convert(x, float64) for x in vectors]
            self.store(self.own.moved(row), vectors + [zero] * (len(self.starts) - len(counts)))
        for row in range(self.size, self.size + -self.size % self.height):
            self.store(self.own.moved(row), [zero] * len(self.starts))

    def substitute(self, form: Value, transposed: bool) -> None:
        """The diagonal is the upper factor's, unless there is only a lower one."""
        tiles, is_lower = -(-self.size // self.height), form.equals(_BELOW)
        lower, upper = ((form & _BELOW).differs(0), is_lower), (~is_lower, True)
        (goes_down, divides_down), (goes_up, divides_up) = (
            (upper, lower) if transposed else (lower, upper)
        )
        with self.code.when(goes_down):
            self.forward(tiles, tiles, divides_down)
        with self.code.when(goes_up):
            self.backward(tiles, divides_up)

    def substitute_triangle(self, upper: bool) -> None:
        tiles = -(-self.size // self.height)
        if upper:
            self.backward(tiles, divides=True)
        else:
            self.forward(tiles, tiles, divides=True)

    def give(self, out: Matrix, order: Matrix | None, sign: Value, columns: int) -> None:
        code, is_regular = self.code, self.code.intrinsic("fabs", sign).equals(1)
        with code.loop(0, self.size) as row:
            place = out.moved(order.moved(0, row).load() if order else row)
            for start, count in self._counts(columns).items():
                x = code.select(is_regular, self.own.moved(row, start).load(self.lanes), math.nan)
                place.moved(0, start).store(code.convert(x, out.dtype), count)

    def _counts(self, columns: int) -> dict[int, int]:
        return {x: min(self.lanes, columns - x) for x in range(0, columns, self.lanes)}
