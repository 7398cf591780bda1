"""The instructions of Intel's matrix unit, and a model of them that any processor can run.

The unit has eight tile registers of 16 rows of 16 words. A word is a float32 in a tile of sums,
and a pair of bfloat16 in an operand.
"""

from pullback._backends.cpu.code import Code, Value, Variable
from pullback._backends.cpu.small_products import Matrix
from pullback._graph.types import float32, int8, int64, uint8, uint32

SIDE, _REGISTERS = 16, 8
_LEAST_NORMAL = 2.0**-126


class Tiles:
    """The real unit. A kernel configures it as it starts, and must `release` it as it ends."""

    def __init__(self, code: Code) -> None:
        self.code = code
        # The palette, then from byte 16 each tile's bytes in a row, and from 48 its rows.
        shapes = [1, *[0] * 15, *[4 * SIDE, 0] * _REGISTERS, *[0] * 16, *[SIDE] * _REGISTERS]
        place = code.scratch(64)
        code.store(code.sequence(shapes + [0] * 8, uint8), place, 64)
        self._call("ldtilecfg", place)

    def zero(self, tile: int) -> None:
        self._call("tilezero", tile)

    def load(self, tile: int, place: Matrix) -> None:
        self._call("tileloadd64", tile, place.pointer, self.code.constant(4 * place.down, int64))

    def store(self, tile: int, place: Matrix) -> None:
        self._call("tilestored64", tile, place.pointer, self.code.constant(4 * place.down, int64))

    def multiply_add(self, sums: int, left: int, right: int) -> None:
        """A row of `left` holds 16 pairs of one row, and a row of `right` a pair of each column."""
        self._call("tdpbf16ps", sums, left, right)

    def release(self) -> None:
        self._call("tilerelease")

    def _call(self, name: str, *arguments: Value | int) -> None:
        values = [self.code.constant(x, int8) if isinstance(x, int) else x for x in arguments]
        self.code.effect(f"llvm.x86.{name}", values)


class ModelledTiles(Tiles):
    """The registers are memory. Subnormal numbers count as zero, as they do in the unit."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self._tiles = [
            Matrix(code.scratch(4 * SIDE * SIDE), uint32, SIDE) for _ in range(_REGISTERS)
        ]

    def zero(self, tile: int) -> None:
        with self.code.loop(0, SIDE) as row:
            self._tiles[tile].moved(row).store(self.code.constant(0, uint32, SIDE))

    def load(self, tile: int, place: Matrix) -> None:
        with self.code.loop(0, SIDE) as row:
            self._tiles[tile].moved(row).store(place.moved(row).load(SIDE))

    def store(self, tile: int, place: Matrix) -> None:
        with self.code.loop(0, SIDE) as row:
            place.moved(row).store(self._tiles[tile].moved(row).load(SIDE))

    def multiply_add(self, sums: int, left: int, right: int) -> None:
        """The low halves and the high halves are summed apart, and then added to the sums."""
        code = self.code
        with code.loop(0, SIDE) as row:
            totals = [Variable(code.constant(0, float32, SIDE)) for _ in range(2)]
            with code.loop(0, SIDE) as pair:
                ours = self._halves(self._tiles[left].moved(row, pair).load())
                theirs = self._halves(self._tiles[right].moved(pair).load(SIDE))
                for total, a, b in zip(totals, ours, theirs, strict=True):
                    total.set(self._flushed(code.multiply_add(a, b, total.get())))
            place = self._tiles[sums].moved(row)._replace(dtype=float32)
            both = self._flushed(totals[0].get() + totals[1].get())
            place.store(self._flushed(place.load(SIDE) + both))

    def release(self) -> None:
        """The model holds nothing."""

    def _halves(self, words: Value) -> list[Value]:
        halves = words << 16, words & 0xFFFF0000
        return [self._flushed(self.code.reinterpret(x, float32)) for x in halves]

    def _flushed(self, x: Value) -> Value:
        return self.code.select(self.code.intrinsic("fabs", x) < _LEAST_NORMAL, 0, x)
