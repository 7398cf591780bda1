"""Products of blocks that fit in the cache, for kernels that do other work between them."""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

from pullback._backends.cpu.code import Code, Index, Value, Variable
from pullback._backends.cpu.halves import converted
from pullback._backends.cpu.kernel import advance, between, in_vectors, with_edge
from pullback._backends.cpu.tiles import Axis, best_tile
from pullback._graph.sizes import ceiling, common_factor, is_size
from pullback._graph.types import Dtype, int64

# A dot product keeps so many interleaved totals, on every processor.
_TOTALS = 16


class Matrix(NamedTuple):
    """Where a block starts, and the elements from row to row and from column to column."""

    pointer: Value
    dtype: Dtype
    down: int
    across: int = 1
    conversions: tuple[Dtype, ...] = ()  # What each element goes through once it is loaded.

    @property
    def transposed(self) -> "Matrix":
        return self._replace(down=self.across, across=self.down)

    def moved(self, row: Index, column: Index = 0) -> "Matrix":
        position = advance(advance(0, row, self.down), column, self.across)
        return self._replace(pointer=self.pointer.code.at(self.pointer, position, self.dtype))

    def load(self, lanes: int = 1, count: int | None = None) -> Value:
        """Return the first elements of the first row. With no stride, that is one number."""
        if not self.across:
            lanes, count = 1, 1
        value = self.pointer.code.load(self.pointer, self.dtype, lanes, count or lanes)
        return converted(value, self.conversions)

    def load_where(self, mask: Value) -> Value:
        value = self.pointer.code.load_where(self.pointer, self.dtype, mask)
        return converted(value, self.conversions)

    def store(self, value: Value, count: int | None = None) -> None:
        self.pointer.code.store(value, self.pointer, count or value.lanes)


def in_pieces(code: Code, size: int, step: int, body: Callable[[Index, int], None]) -> None:
    """Emit `body(start, count)` for each `step` of `size` elements, and for those left over."""
    with code.loop(0, ceiling(size, step)) as piece:
        with_edge(code, piece, size, step, lambda count: body(piece * step, count))


def fill(code: Code, first: Matrix, size: int, number: float) -> None:
    """Set so many elements that lie side by side."""
    vector = code.constant(number, first.dtype, 16)
    in_pieces(code, size, 16, lambda start, count: first.moved(0, start).store(vector, count))


def multiply(
    code: Code,
    left: Matrix,
    right: Matrix,
    out: Matrix,
    sizes: tuple[Index, Index, int],
    kept: Matrix | bool = False,
) -> None:
    """Set `out` to `left @ right`. `sizes` are the rows, the summed length and the columns.

    The product is added to what `out` holds if that is `kept`, or to that times a row of factors.
    """
    rows, length, columns = sizes
    rows = code.constant(rows, int64) if is_size(rows) else rows
    if columns == 1 and left.down == 1 and isinstance(rows, int):
        kept = kept._replace(across=0) if isinstance(kept, Matrix) else kept
        left, right, out, rows, columns = right.transposed, left.transposed, out.transposed, 1, rows

    def finish(place: Matrix, column: Index, total: Value, count: int) -> None:
        if isinstance(kept, Matrix):
            factors = kept.moved(0, column).load(total.lanes, count)
            total = code.multiply_add(place.load(total.lanes, count), factors, total)
        elif kept:
            total = place.load(total.lanes, count) + total
        place.store(total, count)

    if columns == 1 and left.across == right.down == 1 and isinstance(length, int):
        with code.loop(0, rows) as row:
            finish(out.moved(row), 0, _dot(code, left.moved(row), right.transposed, length), 1)
        return
    known = common_factor(columns)  # A tile no wider leaves no edge.
    known = known if known >= _TOTALS else columns
    tile = best_tile((Axis(rows if isinstance(rows, int) else 840),), known, out.dtype, code.target)

    def one_tile(row: Index, height: int, column: Index, width: int) -> None:
        counts = in_vectors(width, tile.width, tile.lanes)
        zero = code.constant(0, out.dtype, tile.lanes)
        totals = {(y, x): Variable(zero) for y in range(height) for x in counts}
        first_left, first_right = left.moved(row), right.moved(0, column)
        with code.loop(0, length) as iteration:
            numbers, line = first_left.moved(0, iteration), first_right.moved(iteration)
            vectors = {x: line.moved(0, x).load(tile.lanes, count) for x, count in counts.items()}
            for y in range(height):
                number = code.splat(numbers.moved(y).load(), tile.lanes)
                for x, vector in vectors.items():
                    totals[y, x].set(code.multiply_add(number, vector, totals[y, x].get()))
        corner = out.moved(row, column)
        for (y, x), total in totals.items():
            finish(corner.moved(y, x), column + x, total.get(), counts[x])

    def panel(column: Index, width: int) -> None:
        tiles = functools.partial(one_tile, column=column, width=width)
        if isinstance(rows, int):
            return in_pieces(code, rows, tile.rows, tiles)
        done: Index = 0
        for height in sorted({tile.rows, max(1, tile.rows // 3), 1}, reverse=True):
            count = (rows - done) / height
            with between(code, 0, count) as number:
                tiles(number * height + done, height)
            done = count * height + done

    in_pieces(code, columns, tile.width, panel)


def _dot(code: Code, one: Matrix, other: Matrix, length: int) -> Value:
    products = []
    for start in range(0, length, _TOTALS):
        count = min(_TOTALS, length - start)
        both = one.moved(0, start).load(_TOTALS, count) * other.moved(0, start).load(_TOTALS, count)
        products.append(
            both if count == _TOTALS else code.select(code.mask(_TOTALS, count), both, 0)
        )
    total = functools.reduce(operator.add, products)
    while half := total.lanes // 2:
        total = code.shuffle(total, range(half)) + code.shuffle(total, range(half, 2 * half))
    return total
