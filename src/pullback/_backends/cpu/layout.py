"""Index maps: where in memory each element of a value lies."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pullback._graph.sizes import by_divisibility, is_size, typical
from pullback._graph.types import Shape


class Digit(NamedTuple):
    size: int
    stride: int


class Layout(NamedTuple):
    """Write an element's row-major number in the mixed radix of `digits`. It lies at `offset`
    plus each digit times its stride.

    A layout has no shape, so a reshape leaves it as it is. An axis may span several digits, which
    is how a convolution's patches are a matrix without being copied.
    """

    offset: int
    digits: tuple[Digit, ...]

    @staticmethod
    def of(digits: Iterable[Digit], offset: int = 0) -> "Layout":
        """Return the one form with the fewest digits."""
        merged: list[Digit] = []
        for size, stride in digits:
            if merged and merged[-1].stride == size * stride:
                merged[-1] = Digit(merged[-1].size * size, stride)
            elif is_size(size) or size > 1:
                merged.append(Digit(size, stride))
        return Layout(offset, tuple(merged))

    @staticmethod
    def contiguous(size: int) -> "Layout":
        return Layout.of([Digit(size, 1)])

    @staticmethod
    def counting(shape: Shape, axes: Sequence[int]) -> "Layout":
        """Number the places along `axes` in row-major order, and ignore the other axes."""
        return Layout.of(
            Digit(size, math.prod(shape[n] for n in axes if n > axis) if axis in axes else 0)
            for axis, size in enumerate(shape)
        )

    @property
    def distinct(self) -> int:
        """About how many elements are read, if those that broadcasting repeats count once."""
        return typical(math.prod(size for size, stride in self.digits if stride))

    @property
    def is_across(self) -> bool:
        """Whether it steps over elements of memory to get from one of its own to the next."""
        return bool(self.digits) and self.digits[-1].stride not in (-1, 0, 1)

    def by_axis(self, shape: Shape) -> list[list[Digit]] | None:
        """Share the digits out among axes, or return None if an axis would end within a digit."""
        left, axes = list(reversed(self.digits)), []
        for wanted in shape:
            axes.append(digits := list[Digit]())
            while is_size(wanted) or wanted > 1:
                size, stride = left.pop()
                if wanted % size:
                    if size % wanted:
                        return None
                    left.append(Digit(size // wanted, stride))
                    size, stride = wanted, stride * (size // wanted)
                digits.append(Digit(size, stride))
                wanted //= size
        return axes

    def strides(self, sizes: Shape) -> list[int]:
        """Return the stride for each of the loops that `common_sizes` gave."""
        return [digit.stride for (digit,) in self.by_axis(sizes) or ()]


def common_sizes(layouts: Iterable[Layout]) -> Shape | None:
    """Return loops over which every layout is a plain sum of strides, or None if none exist."""
    edges = {1}
    for layout in layouts:
        edges.update(itertools.accumulate((size for size, _ in layout.digits), operator.mul))
    pairs = list(itertools.pairwise(sorted(edges, key=by_divisibility)))
    return None if any(b % a for a, b in pairs) else tuple(b // a for a, b in pairs)
