"""Products whose right operand exceeds the cache, in the manner of Goto's algorithm.

A unit of work copies a block of `right` into its thread's scratch memory, takes many rows through
it, and goes on down the summed axis. Each sum is carried on from block to block, so the bits are
those of any other product.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math

from pullback._backends.buffer import ALIGNMENT
from pullback._backends.cpu import threads
from pullback._backends.cpu.code import Code, Index, Value
from pullback._backends.cpu.kernel import Kernel, digits_of, least, quotient, with_edge
from pullback._backends.cpu.small_products import Matrix
from pullback._backends.cpu.target import Target
from pullback._backends.cpu.tiles import TURNS_AHEAD, Axis, Contraction, moved, turns

# A block of `right` is so deep and at most so wide, which fills part of a second-level cache.
_DEPTH, _BLOCK_BYTES = 384, 1024
# So few rows read `right` where it is, in long runs, and keep the results in the first-level cache.
_FEW_ROWS, _FEW_ROWS_BYTES = 16, 16 * 1024
# A transposed `left` is copied too, about so many rows at a time.
_GROUP_ROWS = 48
# What fetching an element from afar costs, in multiplications of one element.
_FETCH = 24


class BlockedContraction(Contraction):
    """There is one axis of rows and one that is summed. `right` is contiguous along that axis or
    along its columns, and `panel_stride` is the elements from one column to the next.
    """

    def _kernel(self, target: Target) -> Kernel:
        return _Emitter(self, target).kernel()


class _Emitter:
    def __init__(self, product: BlockedContraction, target: Target) -> None:
        self.product, self.code, self.dtype = product, Code(target), product.out.dtype
        (self.rows,), (self.summed,), self.tile = product.rows, product.summed, product.tile
        self.packs_right = self.rows.size > _FEW_ROWS or product.panel_stride != 1
        self.packs_left = self.packs_right and self.summed.left != 1 == self.rows.left
        self.depth = TURNS_AHEAD
        if self.packs_right:
            blocks = math.ceil(self.summed.size / _DEPTH)
            self.depth = 16 * math.ceil(self.summed.size / blocks / 16)
        # The rows of a group of tiles, which a unit takes whole.
        self.group = self.tile.rows * math.ceil(_GROUP_ROWS / self.tile.rows)
        self.groups = math.ceil(self.rows.size / self.group)
        self.panels = math.ceil(product.columns / self.tile.width)

    def _unit(self) -> tuple[int, int]:
        """Return the groups and the panels of a unit. Larger ones fetch less, but share worse."""
        team, width = threads.team().size, self.tile.width
        row_bytes = _BLOCK_BYTES if self.packs_right else _FEW_ROWS_BYTES // self.rows.size
        widest = max(1, row_bytes // (width * self.dtype.itemsize))

        def cost(unit: tuple[int, int]) -> float:
            groups, panels = unit
            count = math.ceil(self.groups / groups) * math.ceil(self.panels / panels)
            rounds = math.ceil(count * turns(self.product.batch) / team) + 0.25 * (team > 1)
            rows, columns = min(groups * self.group, self.rows.size), panels * width
            # A short run of a row costs a wait for memory, as if it were longer.
            return rounds * (rows * columns + _FETCH * (rows + columns + 64))

        heights = {math.ceil(self.groups / count) for count in range(1, 4 * team + 1)}
        return min(
            itertools.product(sorted(heights), range(1, min(widest, self.panels) + 1)), key=cost
        )

    def kernel(self) -> Kernel:
        code, product, (groups, panels) = self.code, self.product, self._unit()
        counts = math.ceil(self.groups / groups), math.ceil(self.panels / panels)
        units = [*product.batch, *map(Axis, counts)]
        starts = [code.argument(number) for number in range(3)]
        with code.loop(code.begin, code.end) as unit:
            *_, down, across = indices = digits_of(unit, [axis.size for axis in units])
            pointers = moved(code, starts, units, indices, self.dtype)
            left = Matrix(pointers[0], self.dtype, self.rows.left, self.summed.left)
            right = Matrix(pointers[1], self.dtype, self.summed.right, product.panel_stride)
            out = Matrix(pointers[2], self.dtype, self.rows.out)
            span = across * panels, least((across + 1) * panels, self.panels)
            with code.loop(0, math.ceil(self.summed.size / self.depth)) as block:
                first = block * self.depth
                depth = least(self.summed.size - first, self.depth)
                near = right.moved(first, span[0] * self.tile.width)
                if self.packs_right:
                    near = self._packed_right(right, first, depth, span, panels)
                with code.loop(down * groups, least((down + 1) * groups, self.groups)) as group:
                    self._group(left.moved(0, first), near, out, group, span, depth, block > 0)
        return Kernel(code.text(), [], turns(units), product.cycles, code.scratch_bytes)

    def _group(
        self,
        left: Matrix,
        right: Matrix,
        out: Matrix,
        group: Index,
        span: tuple[Index, Index],
        depth: Index,
        resumes: Value | bool,
    ) -> None:
        """Take a group of rows through a block of `right`, which holds the panels in `span`."""
        code, tile, tiles = self.code, self.tile, self.group // self.tile.rows
        left = left.moved(group * self.group)
        if self.packs_left:
            left = self._packed_left(left, group, depth)
        inner = dataclasses.replace(
            self.product,
            rows=[self.rows._replace(left=left.down)],
            summed=[Axis(self.summed.size, left.across, right.down)],
        )
        between_panels = self.depth if self.packs_right else 1
        first, stop = (
            group * tiles,
            least((group + 1) * tiles, math.ceil(self.rows.size / tile.rows)),
        )
        with code.loop(first, stop) as number, code.loop(*span) as panel:
            corner = out.moved(number * tile.rows, panel * tile.width)
            pointers = [
                left.moved((number - first) * tile.rows).pointer,
                right.moved(0, (panel - span[0]) * (between_panels * tile.width)).pointer,
                corner.pointer,
            ]
            emit = functools.partial(inner.one_tile, code, pointers, [(0, depth)], resumes)
            with_edge(code, number, self.rows.size, tile.rows, lambda rows: with_edge(
                code, panel, self.product.columns, tile.width, lambda columns: emit(rows, columns)
            ))  # fmt: skip

    def _packed_left(self, left: Matrix, group: Index, depth: Index) -> Matrix:
        packed = self._scratch(self.depth, self.group)
        with self.code.loop(0, depth) as turn:
            copy = functools.partial(self._copy, packed.moved(turn), left.transposed.moved(turn))
            with_edge(self.code, group, self.rows.size, self.group, copy)
        return packed.transposed

    def _packed_right(
        self, right: Matrix, first: Index, depth: Index, span: tuple[Index, Index], panels: int
    ) -> Matrix:
        """Copy to `(panel, row, column within the panel)`."""
        code, width, lanes = self.code, self.tile.width, self.tile.lanes
        packed = self._scratch(panels * self.depth, width)
        if right.across == 1:
            with code.loop(0, depth) as row, code.loop(*span) as panel:
                place = packed.moved((panel - span[0]) * self.depth + row)
                copy = functools.partial(self._copy, place, right.moved(first + row, panel * width))
                with_edge(code, panel, self.product.columns, width, copy)
            return packed
        squares = quotient(first, lanes), quotient(first + depth + (lanes - 1), lanes)
        with code.loop(*span) as panel, code.loop(0, self.tile.vectors) as vector:
            # Columns past the last repeat it, and are never read.
            start, last = panel * width + vector * lanes, self.product.columns - 1
            columns = [right.moved(0, least(start + n, last)).transposed for n in range(lanes)]
            with code.loop(*squares) as square:
                row = square * lanes
                place = packed.moved((panel - span[0]) * self.depth + row - first, vector * lanes)

                def transpose(count: int) -> None:
                    lines = [x.moved(0, row) for x in columns]
                    for line in lines:
                        code.prefetch(line.moved(0, 2 * ALIGNMENT // self.dtype.itemsize).pointer)
                    transposed = code.transposed([x.load(lanes, count) for x in lines])
                    for number, value in enumerate(transposed[:count]):
                        place.moved(number).store(value)

                with_edge(code, square, self.summed.size, lanes, transpose)
        return packed

    def _scratch(self, rows: int, columns: int) -> Matrix:
        return Matrix(self.code.scratch(rows * columns * self.dtype.itemsize), self.dtype, columns)

    def _copy(self, place: Matrix, source: Matrix, size: int) -> None:
        lanes = self.code.target.vector_bytes // self.dtype.itemsize
        self._prefetch(source.moved(TURNS_AHEAD), size)
        for start in range(0, size, lanes):
            count = min(lanes, size - start)
            place.moved(0, start).store(source.moved(0, start).load(lanes, count), count)

    def _prefetch(self, row: Matrix, size: int) -> None:
        for start in range(0, size, ALIGNMENT // self.dtype.itemsize):
            self.code.prefetch(row.moved(0, start).pointer)
