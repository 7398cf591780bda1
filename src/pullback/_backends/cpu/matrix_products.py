"""Products on a matrix unit, which multiplies only bfloat16.

A float32 is exactly the sum of three bfloat16 pieces, and six of the nine products of pieces give
a float32 product to within its own rounding. A unit of work splits and packs a block of `right`,
then each strip of `left` as it comes to it. How the summed axis is cut follows from its length
alone, so neither the threads nor the operands' layouts change a bit.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from pullback._backends.cpu.amx import SIDE, ModelledTiles, Tiles
from pullback._backends.cpu.code import Code, Index, Value, Variable
from pullback._backends.cpu.kernel import Kernel, advance, digits_of, least, quotient
from pullback._backends.cpu.layout import Digit, Layout
from pullback._backends.cpu.small_products import Matrix
from pullback._backends.cpu.target import Target
from pullback._backends.cpu.tiles import Axis, Contraction, Method, moved, trip_count
from pullback._backends.cpu.transposes import transpose
from pullback._graph.sizes import ceiling, typical
from pullback._graph.types import float32, int64, uint32

# Two tiles of each operand make four of sums. One step of the summed axis is as long.
_STRIP = 2 * SIDE
# The most strips a side and steps in a block, which with its sums fills half of a 2 MB cache.
_MOST_STRIPS, _MOST_STEPS = 12, {1: 16, 3: 8}
_CORNERS = (0, 0), (0, 1), (1, 0), (1, 1)
# The pieces of `left` and of `right` that meet in each pass through a block. The small products
# come first, while the sums are small too, and each keeps one operand of the one before.
_PASSES = {1: [[(0, 0)]], 3: [[(2, 0), (1, 0), (1, 1), (0, 1), (0, 2)], [(0, 0)]]}
# The unit takes subnormal numbers as zero. Times this, no piece of any float32 is subnormal.
_SCALE = 2.0**24

# By the count of pieces, the cycles of a Sapphire Rapids for one multiplication and for packing
# one element. The first is the slow end of a bare loop's timings, and the rest are estimates.
_CYCLES = {1: (1 / 160, 0.4), 3: (1 / 56, 0.8)}
_CYCLES_A_RESULT, _CYCLES_A_BLOCK, _CYCLES_ON_VECTORS = 0.3, 1000, 1 / 28
_LEAST_GAIN = 1.25


def gains(method: Method, rows: int, length: int, columns: int) -> bool:
    """Whether the unit should beat the vectors. It changes the bits, so it asks only the shape."""
    on_vectors = rows * length * columns * _CYCLES_ON_VECTORS
    return _LEAST_GAIN * _cycles(method, rows, length, columns) < on_vectors


def _cycles(method: Method, rows: int, length: int, columns: int) -> float:
    (multiplying, packing), most = _CYCLES[_pieces(method)], _MOST_STRIPS * _STRIP
    rows, length, columns = (_STRIP * _strips(x) for x in (rows, length, columns))
    down, across = math.ceil(rows / most), math.ceil(columns / most)
    work = length * (rows * columns * multiplying + (rows * across + columns * down) * packing)
    return work + rows * columns * _CYCLES_A_RESULT + down * across * _CYCLES_A_BLOCK


def _pieces(method: Method) -> int:
    return 3 if method is Method.THREE_PIECES else 1


def _strips(size: int) -> int:
    return ceiling(size, _STRIP)


def _fetched(place: Matrix, mask: Value) -> Value:
    """Load a vector, and ask for one further on: packing reads too many rows for the hardware."""
    if place.pointer.lanes == 1:
        mask.code.prefetch(place.moved(0, 2 * _STRIP).pointer)
    return place.load_where(mask)


class MatrixContraction(Contraction):
    """The operands may have any strides."""

    has_panels = False

    @property
    def cycles(self) -> float:
        return (
            2
            * typical(trip_count(self.batch))
            * _cycles(self.method, *map(typical, self.sizes[1:]))
        )

    def slowdown_with(self, rows: tuple[Axis, ...], target: Target) -> float:
        few, height, length, columns = map(typical, (trip_count(rows), *self.sizes[1:]))
        whole, part = (_cycles(self.method, x, length, columns) for x in (height, few))
        return part * height / few / whole

    def _kernel(self, target: Target) -> Kernel:
        return _MatrixUnitEmitter(self, target).kernel()


class _Direction(NamedTuple):
    """An operand's rows, columns or summed axis, and a table of where some of its elements lie."""

    digits: Sequence[Digit]
    offsets: Matrix

    @property
    def size(self) -> int:
        return math.prod(digit.size for digit in self.digits)

    @property
    def is_in_vectors(self) -> bool:
        """Whether each 16 elements lie side by side."""
        *outer, inner = self.digits
        return inner.stride == 1 and (not outer or inner.size % SIDE == 0)

    def offset(self, index: Index) -> Index:
        position: Index = 0
        sizes = [digit.size for digit in self.digits]
        for digit, each in zip(self.digits, digits_of(index, sizes), strict=True):
            position = advance(position, each, digit.stride)
        return position

    def tabulate(self, first: Index, count: Index) -> None:
        """Those past the last repeat it."""
        code = self.offsets.pointer.code
        with code.loop(0, count) as n:
            offset = self.offset(least(first + n, self.size - 1))
            self.offsets.moved(0, n).store(code.alike(offset, code.begin)[0])


class _PackedOperand(NamedTuple):
    lines: _Direction  # The rows of `left`, or the columns of `right`.
    summed: _Direction
    packed: Matrix  # Tiles, by strip, step, piece and half of the strip.
    is_left: bool


class _MatrixUnitEmitter:
    def __init__(self, product: MatrixContraction, target: Target) -> None:
        self.product, self.code = product, Code(target)
        self.pieces = _pieces(product.method)
        _, self.rows, self.length, self.columns = product.sizes
        self.tiles = (ModelledTiles if target.models_matrix_unit else Tiles)(self.code)
        self.blocks = ceiling(_strips(self.length), _MOST_STEPS[self.pieces])
        self.steps = ceiling(_strips(self.length), self.blocks)
        self.height, self.width = self._unit()
        rows, summed = product.rows, product.summed
        self.left = self._operand(
            [(x.size, x.left) for x in rows], [(x.size, x.left) for x in summed], True
        )
        self.right = self._operand(
            [(self.columns, product.panel_stride)], [(x.size, x.right) for x in summed], False
        )
        self.out_rows = self._direction([(x.size, x.out) for x in rows], 0)
        # Sums wait here from block to block. With one block, a strip's are soon done with.
        kept, apart = self.height if self.blocks != 1 else 1, self.width * _STRIP + SIDE
        self.sums = Matrix(self.code.scratch(4 * kept * _STRIP * apart), float32, apart)

    def _unit(self) -> tuple[int, int]:
        """Return the strips of a unit, down and across. Larger ones pack less, but share worse."""
        totals = _strips(typical(self.rows)), _strips(typical(self.columns))

        def cost(unit: tuple[int, int]) -> float:
            count = math.prod(math.ceil(x / y) for x, y in zip(totals, unit, strict=True))
            rounds = self.product.rounds(count)
            height, width = unit
            return rounds * _cycles(
                self.product.method, height * _STRIP, typical(self.length), width * _STRIP
            )

        heights, widths = (range(1, min(x, _MOST_STRIPS) + 1) for x in totals)
        return min(itertools.product(heights, widths), key=cost)

    def _direction(self, axes: list[tuple[int, int]], count: int) -> _Direction:
        digits = Layout.of(itertools.starmap(Digit, axes)).digits or (Digit(1, 0),)
        return _Direction(digits, Matrix(self.code.scratch(8 * count), int64, 0))

    def _operand(
        self, lines: list[tuple[int, int]], summed: list[tuple[int, int]], is_left: bool
    ) -> _PackedOperand:
        tiles = (1 if is_left else self.width) * self.steps * self.pieces * 2
        packed = Matrix(self.code.scratch(4 * tiles * SIDE * SIDE), uint32, SIDE)
        return _PackedOperand(
            self._direction(lines, _STRIP),
            self._direction(summed, self.steps * _STRIP),
            packed,
            is_left,
        )

    def _tile(
        self, operand: _PackedOperand, strip: Index, step: Index, piece: int, half: Index
    ) -> Matrix:
        number = ((strip * self.steps + step) * self.pieces + piece) * 2 + half
        return operand.packed.moved(number * SIDE)

    def kernel(self) -> Kernel:
        code, product = self.code, self.product
        totals = _strips(self.rows), _strips(self.columns)
        counts = ceiling(totals[0], self.height), ceiling(totals[1], self.width)
        units = [*product.batch, *map(Axis, counts)]
        starts = [code.argument(number) for number in range(3)]
        with code.loop(code.begin, code.end) as unit:
            *_, down, across = indices = digits_of(unit, [axis.size for axis in units])
            pointers = moved(code, starts, units, indices, product.dtypes)
            found = zip(pointers, product.dtypes, [*product.conversions, ()], strict=True)
            arrays = [Matrix(x, dtype, 0, conversions=its) for x, dtype, its in found]
            top, start = down * self.height, across * self.width
            height, width = (
                least(totals[0] - top, self.height),
                least(totals[1] - start, self.width),
            )
            with code.loop(0, self.blocks) as block:
                steps = least(_strips(self.length) - block * self.steps, self.steps)
                first = block * self.steps * _STRIP
                for operand in (self.left, self.right):
                    operand.summed.tabulate(first, steps * _STRIP)
                with code.loop(0, width) as strip:
                    self._pack(self.right, arrays[1], start + strip, strip, first, steps)
                with code.loop(0, height) as strip:
                    self._pack(self.left, arrays[0], top + strip, 0, first, steps)
                    sums = self.sums.moved(strip * _STRIP if self.blocks != 1 else 0)
                    with code.loop(0, width) as other:
                        self._multiply(sums.moved(0, other * _STRIP), other, steps, block > 0)
                    with code.when(block >= self.blocks - 1):
                        self._finish(sums, arrays, (top + strip) * _STRIP, start * _STRIP, width)
        self.tiles.release()
        return Kernel.of(code, [], trip_count(units), product.cycles)

    def _pack(
        self,
        operand: _PackedOperand,
        start: Matrix,
        strip: Index,
        to: Index,
        first: Index,
        steps: Index,
    ) -> None:
        """Pack a strip from the `first` summed element on, which pairs with the 16th after it."""
        code, (lines, summed, _, is_left) = self.code, operand
        along_lines = lines.is_in_vectors and not summed.is_in_vectors
        lines.tabulate(strip * _STRIP, _STRIP)
        with code.loop(0, steps) as step, code.loop(0, 2) as half:
            tiles = [self._tile(operand, to, step, piece, half) for piece in range(self.pieces)]

            def along_the_lines(iteration: Index) -> Value:
                offset = lines.offsets.moved(0, half * SIDE).load()
                offset += summed.offsets.moved(0, iteration).load()
                within = self._before(strip * _STRIP + half * SIDE, lines.size)
                return _fetched(start.moved(0, offset), within & (first + iteration < summed.size))

            def along_the_sum(line: Index, iteration: Index) -> Value:
                corner = start.moved(0, lines.offsets.moved(0, line).load())
                offsets = summed.offsets.moved(0, iteration).load(
                    1 if summed.is_in_vectors else SIDE
                )
                return _fetched(
                    corner.moved(0, offsets), self._before(first + iteration, summed.size)
                )

            with code.loop(0, SIDE) as row:
                low, high = (
                    self._split(
                        along_the_lines(iteration + row)
                        if along_lines
                        else along_the_sum(half * SIDE + row, iteration)
                    )
                    for iteration in (step * _STRIP, step * _STRIP + SIDE)
                )
                for tile, one, other in zip(tiles, low, high, strict=True):
                    tile.moved(row).store(one >> 16 | other)
            if along_lines == is_left:
                with code.loop(0, self.pieces) as piece:
                    rows = [tiles[0].moved(piece * 2 * SIDE + n) for n in range(SIDE)]
                    columns = transpose([x.load(SIDE) for x in rows])
                    for place, column in zip(rows, columns, strict=True):
                        place.store(column)

    def _before(self, first: Index, stop: Index) -> Value:
        """Return whether each of the 16 numbers from `first` on is below `stop`."""
        return self.code.sequence(range(SIDE), int64) < stop - first

    def _split(self, x: Value) -> list[Value]:
        """Return the bits of the pieces, each in the high half of a word."""
        code, pieces = self.code, []
        x = x * _SCALE if self.pieces > 1 else x
        for _ in range(self.pieces - 1):
            pieces.append(code.reinterpret(x, uint32) + 0x8000 & 0xFFFF0000)
            x = x - code.reinterpret(pieces[-1], float32)
        return [*pieces, code.reinterpret(x, uint32) & 0xFFFF0000]

    def _multiply(self, sums: Matrix, strip: Index, steps: Index, resumes: Value | bool) -> None:
        """Registers 0 to 3 hold the sums, 4 and 5 a piece of `left`, and 6 and 7 one of `right`."""
        code, tiles = self.code, self.tiles
        for number in range(4):
            tiles.zero(number)
        for meetings in _PASSES[self.pieces]:
            held = dict[int, int]()
            with code.loop(0, steps) as step:
                for (ours, theirs), (down, across) in itertools.product(meetings, _CORNERS):
                    wanted = [
                        (4 + down, self.left, 0, ours, down),
                        (6 + across, self.right, strip, theirs, across),
                    ]
                    for register, operand, its_strip, piece, half in wanted:
                        if held.get(register) != piece:
                            tiles.load(register, self._tile(operand, its_strip, step, piece, half))
                            held[register] = piece
                    tiles.multiply_add(2 * down + across, 4 + down, 6 + across)

        def store(place: Matrix) -> None:
            for down, across in _CORNERS:
                tiles.store(2 * down + across, place.moved(down * SIDE, across * SIDE))

        def add() -> None:
            store(new := Matrix(code.scratch(4 * _STRIP * _STRIP), float32, _STRIP))
            with code.loop(0, _STRIP) as row:
                sums.moved(row).store(sums.moved(row).load(_STRIP) + new.moved(row).load(_STRIP))

        code.either(resumes, add, lambda: store(sums))

    def _finish(
        self, sums: Matrix, arrays: list[Matrix], top: Index, start: Index, width: Index
    ) -> None:
        """Copy a strip's sums to `out`."""
        code = self.code
        vectors = least(ceiling(self.columns, SIDE) - quotient(start, SIDE), width * 2)
        with code.loop(0, least(self.rows - top, _STRIP)) as row, code.loop(0, vectors) as vector:
            column = start + vector * SIDE
            within = self._before(column, self.columns)
            result = Variable(sums.moved(row, vector * SIDE).load(SIDE))
            if self.pieces > 1:
                result.set(result.get() * _SCALE**-2)
                is_lost = within & ~(code.intrinsic("fabs", result.get()) < math.inf)
                with code.when(code.bits(is_lost).differs(0)):
                    plain = self._on_vectors(arrays, top + row, column, within)
                    result.set(code.select(is_lost, plain, result.get()))
            place = arrays[2].moved(0, self.out_rows.offset(top + row) + column)
            code.store_where(result.get(), place.pointer, within)

    def _on_vectors(self, arrays: list[Matrix], row: Index, column: Index, within: Value) -> Value:
        """Return 16 plain sums, for results that are not finite.

        The pieces of an infinity give NaN, and the scaled sums overflow early.
        """
        code, stride = self.code, self.product.panel_stride
        left, right = (
            arrays[0].moved(0, self.left.lines.offset(row)),
            arrays[1].moved(0, column * stride),
        )
        if stride != 1:
            right = right.moved(0, code.steps(SIDE, stride))
        total = Variable(code.constant(0, float32, SIDE))
        with code.loop(0, self.length) as iteration:
            number = left.moved(0, self.left.summed.offset(iteration)).load()
            line = right.moved(0, self.right.summed.offset(iteration)).load_where(within)
            total.set(code.multiply_add(number, line, total.get()))
        return total.get()
