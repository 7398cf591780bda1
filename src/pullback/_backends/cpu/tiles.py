"""The contraction emitter: `out = left @ right`, one register tile at a time.

A matmul, a convolution and both of its gradients differ only in the strides of their loops. Each
output is summed in the order of the summed axes, so no choice made here changes a bit.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import ClassVar, NamedTuple

from pullback._backends.buffer import ALIGNMENT
from pullback._backends.cpu.code import Code, Index, Value, Variable
from pullback._backends.cpu.kernel import (
    Blocks,
    Kernel,
    advance,
    between,
    digits_of,
    in_vectors,
    lanes_for,
    up_to,
    with_edge,
)
from pullback._backends.cpu.target import Target
from pullback._backends.cpu.terms import Storage, Term
from pullback._graph.node import Node
from pullback._graph.sizes import ceiling, common_factor, is_size, typical, vary
from pullback._graph.types import Dtype

# A unit of work is up to this many rows by one panel of columns. It takes the summed axes in
# blocks, so that its part of `right` stays in the second-level cache.
_MOST_ROWS, _LEAST_ROWS, _PANEL_BYTES = 96, 24, 128 * 1024
_ENOUGH_UNITS = 32
# Every tile's sides divide this.
_EVEN = 20_160
ITERATIONS_AHEAD = 8
# The multiplications in the unrolled loop of a tile whose `right` is packed.
_UNROLLED = 48


class Method(enum.Enum):
    """The instruction at the heart of a product, and what its operands' elements are to it."""

    VECTORS = "product"
    PAIRS = "product of pairs"  # Each element is two bfloat16, which one instruction sums.
    ONE_PIECE = "matrix product of bfloat16"  # Each is a bfloat16, widened.
    THREE_PIECES = "matrix product"


class Axis(NamedTuple):
    """A loop, and how many elements one iteration of it advances in each operand."""

    size: int
    left: int = 0
    right: int = 0
    out: int = 0


class Tile(NamedTuple):
    cycles: float  # For one iteration of the summed axes, over all rows and columns.
    axis: int  # Which of the row axes it runs along.
    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


def best_tile(
    rows: tuple[Axis, ...], columns: int, dtype: Dtype, target: Target, wide: int = 0
) -> Tile:
    """Return the tile that covers the output in the fewest cycles, edges included.

    `wide` fixes its count of vectors. A size that varies counts as one that leaves no edge.
    """
    if not vary(columns, *(x for axis in rows for x in axis)):
        return _best_tile(rows, columns, dtype, target, wide)
    fixed = tuple(Axis(_EVEN if is_size(x.size) else x.size, common_factor(x.left)) for x in rows)
    width = _EVEN if is_size(columns) else columns
    tile = _best_tile(fixed, width, dtype, target, wide)
    share = typical(trip_count(rows)) * typical(columns) / (trip_count(fixed) * width)
    return tile._replace(cycles=tile.cycles * share)


@functools.lru_cache(maxsize=4096)
def _best_tile(
    rows: tuple[Axis, ...], columns: int, dtype: Dtype, target: Target, wide: int
) -> Tile:
    lanes = lanes_for(columns, target.vector_bytes // max(4, dtype.itemsize))
    row_count, vector_count = math.prod(axis.size for axis in rows), math.ceil(columns / lanes)

    def cycles(height: int, vectors: int) -> float:
        # An iteration waits for its multiplications, its loads, their latency, or the cache.
        return max(height * vectors, height + vectors, 8, 4 * vectors) + (height + vectors) / 4 + 1

    candidates = []
    for number, axis in enumerate(rows):
        # Rows that are a multiple of a page apart compete for one set of the cache.
        tallest = 6 if axis.left * dtype.itemsize % 4096 == 0 else 14
        for vectors in [wide] if wide else range(1, min(4, vector_count) + 1):
            fitting = (target.registers - vectors - 1) // vectors
            for height in range(1, min(axis.size, fitting, tallest) + 1):
                total = sum(
                    down * across * cycles(piece_height, piece_vectors)
                    for piece_height, down in _pieces(axis.size, height)
                    for piece_vectors, across in _pieces(vector_count, vectors)
                )
                total *= row_count / axis.size * (1 if number == len(rows) - 1 else 1.1)
                candidates.append(Tile(total, number, height, vectors, lanes))
    return min(candidates)


def _pieces(size: int, step: int) -> list[tuple[int, int]]:
    """Return the size and the count of the whole pieces, then of the edge piece."""
    return [piece for piece in [(step, size // step), (size % step, 1)] if all(piece)]


@dataclasses.dataclass
class Contraction:
    """The operands are loads, of which only the starts matter: the axes hold the strides.

    Columns are contiguous in `out`, and in each panel of `tile.width` columns of `right`. In a kind
    that has no panels, `panel_stride` is from one column to the next.
    """

    has_panels: ClassVar[bool] = True

    left: Term
    right: Term
    out: Term
    batch: Sequence[Axis]
    rows: Sequence[Axis]
    summed: Sequence[Axis]
    columns: int
    panel_stride: int
    tile: Tile
    method: Method = Method.VECTORS
    # The dtypes that `left` and `right` go through as they are packed, in a kind that packs.
    conversions: tuple[tuple[Dtype, ...], ...] = (), ()
    threads: int = 1  # Among which the work is shared.
    origin: Node | None = None

    @property
    def terms(self) -> list[Term]:
        return [self.left, self.right, self.out]

    @property
    def written(self) -> list[Storage]:
        return [self.out.place[0]]

    @property
    def dtypes(self) -> list[Dtype]:
        return [term.dtype for term in self.terms]

    @property
    def sizes(self) -> tuple[int, ...]:
        return trip_count(self.batch), trip_count(self.rows), trip_count(self.summed), self.columns

    @property
    def across(self) -> list[Axis]:
        """Axes that span the columns of `right` and of `out`."""
        width = self.tile.width
        if not self.has_panels:
            return [Axis(self.columns, 0, self.panel_stride, 1)]
        if self.panel_stride == width:
            return [Axis(self.columns, 0, 1, 1)]
        panels = Axis(ceiling(self.columns, width), right=self.panel_stride)
        return [panels, Axis(width, right=1), Axis(self.columns, out=1)]

    @property
    def cycles(self) -> float:
        return self.tile.cycles * typical(trip_count([*self.batch, *self.summed]))

    @property
    def along(self) -> Axis:
        """The axis of rows that a tile runs along."""
        return self.rows[self.tile.axis]

    def rows_in_steps(self, step: int) -> list[Axis]:
        """Return the axes of rows. The tile's comes last, and takes so many rows at a time."""
        (size, left, _, out), axis = self.along, self.tile.axis
        steps = Axis(ceiling(size, step), left * step, 0, out * step)
        return [*self.rows[:axis], *self.rows[axis + 1 :], steps]

    def rounds(self, units: int) -> float:
        """Return how many units' time it takes, with so many for each of the batch."""
        units *= typical(trip_count(self.batch))
        return math.ceil(units / self.threads) + 0.25 * (self.threads > 1)

    def slowdown_with(self, rows: tuple[Axis, ...], target: Target) -> float:
        """Return how many times as long each row takes, if it has only these at a time."""
        tile = best_tile(rows, self.columns, self.out.dtype, target, self.tile.vectors)
        return (
            tile.cycles
            * typical(trip_count(self.rows))
            / typical(trip_count(rows))
            / self.tile.cycles
        )

    def emit(self, target: Target, known: dict[Hashable, Kernel]) -> Kernel:
        """Products of the same strides have one text, which is kept in `known`."""
        axes = type(self).__name__, tuple(self.batch), tuple(self.rows), tuple(self.summed)
        how = self.tile, self.method, self.conversions, self.threads
        key = *axes, *self.dtypes, self.columns, self.panel_stride, *how
        if key not in known:
            known[key] = self._kernel(target)
        return known[key]._replace(arguments=[(x.place[0], x.place[1].offset) for x in self.terms])

    def _kernel(self, target: Target) -> Kernel:
        code, tile, dtype = Code(target), self.tile, self.out.dtype
        along, tiles = self.along, self.rows_in_steps(tile.rows)
        panels = Axis(ceiling(self.columns, tile.width), 0, self.panel_stride, tile.width)
        lines = typical(trip_count([*self.batch, *self.rows, panels]))
        height = min(_MOST_ROWS, max(lines / _ENOUGH_UNITS, _LEAST_ROWS if lines > 96 else 1))
        height = _LEAST_ROWS * 2 if is_size(trip_count(tiles)) else height
        row_blocks = Blocks.of([trip_count(tiles)], height / tile.rows)
        depth = _PANEL_BYTES / (tile.width * dtype.itemsize)
        summed_blocks = Blocks.of([axis.size for axis in self.summed], depth)
        units = [*self.batch, Axis(row_blocks.total), panels]

        starts = [code.argument(number) for number in range(3)]
        with code.loop(code.begin, code.end) as unit:
            *_, row_block, panel = indices = digits_of(unit, [axis.size for axis in units])
            corner = moved(code, starts, units, indices, self.dtypes)
            ((first, stop),) = row_blocks.ranges(code, row_block)
            assert stop is not None
            with code.loop(0, summed_blocks.total) as block, code.loop(first, stop) as number:
                indices = digits_of(number, [axis.size for axis in tiles])
                pointers = moved(code, corner, tiles, indices, self.dtypes)
                ranges = summed_blocks.ranges(code, block)
                emit = functools.partial(self.one_tile, code, pointers, ranges, block > 0)
                with_edge(code, indices[-1], along.size, tile.rows, lambda rows: with_edge(
                    code, panel, self.columns, tile.width, lambda columns: emit(rows, columns)
                ))  # fmt: skip
        return Kernel.of(code, [], trip_count(units), self.cycles)

    def one_tile(
        self,
        code: Code,
        pointers: list[Value],
        ranges: Sequence[tuple[Index, Index | None]],
        resumes: Value | bool,
        rows: int,
        columns: int,
        is_packed: bool = False,
    ) -> None:
        """Sum over `ranges` of the summed axes, starting from what `out` holds if it `resumes`.

        If `right` `is_packed`, its iterations lie end to end, and the next tile is to the right.
        """
        dtype, lanes, along = self.out.dtype, self.tile.lanes, self.along
        counts, lines = in_vectors(columns, self.tile.width, lanes), up_to(rows, self.tile.rows)
        cells = [(row, start) for row in lines for start in counts]
        sums = {cell: Variable(code.constant(0, dtype, lanes)) for cell in cells}

        def output(row: int, start: int) -> Value:
            return code.at(pointers[2], row * along.out + start, dtype)

        def resume() -> None:
            for (row, start), total in sums.items():
                total.set(code.load(output(row, start), dtype, lanes, counts[start]))

        def add_iteration(left: Value, right: Value) -> None:
            vectors = {
                start: code.load(code.at(right, start, dtype), dtype, lanes, count)
                for start, count in counts.items()
            }
            for row in lines:
                number = code.splat(code.load(code.at(left, row * along.left, dtype), dtype), lanes)
                for start, vector in vectors.items():
                    total = sums[row, start]
                    total.set(multiply_add(number, vector, total.get()))

        in_pairs = self.method is Method.PAIRS
        multiply_add = code.multiply_add_pairs if in_pairs else code.multiply_add
        code.either(resumes, resume, lambda: None)
        is_hot = is_packed and (rows, columns) == (self.tile.rows, self.tile.width)
        if is_hot:  # The next panel's results have left the cache since the last block.
            for row, start in itertools.product(
                lines, range(0, columns, ALIGNMENT // dtype.itemsize)
            ):
                code.prefetch(output(row, columns + start))
        inner, (first, stop) = self.summed[-1], ranges[-1]
        assert stop is not None
        with contextlib.ExitStack() as nest:
            operands = pointers[:2]
            for axis, (begin, end) in zip(self.summed[:-1], ranges, strict=False):
                index = begin if end is None else nest.enter_context(code.loop(begin, end))
                operands = moved(code, operands, [axis], [index], [dtype] * 2)
            unrolled = max(1, _UNROLLED // len(cells)) if is_hot else 1
            for index, count in _unrolled_loop(code, first, stop, unrolled):
                left, right = moved(code, operands, [inner], [index], [dtype] * 2)
                self._prefetch(code, left, right, len(lines), count * lanes * len(counts))
                for iteration in range(count):
                    add_iteration(*moved(code, [left, right], [inner], [iteration], [dtype] * 2))
        for (row, start), total in sums.items():
            code.store(total.get(), output(row, start), counts[start])

    def _prefetch(self, code: Code, left: Value, right: Value, rows: int, columns: int) -> None:
        """Ask for a later iteration's operands, since hardware does not follow strides across
        pages.
        """
        inner, dtype = self.summed[-1], self.out.dtype
        if typical(inner.size) <= 2 * ITERATIONS_AHEAD:
            return
        line = ALIGNMENT // dtype.itemsize
        if abs(typical(inner.left)) >= 4 * line:
            last_row = (rows - 1) * self.along.left
            code.prefetch(code.at(left, ITERATIONS_AHEAD * inner.left + last_row, dtype))
        for start in range(0, columns, line):
            code.prefetch(code.at(right, ITERATIONS_AHEAD * inner.right + start, dtype))


def _unrolled_loop(code: Code, start: Index, stop: Index, most: int) -> Iterator[tuple[Index, int]]:
    """Yield, within each loop, an index and a trip count: `most` while so many are left."""
    if most == 1:
        with code.loop(start, stop) as index:
            yield index, 1
        return
    start, stop = code.alike(start, stop, code.begin)[:2]  # Comparing a size sets a condition.
    rounds = (stop - start) / most
    with between(code, 0, rounds) as number:
        yield start + number * most, most
    with between(code, start + rounds * most, stop) as index:
        yield index, 1


def trip_count(axes: Sequence[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def moved(
    code: Code,
    pointers: list[Value],
    axes: Sequence[Axis],
    indices: Sequence[Index],
    dtypes: Sequence[Dtype],
) -> list[Value]:
    moved = []
    for operand, (pointer, dtype) in enumerate(zip(pointers, dtypes, strict=True), 1):
        position: Index = 0
        for axis, index in zip(axes, indices, strict=True):
            position = advance(position, index, axis[operand])
        moved.append(code.at(pointer, position, dtype))
    return moved
