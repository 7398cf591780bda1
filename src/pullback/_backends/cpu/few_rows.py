"""Products of a few rows with a large transpose, such as a tied output layer's in decoding.

Packing would cost more than multiplying. So squares of `right` are transposed in registers and used
at once, and memory is read once and in order. Each sum is in the order of any other product's.
"""

import itertools

from pullback._backends.cpu.code import Code, Index, Variable
from pullback._backends.cpu.kernel import Kernel, digits_of, least, with_edge
from pullback._backends.cpu.small_products import Matrix
from pullback._backends.cpu.target import Target
from pullback._backends.cpu.tiles import Axis, Contraction, Method, moved, trip_count
from pullback._backends.cpu.transposes import transpose
from pullback._graph.sizes import ceiling, vary

_MOST_ROWS = 6  # With more, the sums and a square no longer fit in the registers.


def suits(product: Contraction) -> bool:
    """`right` has no panels."""
    rows = trip_count(product.rows)
    return (
        product.panel_stride != 1
        and len(product.summed) == 1
        and not product.conversions[0]
        and not vary(rows, product.summed[0].size)
        and rows <= _MOST_ROWS
    )


def kernel(product: Contraction, target: Target) -> Kernel:
    """A unit of work is one vector of columns, for all rows."""
    code, dtype, lanes = Code(target), product.out.dtype, product.tile.lanes
    (summed,), columns = product.summed, product.columns
    in_pairs = product.method is Method.PAIRS
    multiply_add = code.multiply_add_pairs if in_pairs else code.multiply_add
    units = [*product.batch, Axis(ceiling(columns, lanes), out=lanes)]
    starts = [code.argument(number) for number in range(3)]
    with code.loop(code.begin, code.end) as unit:
        *_, vector = indices = digits_of(unit, [axis.size for axis in units])
        corner = moved(code, starts, units, indices, product.dtypes)
        rows = [
            moved(code, corner, product.rows, row, product.dtypes)
            for row in itertools.product(*(range(axis.size) for axis in product.rows))
        ]
        sums = [Variable(code.constant(0, dtype, lanes)) for _ in rows]
        right = Matrix(
            corner[1], product.dtypes[1], product.panel_stride, 1, product.conversions[1]
        )
        # Columns past the last repeat it, and are never stored.
        sources = [right.moved(least(vector * lanes + n, columns - 1)) for n in range(lanes)]

        def add_square(first: Index, skipped: int = 0) -> None:
            lines = [x.moved(0, first) for x in sources]
            for line in lines:
                code.prefetch(line.moved(lanes).pointer)  # For the next unit.
            square = transpose([line.load(lanes) for line in lines])
            lefts = [Matrix(left, dtype, summed.left).moved(first) for left, _, _ in rows]
            for iteration in range(skipped, lanes):
                for numbers, total in zip(lefts, sums, strict=True):
                    number = code.splat(numbers.moved(iteration).load(), lanes)
                    total.set(multiply_add(number, square[iteration], total.get()))

        def store(count: int) -> None:
            for (_, _, out), total in zip(rows, sums, strict=True):
                code.store(total.get(), out, count)

        with code.loop(0, summed.size // lanes) as number:
            add_square(number * lanes)
        if rest := summed.size % lanes:
            add_square(summed.size - lanes, lanes - rest)
        with_edge(code, vector, columns, lanes, store)
    return Kernel.of(code, [], trip_count(units), product.cycles)
