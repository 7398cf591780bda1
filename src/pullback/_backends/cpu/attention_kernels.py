"""The attention emitter: a block of queries meets one block of keys at a time, in the cache.

This is FlashAttention's method. The queries of a block lie along the lanes of a vector, so the
softmax needs no sums across lanes, and keys and values are read one number at a time as they are.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pullback._backends.buffer import ALIGNMENT
from pullback._backends.cpu import elementwise
from pullback._backends.cpu.code import Code, Index, Value, Variable
from pullback._backends.cpu.kernel import Kernel, advance, between, digits_of, least
from pullback._backends.cpu.layout import Digit
from pullback._backends.cpu.polynomials import exp_of_negative
from pullback._backends.cpu.small_products import Matrix, fill, in_pieces, multiply
from pullback._backends.cpu.target import Target
from pullback._backends.cpu.terms import Term, members
from pullback._graph import ops
from pullback._graph.sizes import common_factor, typical
from pullback._graph.types import Shape, boolean, float32, int64, uint64

_KEYS = 72
_ROWS_AHEAD = 12


class StridedOperand(NamedTuple):
    """A term of `(head, block or part, row, column)`, whose last two axes have one stride each."""

    term: Term
    shape: Shape


class PatchedRows(NamedTuple):
    """Keys or values. If `sources` names a row of `patches` for a key, that row stands for it."""

    whole: StridedOperand
    patches: StridedOperand | None = None
    sources: StridedOperand | None = None


class AttentionOperands(NamedTuple):
    """What both passes read. An array of queries is `(head, block, width, query in the block)`."""

    q: StridedOperand
    k: PatchedRows
    v: PatchedRows
    masks: Sequence[StridedOperand]  # A row is a key.
    seen: Sequence[StridedOperand]  # With masks, a block's first key, and the one after its last.
    draw: Sequence[StridedOperand]  # With dropout, the generator's key and the threshold.
    queries: int
    causal: bool
    scale: float

    @property
    def pairs(self) -> int:
        """How many scores there are, without those that `causal` hides."""
        heads, _, keys, _, queries = map(typical, (*self.k.whole.shape, self.queries))
        corner = (
            min(queries, keys) * (2 * queries - min(queries, keys) - 1) // 2 if self.causal else 0
        )
        return heads * max(0, queries * keys - corner)


def forward(
    target: Target, given: AttentionOperands, y: StridedOperand, totals: StridedOperand
) -> Kernel:
    """Write the result, and as two rows of `totals` each query's top score and softmax factor."""
    kernel = _AttentionEmitter(target, given, [y, totals])
    code, (heads, blocks, _, size), width = kernel.code, given.q.shape, y.shape[2]
    scores, faded = kernel.block(_KEYS, size), kernel.block(1, size)
    with code.loop(code.begin, code.end) as unit:
        head, block = digits_of(unit, [heads, blocks])
        block = blocks - 1 - block  # Causal blocks then get shorter, and threads end together.
        q, out, peaks = (kernel.matrix(x, head, block) for x in (given.q, y, totals))
        sums = peaks.moved(1)
        fill(code, out, width * size, 0)
        fill(code, peaks, size, -math.inf)
        fill(code, sums, size, 0)
        with kernel.over_keys(head, block) as keys:
            multiply(code, keys.k, q, scores, (keys.size, given.q.shape[2], size))
            with kernel.over_queries() as (column, lanes):
                before = peaks.moved(0, column).load(lanes)
                peak, total = Variable(before), Variable(code.constant(0, q.dtype, lanes))
                with code.loop(0, keys.size) as row:
                    place = scores.moved(row, column)
                    place.store(score := kernel.masked(place.load(lanes), keys, row, column))
                    peak.set(code.select(score > peak.get(), score, peak.get()))
                shift = kernel.finite(peak.get())
                with code.loop(0, keys.size) as row:
                    place = scores.moved(row, column)
                    total.set(
                        total.get() + (share := exp_of_negative(code, place.load(lanes) - shift))
                    )
                    place.store(kernel.dropout(lanes, keys, row, column)(share))
                faded.moved(0, column).store(factor := exp_of_negative(code, before - shift))
                peaks.moved(0, column).store(peak.get())
                place = sums.moved(0, column)
                place.store(code.multiply_add(place.load(lanes), factor, total.get()))
            multiply(code, keys.v.transposed, scores, out, (width, keys.size, size), faded)
        with kernel.over_queries() as (column, lanes):
            found = sums.moved(0, column).load(lanes)
            sums.moved(0, column).store(factor := code.select(found.equals(0), 0, 1 / found))
            with code.loop(0, width) as row:
                place = out.moved(row, column)
                place.store(place.load(lanes) * factor)
    return kernel.finished(heads * blocks, given.q.shape[2] + width)


class Cotangents(NamedTuple):
    """What the backward pass reads too. The operands `by_query` have a row for each query."""

    seed: StridedOperand
    seed_by_query: StridedOperand
    q_by_query: StridedOperand
    totals: StridedOperand
    means: StridedOperand  # The sum of `seed * y`.


def backward(
    target: Target,
    given: AttentionOperands,
    known: Cotangents,
    on_q: StridedOperand,
    on_k: StridedOperand,
    on_v: StridedOperand,
) -> Kernel:
    """Blocks of queries are dealt out to parts, each with its own sum for the keys and values."""
    kernel = _AttentionEmitter(target, given, [*known, on_q, on_k, on_v])
    code, (heads, blocks, width, size) = kernel.code, given.q.shape
    _, parts, key_count, value_width = on_v.shape
    weights, on_scores = kernel.block(_KEYS, size), kernel.block(_KEYS, size)
    with code.loop(code.begin, code.end) as unit:
        head, part = digits_of(unit, [heads, parts])
        to_k, to_v = (kernel.matrix(x, head, part) for x in (on_k, on_v))
        fill(code, to_k, key_count * width, 0)
        fill(code, to_v, key_count * value_width, 0)
        with code.loop(0, (code.constant(blocks + parts - 1, int64) - part) / parts) as iteration:
            block = iteration * parts + part
            q, to_q, seed, seed_by_query, q_by_query, totals, means = (
                kernel.matrix(x, head, block) for x in (given.q, on_q, *known)
            )
            fill(code, to_q, width * size, 0)
            with kernel.over_keys(head, block) as keys:
                multiply(code, keys.k, q, weights, (keys.size, width, size))
                multiply(code, keys.v, seed, on_scores, (keys.size, value_width, size))
                with kernel.over_queries() as (column, lanes):
                    peak, factor, mean = (
                        x.moved(0, column).load(lanes) for x in (totals, totals.moved(1), means)
                    )
                    shift = kernel.finite(peak)
                    with code.loop(0, keys.size) as row:
                        first, second = (x.moved(row, column) for x in (weights, on_scores))
                        score = kernel.masked(first.load(lanes), keys, row, column)
                        weight = exp_of_negative(code, score - shift) * factor
                        dropped = kernel.dropout(lanes, keys, row, column)
                        first.store(dropped(weight))
                        second.store(weight * (dropped(second.load(lanes)) - mean) * given.scale)
                sizes = keys.size, size
                multiply(
                    code,
                    weights,
                    seed_by_query,
                    to_v.moved(keys.first),
                    (*sizes, value_width),
                    True,
                )
                multiply(code, on_scores, q_by_query, to_k.moved(keys.first), (*sizes, width), True)
                multiply(code, keys.k.transposed, on_scores, to_q, (width, *sizes), True)
    return kernel.finished(heads * parts, 3 * width + 2 * value_width)


class _Keys(NamedTuple):
    """A block of keys, and the block of queries that it meets."""

    first: Value
    size: Index
    k: Matrix
    v: Matrix
    masks: list[Matrix]
    head: Index
    first_query: Index


class _AttentionEmitter:
    def __init__(
        self, target: Target, given: AttentionOperands, others: Sequence[StridedOperand]
    ) -> None:
        self.code, self._given = Code(target), given
        self._size, self._keys = given.q.shape[3], given.k.whole.shape[2]
        operands = [given.q, *given.k, *given.v, *given.masks, *given.seen, *given.draw, *others]
        self._loads = [x for x in members(x.term for x in operands if x) if x.is_load]
        self._pointers = {x: self.code.argument(n) for n, x in enumerate(self._loads)}
        self._draw = [self.matrix(x, 0, 0).load() for x in given.draw]

    def finished(self, units: int, products: int) -> Kernel:
        """Each score takes part in so many `products`."""
        code, arguments = self.code, [(x.place[0], x.place[1].offset) for x in self._loads]
        cycles = self._given.pairs * (products + 32) / min(typical(self._size) * 4, 16)
        return Kernel.of(code, arguments, units, cycles)

    def block(self, rows: int, columns: int) -> Matrix:
        dtype = self._given.q.term.dtype
        return Matrix(self.code.scratch(rows * columns * dtype.itemsize), dtype, columns)

    def matrix(self, operand: StridedOperand, head: Index, block: Index) -> Matrix:
        load, shape = operand
        axes = load.place[1].by_axis(shape)
        assert axes is not None
        position: Index = 0
        for index, digits in zip((head, block), axes, strict=False):
            for each, digit in zip(digits_of(index, [x.size for x in digits]), digits, strict=True):
                position = advance(position, each, digit.stride)
        (down,), (across,) = (digits or [Digit(1, 1)] for digits in axes[2:])
        pointer = self.code.at(self._pointers[load], position, load.dtype)
        return Matrix(pointer, load.dtype, down.stride, across.stride)

    @contextlib.contextmanager
    def over_queries(self) -> Iterator[tuple[Index, int]]:
        """Several vectors at once hide the latency of a running total."""
        lanes = math.gcd(common_factor(self._size), self.code.target.vector_bytes)
        with self.code.loop(0, self._size // lanes) as iteration:
            yield iteration * lanes, lanes

    @contextlib.contextmanager
    def over_keys(self, head: Index, block: Index) -> Iterator[_Keys]:
        """Go through the keys from the first to the last that any query of the block may see."""
        code, given = self.code, self._given
        start, stop = [
            code.convert(self.matrix(x, head, block).load(), int64) for x in given.seen
        ] or [code.constant(x, int64) for x in (0, self._keys)]
        end: Index = stop
        if given.causal:
            end = least(stop, (block + 1) * self._size + (self._keys - given.queries))
        masks = [self.matrix(x, head, block) for x in given.masks]
        with between(code, 0, (end - start + (_KEYS - 1)) / _KEYS) as iteration:
            first = start + iteration * _KEYS
            count = least(end - first, _KEYS)
            k, v = (self._rows(x, head, first, count) for x in (given.k, given.v))
            yield _Keys(
                first, count, k, v, [x.moved(first) for x in masks], head, block * self._size
            )

    def masked(self, score: Value, keys: _Keys, row: Index, column: Index) -> Value:
        code, given = self.code, self._given
        score = score * given.scale
        for mask in keys.masks:
            found = mask.moved(row, column).load(score.lanes)
            score = code.select(found, score, -math.inf) if mask.dtype == boolean else score + found
        if given.causal:
            hidden = keys.first + row - keys.first_query - column - (self._keys - given.queries)
            is_seen = code.steps(score.lanes, 1, float32) >= code.convert(hidden, float32)
            score = code.select(is_seen, score, -math.inf)
        return score

    def dropout(
        self, lanes: int, keys: _Keys, row: Index, column: Index
    ) -> Callable[[Value], Value]:
        """Return a function that zeroes the lanes that `dropout_mask` does not keep."""
        if not self._draw:
            return lambda x: x
        code, (key, threshold) = self.code, self._draw
        query = keys.head * self._given.queries + keys.first_query + column
        counter = code.convert(keys.first + row + query * self._keys, uint64)
        counters = counter + code.steps(lanes, self._keys, uint64)
        is_kept = elementwise.rules[ops.threefry](code, key, counters) < threshold
        return lambda x: code.select(is_kept, x, 0)

    def finite(self, peak: Value) -> Value:
        """A query that sees no key has weights of zero, and not NaN."""
        return self.code.select(peak.equals(-math.inf), 0, peak)

    def _rows(self, rows: PatchedRows, head: Index, first: Value, count: Index) -> Matrix:
        """Return some keys or values where they are, or else gathered into scratch memory."""
        code, (whole, patches, sources), width = self.code, rows, rows.whole.shape[3]
        found = self.matrix(whole, head, 0) if whole.term.is_load and not patches else None
        if found and (found.down, found.across) == (width, 1):
            return found.moved(first)
        packed = self.block(_KEYS, width)
        with code.loop(0, count) as row:
            place = packed.moved(row)
            if patches and sources:
                source = self.matrix(sources, 0, 0).moved(first + row).load()
                code.either(
                    source < 0,
                    lambda: self._copy(place, whole, head, first + row),
                    lambda: self._copy(place, patches, head, source),
                )
            else:
                self._copy(place, whole, head, first + row)
        return packed

    def _copy(self, place: Matrix, operand: StridedOperand, head: Index, row: Value) -> None:
        """Compute one row of a term."""
        code, terms = self.code, members([operand.term])
        loads = {
            x: self.matrix(operand._replace(term=x), head, 0).moved(row) for x in terms if x.is_load
        }
        lanes = ALIGNMENT // place.dtype.itemsize

        def piece(column: Index, count: int) -> None:
            values: dict[Term, Value] = {}
            for term in terms:
                if term.is_load:
                    values[term] = (line := loads[term].moved(0, column)).load(lanes, count)
                    if line.down:  # Hardware does not follow strides across pages.
                        code.prefetch(line.moved(_ROWS_AHEAD).pointer)
                else:
                    values[term] = elementwise.compute(code, term, [values[x] for x in term.inputs])
            place.moved(0, column).store(code.splat(values[operand.term], lanes), count)

        in_pieces(code, operand.shape[3], lanes, piece)
