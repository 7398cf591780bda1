"""Fast Fourier transforms of several rows at once, one in each lane of the vectors.

Each pass of Stockham's algorithm goes from one scratch buffer to the other, so the result needs no
reordering. No lane meets another, and so the width of the vectors changes no bit.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pullback._backends.cpu.code import Code, Index, Number, Value
from pullback._backends.cpu.small_products import Matrix, in_pieces
from pullback._backends.cpu.transposes import transpose
from pullback._graph.types import Dtype

_RADICES = (4, 2, 3, 5, 7, 11, 13, 17, 19, 23)


def radices(length: int) -> list[int] | None:
    """Return the factor for each pass, or None if one is too large to write out."""
    found = []
    for radix in _RADICES:
        while length % radix == 0:
            found.append(radix)
            length //= radix
    return found if length == 1 else None


def _root(k: int, n: int) -> tuple[float, float]:
    """Return the cosine and the sine of `k / n` of a turn. They are exact at each quarter."""
    quarters = (8 * k + n) // (2 * n)
    angle = math.tau * (4 * k - quarters * n) / (4 * n)
    root = complex(math.cos(angle), math.sin(angle)) * (1, 1j, -1, -1j)[quarters % 4]
    return root.real, root.imag


class _Complex(NamedTuple):
    real: Value
    imag: Value

    def plus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real + other.real, self.imag + other.imag)

    def minus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real - other.real, self.imag - other.imag)

    def times(self, other: "_Complex") -> "_Complex":
        (a, b), (c, d), code = self, other, self.real.code
        return _Complex(code.multiply_add(a, c, -(b * d)), code.multiply_add(a, d, b * c))

    def scaled(self, factor: Number, onto: "_Complex | None" = None) -> "_Complex":
        if onto is None:
            return _Complex(self.real * factor, self.imag * factor)
        fused = self.real.code.multiply_add
        return _Complex(fused(self.real, factor, onto.real), fused(self.imag, factor, onto.imag))

    def around(self, other: "_Complex") -> tuple["_Complex", "_Complex"]:
        """Return `self - 1j * other` and `self + 1j * other`."""
        (a, b), (c, d) = self, other
        return _Complex(a + d, b - c), _Complex(a - d, b + c)

    def conjugate(self) -> "_Complex":
        return _Complex(self.real, -self.imag)


def _butterfly(x: Sequence[_Complex]) -> list[_Complex]:
    """Return the transform of 2, 4 or an odd number of points."""
    if (count := len(x)) == 2:
        return [x[0].plus(x[1]), x[0].minus(x[1])]
    if count == 4:
        (a, b), (c, d) = _butterfly(x[::2]), _butterfly(x[1::2])
        first, third = b.around(d)
        return [a.plus(c), first, a.minus(c), third]
    pairs = [_butterfly([x[j], x[-j]]) for j in range(1, count // 2 + 1)]
    y = [functools.reduce(_Complex.plus, [total for total, _ in pairs], x[0])] * count
    for k in range(1, len(pairs) + 1):
        even, odd = x[0], None
        for j, (total, difference) in enumerate(pairs, 1):
            cosine, sine = _root(j * k, count)
            even, odd = total.scaled(cosine, even), difference.scaled(sine, odd)
        assert odd
        y[k], y[-k] = even.around(odd)
    return y


class Transformer:
    """Transforms `points` complex numbers in each lane. A real row of twice as many counts as that.

    A row of `held` is one point: a vector of real parts, and then one of imaginary parts.
    """

    def __init__(self, code: Code, dtype: Dtype, points: int, lanes: int, is_real: bool) -> None:
        self.code, self.points, self.lanes = code, points, lanes
        size = (points + 1) * 2 * lanes * dtype.itemsize
        self.held, self._spare = (Matrix(code.scratch(size), dtype, 2 * lanes) for _ in range(2))
        self._turn = turn = points * (1 + is_real)
        roots = np.array([_root(turn - k, turn) for k in range(turn)], dtype)
        self._roots = Matrix(code.table(roots), dtype, 2)

    def parts(self) -> tuple[Matrix, Matrix]:
        return self.held, self.held.moved(0, self.lanes)

    def samples(self) -> Matrix:
        """The points as real numbers: a sample at an even place is a real part."""
        return self.held._replace(down=self.lanes)

    def take(self, rows: Sequence[Matrix], length: int, into: Matrix) -> None:
        def block(start: Index, count: int) -> None:
            vectors = [row.moved(0, start).load(self.lanes, count) for row in rows]
            for n, column in enumerate(transpose(vectors)[:count]):
                into.moved(start + n).store(column)

        in_pieces(self.code, length, self.lanes, block)

    def give(self, rows: Sequence[Matrix], length: int, source: Matrix) -> None:
        def block(start: Index, count: int) -> None:
            columns = [source.moved(start + n).load(self.lanes) for n in range(count)]
            for row, vector in zip(rows, transpose(columns), strict=False):
                row.moved(0, start).store(vector, count)

        in_pieces(self.code, length, self.lanes, block)

    def transform(self) -> None:
        done = 1
        for radix in radices(self.points) or ():
            self._pass(radix, done)
            self.held, self._spare, done = self._spare, self.held, done * radix

    def _pass(self, radix: int, done: int) -> None:
        left, step = self.points // (done * radix), done * self._turn // self.points
        with self.code.loop(0, left) as i:
            twiddles = [self._root(i * (j * step)) for j in range(1, radix) if left > 1]
            with self.code.loop(0, done) as k:
                source, target = (
                    self.held.moved(k * (radix * left) + i),
                    self._spare.moved(k * left + i),
                )
                y = _butterfly([self._load(source.moved(j * left)) for j in range(radix)])
                for j, z in enumerate(y):
                    z = z.times(twiddles[j - 1]) if j and twiddles else z
                    self._store(target.moved(j * done * left), z)

    def to_half_spectrum(self) -> None:
        """From the transform of `samples`, taken as complex numbers, make that of the real row."""
        first, zero = self._load(self.held), self.code.constant(0, self.held.dtype, self.lanes)
        self._store(self.held, _Complex(first.real + first.imag, zero))
        self._store(self.held.moved(self.points), _Complex(first.real - first.imag, zero))
        self._mix(is_inverse=False)

    def from_half_spectrum(self) -> None:
        """Undo `to_half_spectrum`, twice over, and reverse the order: `transform` then inverts."""
        first, last = (self._load(self.held.moved(k)).real for k in (0, self.points))
        self._store(self.held, _Complex(first + last, first - last))
        self._mix(is_inverse=True)

    def _mix(self, is_inverse: bool) -> None:
        """Each term and its mirror image give the transforms of the even and of the odd samples."""
        if self.points < 2:
            return
        with self.code.loop(1, self.points // 2 + 1) as k:
            here, there = self.held.moved(k), self.held.moved(self.points - k)
            even, odd = _butterfly([self._load(here), self._load(there).conjugate()])
            if is_inverse:
                mirrored, z = even.around(odd.times(self._root(k).conjugate()))
                here, there = there, here
            else:
                z, mirrored = (x.scaled(0.5) for x in even.around(odd.times(self._root(k))))
            self._store(there, mirrored.conjugate())
            self._store(here, z)

    def _root(self, k: Index) -> _Complex:
        return _Complex(
            *(self.code.splat(self._roots.moved(k, n).load(), self.lanes) for n in (0, 1))
        )

    def _load(self, place: Matrix) -> _Complex:
        return _Complex(place.load(self.lanes), place.moved(0, self.lanes).load(self.lanes))

    def _store(self, place: Matrix, z: _Complex) -> None:
        place.store(z.real)
        place.moved(0, self.lanes).store(z.imag)
