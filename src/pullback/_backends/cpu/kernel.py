"""What the emitters share: the kernel that they make, and how they cut work into units."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pullback._backends.cpu.code import Code, Index, Value
from pullback._backends.cpu.terms import Storage
from pullback._graph.sizes import ceiling, is_size, smaller, typical


class Kernel(NamedTuple):
    """A function over `units` of work, which may be done in any order and on any thread."""

    text: str
    arguments: list[tuple[Storage, int]]  # Each is a storage, and an offset in elements.
    units: int
    cycles: float  # A rough guess, to decide whether to share the work.
    scratch_bytes: int = 0  # For each thread.
    sizes: tuple[int, ...] = ()  # Those that vary, in the order in which the text reads them.

    @staticmethod
    def of(
        code: Code,
        arguments: list[tuple[Storage, int]],
        units: int,
        cycles: float,
        result: Value | None = None,
    ) -> Kernel:
        text = code.function(result)
        return Kernel(text, arguments, units, cycles, code.scratch_bytes, tuple(code.sizes))


class Blocks(NamedTuple):
    """A nest of loops, cut into `total` blocks.

    A block fixes the loops before `depth`, and takes `step` iterations of the loop at `depth`.
    """

    sizes: Sequence[int]
    depth: int
    step: int

    @staticmethod
    def of(sizes: Sequence[int], iterations: float) -> Blocks:
        """Cut into even blocks of at most about `iterations` of the innermost loop."""
        depth = len(sizes) - 1
        while depth > 0 and typical(sizes[depth]) <= iterations:
            iterations /= typical(sizes[depth])
            depth -= 1
        if is_size(sizes[depth]):
            return Blocks(sizes, depth, max(1, int(iterations)))
        pieces = math.ceil(sizes[depth] / max(1, int(iterations)))
        return Blocks(sizes, depth, math.ceil(sizes[depth] / pieces))

    @property
    def pieces(self) -> int:
        return ceiling(self.sizes[self.depth], self.step)

    @property
    def total(self) -> int:
        return math.prod(self.sizes[: self.depth]) * self.pieces

    def ranges(self, code: Code, block: Index) -> list[tuple[Index, Index | None]]:
        """Return each loop's start and stop. A loop that the block fixes has no stop."""
        *fixed, piece = digits_of(block, [*self.sizes[: self.depth], self.pieces])
        size, start = self.sizes[self.depth], piece * self.step
        stop = start + self.step
        if size % self.step and isinstance(stop, Value):
            stop = code.select(stop < size, stop, size)
        inner = [(0, size) for size in self.sizes[self.depth + 1 :]]
        return [*((index, None) for index in fixed), (start, stop), *inner]


def digits_of(number: Index, sizes: Sequence[int]) -> list[Index]:
    """Return the indices of the loops of `sizes` at their n-th iteration."""
    digits: list[Index] = []
    for depth, size in reversed(list(enumerate(sizes))):
        if size == 1 or not isinstance(number, Value):
            digits.append(0)
        elif math.prod(sizes[:depth]) == 1:
            digits.append(number)
        else:
            outer = number / size
            digits.append(number - outer * size)
            number = outer
    return digits[::-1]


def advance(position: Index, index: Index, stride: int) -> Index:
    if stride == 0 or (isinstance(index, int) and index == 0):
        return position
    distance = index if stride == 1 else index * stride
    return distance if isinstance(position, int) and position == 0 else position + distance


def least(a: Index, b: Index) -> Index:
    if isinstance(a, Value):
        return a.code.select(a < b, a, b)
    return least(b, a) if isinstance(b, Value) else smaller(a, b)


def quotient(number: Index, divisor: int) -> Index:
    """Divide a number that is not negative."""
    return number / divisor if isinstance(number, Value) else number // divisor


def lanes_for(size: int, most: int) -> int:
    """Return the narrowest vector that holds so many elements, if it is not wider than `most`."""
    return most if is_size(size) else min(most, 1 << (size - 1).bit_length())


def up_to(size: int, most: int) -> list[int]:
    """Count to `size`. If that varies, give `most` numbers, of which the last may repeat."""
    return [smaller(n, size - 1) for n in range(most)] if is_size(size) else list(range(size))


def in_vectors(size: int, most: int, lanes: int) -> dict[int, int]:
    """Return where each vector of `size` elements starts, and how many of its lanes are in use.

    A size that varies is at most `most`, and may leave some vectors with none.
    """
    starts = range(0, most if is_size(size) else size, lanes)
    return {start: smaller(lanes, size - start) for start in starts}


@contextlib.contextmanager
def between(code: Code, start: Index, stop: Index) -> Iterator[Index]:
    """A loop that may have no iterations."""
    with code.when(start < stop), code.loop(start, stop) as index:
        yield index


def with_edge(code: Code, index: Index, size: int, step: int, body: Callable[[int], None]) -> None:
    """Emit `body(step)`, or `body` of what is left over when `index` is the last, short piece.

    If `size` varies, so does what is left over.
    """
    whole, rest = divmod(size, step)
    code.either(
        index < whole if whole and rest else bool(whole), lambda: body(step), lambda: body(rest)
    )
