"""Products that pack their operands as they go, in the manner of Goto's algorithm.

A unit of work copies a block of `right` into its thread's scratch memory, takes many rows through
it, and goes on down the summed axes. Each sum is carried on from block to block, so the bits are
those of any other product.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pullback._backends.buffer import ALIGNMENT
from pullback._backends.cpu import few_rows
from pullback._backends.cpu.code import Code, Index, Value
from pullback._backends.cpu.kernel import (
    Blocks,
    Kernel,
    advance,
    digits_of,
    in_vectors,
    lanes_for,
    least,
    quotient,
    up_to,
    with_edge,
)
from pullback._backends.cpu.small_products import Matrix
from pullback._backends.cpu.target import Target
from pullback._backends.cpu.tiles import (
    ITERATIONS_AHEAD,
    Axis,
    Contraction,
    best_tile,
    moved,
    trip_count,
)
from pullback._backends.cpu.transposes import transpose
from pullback._graph.sizes import ceiling, is_size, typical

# A block of `right` is at most so deep, and so large, which fills part of a second-level cache.
_DEPTH, _BLOCK_BYTES = 384, 384 * 1024
# So few rows read `right` where it is, in long runs, and keep the results in the first-level cache.
_FEW_ROWS, _FEW_ROWS_BYTES = 16, 16 * 1024
# A transposed `left` is copied too, about so many rows at a time.
_GROUP_ROWS = 48
# What fetching an element from afar costs, in multiplications of one element.
_FETCH = 24
# A tile with fewer rows waits for its block of `right` to come from the second-level cache.
_SQUAT_ROWS, _SQUAT_SLOWDOWN = 6, 1.05


class BlockedContraction(Contraction):
    """`right` is contiguous along its columns, or else along all that is summed."""

    has_panels = False

    def slowdown_with(self, rows: tuple[Axis, ...], target: Target) -> float:
        packing = (1 + _FETCH / typical(trip_count(rows))) / (
            1 + _FETCH / typical(trip_count(self.rows))
        )
        return packing * super().slowdown_with(rows, target)

    def _kernel(self, target: Target) -> Kernel:
        if few_rows.suits(self):
            return few_rows.kernel(self, target)
        # A narrower tile reads less of `right`, and its panels may be shared more evenly.
        emitters = [_BlockedEmitter(self, target)]
        if (self.threads > 1 or emitters[0].is_squat) and (vectors := self.tile.vectors - 1):
            tile = best_tile(tuple(self.rows), self.columns, self.out.dtype, target, vectors)
            emitters.append(_BlockedEmitter(dataclasses.replace(self, tile=tile), target))
        return min(emitters, key=_BlockedEmitter.total_cost).kernel()


class _Block(NamedTuple):
    """Part of the summed axes: a range of each, in all `depth` iterations from `first`."""

    ranges: Sequence[tuple[Index, Index | None]]
    first: Index
    depth: Index
    resumes: Value | bool


class _BlockedEmitter:
    def __init__(self, product: BlockedContraction, target: Target) -> None:
        self.product, self.code, self.dtype = product, Code(target), product.out.dtype
        self.tile, self.summed, self.along = product.tile, product.summed, product.along
        is_plain = product.panel_stride == 1 and not any(product.conversions)
        self.packs_right = (
            is_size(rows := trip_count(product.rows)) or rows > _FEW_ROWS or not is_plain
        )
        self.packs_left = self.packs_right and self.summed[-1].left != 1 == self.along.left
        assert self.packs_left or not product.conversions[0]
        sizes = [axis.size for axis in self.summed]
        # `left` is packed again for each block of columns, so those are then shallow and wide.
        is_wide = typical(product.columns) * _DEPTH * self.dtype.itemsize > _BLOCK_BYTES
        depth = _DEPTH // 2 if self.packs_left and is_wide else _DEPTH
        self.blocks = Blocks.of(sizes, depth if self.packs_right else ITERATIONS_AHEAD)
        # The iterations that one iteration of each summed axis stands for.
        self.spans = [math.prod(sizes[n + 1 :]) for n in range(len(sizes))]
        self.depth = self.blocks.step * self.spans[self.blocks.depth]
        # A group of tiles has so many rows, and a unit takes it whole.
        self.group = self.tile.rows * math.ceil(self._rows_a_group() / self.tile.rows)
        self.groups = product.rows_in_steps(self.group)
        self.panels = ceiling(product.columns, self.tile.width)
        self.unit = self._unit()
        # Few rows are updated so often that threads would fight over the cache lines between them.
        self.sums_apart = not self.packs_right and product.threads > 1 and len(product.rows) == 1
        if self.sums_apart:
            self.along = self.along._replace(out=self.unit[1] * self.tile.width)

    def _rows_a_group(self) -> float:
        product, size = self.product, self.along.size
        if is_size(size):
            return _GROUP_ROWS
        count = math.ceil(size / _GROUP_ROWS)
        if count > product.threads and trip_count([*product.batch, *product.rows]) == size:
            count += -count % product.threads  # Nothing else evens out the threads' shares.
        return size / count

    @property
    def is_squat(self) -> bool:
        return self.packs_right and self.tile.rows < _SQUAT_ROWS

    def total_cost(self) -> float:
        slowdown = _SQUAT_SLOWDOWN if self.is_squat else 1
        return self.cost(*map(typical, self.unit)) * self.tile.cycles * slowdown

    def cost(self, groups: int, panels: int) -> float:
        product, total = self.product, typical(trip_count(self.groups))
        count = math.ceil(total / groups) * math.ceil(typical(self.panels) / panels)
        rows = typical(trip_count(product.rows)) * groups / total
        columns = min(panels * self.tile.width, typical(product.columns))
        # A short run of a row costs a wait for memory, as if it were longer.
        return product.rounds(count) * (rows * columns + _FETCH * (rows + columns + 64))

    def _unit(self) -> tuple[int, int]:
        """Return the groups and the panels of a unit. Larger ones fetch less, but share worse."""
        product, width, total = self.product, self.tile.width, trip_count(self.groups)
        row_bytes = _FEW_ROWS_BYTES / typical(trip_count(product.rows))
        if self.packs_right:
            row_bytes = _BLOCK_BYTES / typical(self.depth)
        widest = max(1, int(row_bytes / (width * self.dtype.itemsize)))
        heights = {
            ceiling(typical(total), count): count for count in range(4 * product.threads, 0, -1)
        }
        widths = range(1, min(widest, typical(self.panels)) + 1)
        height, panels = min(itertools.product(heights, widths), key=lambda x: self.cost(*x))
        return ceiling(total, heights[height]), panels

    def kernel(self) -> Kernel:
        code, product, (groups, panels) = self.code, self.product, self.unit
        counts = ceiling(trip_count(self.groups), groups), ceiling(self.panels, panels)
        units = [*product.batch, *map(Axis, counts)]
        starts = [code.argument(number) for number in range(3)]
        with code.loop(code.begin, code.end) as unit:
            *_, down, across = indices = digits_of(unit, [axis.size for axis in units])
            left, right, out = moved(code, starts, units, indices, product.dtypes)
            span = across * panels, least((across + 1) * panels, self.panels)
            results = Matrix(out, self.dtype, product.along.out)
            if self.sums_apart:
                sums = self._scratch(self.along.size, self.along.out)
                sums = sums.moved(0, span[0] * -self.tile.width)
                out = sums.pointer
            with code.loop(0, self.blocks.total) as number:
                block = self._block(number)
                near = self._packed_right(right, block, span, panels) if self.packs_right else right
                stop = least((down + 1) * groups, trip_count(self.groups))
                with code.loop(down * groups, stop) as group:
                    indices = digits_of(group, [axis.size for axis in self.groups])
                    pointers = moved(code, [left, near, out], self.groups, indices, product.dtypes)
                    self._group(pointers, indices[-1], span, block)
            if self.sums_apart:
                self._copy_panels(results, sums, span)
        return Kernel.of(code, [], trip_count(units), product.cycles)

    def _block(self, number: Index) -> _Block:
        ranges = self.blocks.ranges(self.code, number)
        first: Index = 0
        for (start, _), span in zip(ranges, self.spans, strict=True):
            first = advance(first, start, span)
        start, stop = ranges[self.blocks.depth]
        assert stop is not None
        return _Block(ranges, first, (stop - start) * self.spans[self.blocks.depth], number > 0)

    @contextlib.contextmanager
    def _iterations(
        self, block: _Block, start: Value, operand: int
    ) -> Iterator[tuple[Index, Matrix]]:
        """Give each iteration's number within the block, and where an operand has got to."""
        with contextlib.ExitStack() as nest:
            iteration: Index = 0 - block.first
            position: Index = 0
            for axis, span, (first, stop) in zip(
                self.summed, self.spans, block.ranges, strict=True
            ):
                index = first if stop is None else nest.enter_context(self.code.loop(first, stop))
                iteration, position = (
                    advance(iteration, index, span),
                    advance(position, index, axis[operand]),
                )
            yield (
                iteration,
                self._operand(operand, start, self.summed[-1][operand]).moved(0, position),
            )

    def _operand(self, number: int, start: Value, stride: int) -> Matrix:
        """`left` is number 1, as it is among the fields of an `Axis`."""
        dtype, conversions = self.product.dtypes[number - 1], self.product.conversions[number - 1]
        return Matrix(start, dtype, stride, conversions=conversions)

    def _group(
        self, pointers: list[Value], group: Index, span: tuple[Index, Index], block: _Block
    ) -> None:
        """Take a group of rows through a block of `right`, which holds the panels in `span`."""
        code, tile, dtype, (left, right, out) = self.code, self.tile, self.dtype, pointers
        along, summed, ranges = self.along, self.summed, block.ranges
        between_tiles, between_panels = tile.rows * along.left, tile.width
        if self.packs_left:
            left, between_tiles = self._packed_left(left, group, block), self.depth * tile.rows
            along, ranges = along._replace(left=1), [(0, block.depth)]
            summed = [Axis(self.depth, tile.rows, tile.width)]
        elif self.packs_right:
            pairs = zip(summed, self.spans, strict=True)
            summed = [axis._replace(right=iterations * tile.width) for axis, iterations in pairs]
            right = code.at(right, block.first * -tile.width, dtype)
        if self.packs_right:
            between_panels *= self.depth + tile.lanes
            right = code.at(right, span[0] * -between_panels, dtype)
        inner = dataclasses.replace(
            self.product, rows=[along], summed=summed, tile=tile._replace(axis=0)
        )
        first, tiles = group * (self.group // tile.rows), ceiling(along.size, tile.rows)
        steps = [
            Axis(0, left=between_tiles, out=tile.rows * along.out),
            Axis(0, right=between_panels, out=tile.width),
        ]
        count = least(tiles - first, self.group // tile.rows)
        with code.loop(0, count) as number, code.loop(*span) as panel:
            corner = moved(code, [left, right, out], steps, [number, panel], [dtype] * 3)
            emit = functools.partial(
                inner.one_tile, code, corner, ranges, block.resumes, is_packed=self.packs_right
            )
            with_edge(code, first + number, along.size, tile.rows, lambda rows: with_edge(
                code, panel, self.product.columns, tile.width, lambda columns: emit(rows, columns)
            ))  # fmt: skip

    def _packed_left(self, left: Value, group: Index, block: _Block) -> Value:
        """Copy to `(tile, iteration, row within the tile)`."""
        height = self.tile.rows
        packed = self._scratch(self.group // height * self.depth, height)

        def copy(rows: int) -> None:
            with self._iterations(block, left, 1) as (iteration, line):
                self._prefetch(line.moved(ITERATIONS_AHEAD), len(up_to(rows, self.group)))
                place = packed.moved(iteration)
                for n, (start, size) in enumerate(in_vectors(rows, self.group, height).items()):
                    self._copy(place.moved(n * self.depth), line.moved(0, start), height, size)

        with_edge(self.code, group, self.along.size, self.group, copy)
        return packed.pointer

    def _packed_right(
        self, right: Value, block: _Block, span: tuple[Index, Index], panels: int
    ) -> Value:
        """Copy to `(panel, iteration, column within the panel)`, with spare iterations before each
        panel.
        """
        code, width, lanes = self.code, self.tile.width, self.tile.lanes
        columns, stride, apart = self.product.columns, self.product.panel_stride, self.depth + lanes
        packed = self._scratch(panels * apart, width).moved(lanes)
        if stride == 1:
            with self._iterations(block, right, 2) as (iteration, line), code.loop(*span) as panel:
                place, source = (
                    packed.moved((panel - span[0]) * apart + iteration),
                    line.moved(0, panel * width),
                )
                self._prefetch(source.moved(ITERATIONS_AHEAD), width)
                with_edge(
                    code, panel, columns, width, functools.partial(self._copy, place, source, width)
                )
            return packed.pointer
        whole = self._operand(2, right, stride).moved(0, block.first)
        with code.loop(*span) as panel, code.loop(0, self.tile.vectors) as vector:
            # Columns past the last repeat it, and are never read.
            start = panel * width + vector * lanes
            sources = [whole.moved(least(start + n, columns - 1)) for n in range(lanes)]
            with code.loop(0, quotient(block.depth + (lanes - 1), lanes)) as square:
                iteration = least(square * lanes, block.depth - lanes)  # The last one overlaps.
                lines = [x.moved(0, iteration) for x in sources]
                for line in lines:
                    code.prefetch(line.moved(0, 2 * ALIGNMENT // line.dtype.itemsize).pointer)
                place = packed.moved((panel - span[0]) * apart + iteration, vector * lanes)
                for number, value in enumerate(transpose([x.load(lanes) for x in lines])):
                    place.moved(number).store(value)
        return packed.pointer

    def _copy_panels(self, place: Matrix, source: Matrix, span: tuple[Index, Index]) -> None:
        code, width = self.code, self.tile.width
        with code.loop(0, self.along.size) as row, code.loop(*span) as panel:
            to, start = (x.moved(row, panel * width) for x in (place, source))
            copy = functools.partial(self._copy, to, start, width)
            with_edge(code, panel, self.product.columns, width, copy)

    def _scratch(self, rows: int, columns: int) -> Matrix:
        return Matrix(self.code.scratch(rows * columns * self.dtype.itemsize), self.dtype, columns)

    def _copy(self, place: Matrix, source: Matrix, most: int, size: int) -> None:
        widest = self.code.target.vector_bytes // self.dtype.itemsize
        for start, count in in_vectors(size, most, widest).items():
            lanes = lanes_for(count, widest)
            place.moved(0, start).store(source.moved(0, start).load(lanes, count), count)

    def _prefetch(self, row: Matrix, size: int) -> None:
        for start in range(0, size, ALIGNMENT // row.dtype.itemsize):
            self.code.prefetch(row.moved(0, start).pointer)
