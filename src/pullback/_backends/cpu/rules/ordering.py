"""Sorts and running totals, as routines over each row."""

import math

from pullback._backends.cpu import sorting, views
from pullback._backends.cpu.code import Code, Index, Variable
from pullback._backends.cpu.kernel import digits_of, lanes_for, with_edge
from pullback._backends.cpu.layout import Digit, Layout
from pullback._backends.cpu.lowering import Lowering
from pullback._backends.cpu.routines import contiguous, for_each_row, results_of
from pullback._backends.cpu.small_products import Matrix
from pullback._backends.cpu.terms import Storage, Term
from pullback._graph.node import Node, RuleTable
from pullback._graph.ops import ordering
from pullback._graph.sizes import ceiling, is_size, typical, vary
from pullback._graph.types import Shape, float64

rules, expansions = RuleTable(), RuleTable()

_SWAP = views.transposed((0, 2, 1))
# Totals that run side by side hide each other's latency.
_ROWS, _COLUMNS = 4, 32


def _around(shape: Shape, axis: int) -> tuple[int, int, int]:
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


@expansions.of(ordering.argsort)
def _argsort(x: Node, *, axis: int) -> Node | None:
    if is_size(x.shape[axis]):  # The routine is written for one length, so NumPy sorts.
        return None
    return ordering.top_positions(x, axis=axis, count=x.shape[axis], largest=False)


@expansions.of(ordering.top_positions)
def _kept_whole(x: Node, *, axis: int, count: int, largest: bool) -> Node | None:
    if not vary(x.shape[axis], count):
        return None
    assert ordering.top_positions.decomposition
    by_sorting: Node = ordering.top_positions.decomposition(
        x, axis=axis, count=count, largest=largest
    )
    return by_sorting


@rules.of(ordering.top_positions)
def _top_positions(lowering: Lowering, node: Node, *, axis: int, count: int, largest: bool) -> Term:
    (x,), (out,) = node.inputs, results_of(node)
    outer, length, inner = shape = _around(x.shape, axis)
    rows = lowering.store(lowering.view(lowering.term(x), shape, _SWAP), (outer, inner, length))

    def write(code: Code, row: Index, elements: Matrix, positions: Matrix) -> None:
        sorter = sorting.Sorter(code, x.dtype, length, largest)
        sorter.first(elements.moved(0, row * length), positions.moved(0, row * count), count)

    for_each_row(lowering, write, outer * inner, sorting.cycles(length, count), [rows], [out])
    return lowering.view(out, (outer, inner, count), _SWAP)


@rules.of(ordering.cumulative_sum)
@rules.of(ordering.cumulative_prod)
def _running(lowering: Lowering, node: Node, *, axis: int) -> Term:
    """Floats are totalled in float64, in order."""
    (x,), is_sum = node.inputs, node.op is ordering.cumulative_sum
    outer, length, inner = _around(x.shape, axis)
    forward = Layout.contiguous(x.type.size)
    digits = Digit(outer, length * inner), Digit(length, -inner), Digit(inner, 1)
    backward = Layout.of(digits, (length - 1) * inner)
    # A gradient flips both input and result. Walking backwards through each copies neither.
    load = lowering.term(x)
    is_flipped = load.is_load and load.place[1].digits == backward.digits
    load = load if is_flipped else contiguous(lowering, x)
    out = Storage(x.type.size, x.dtype).seen_through(backward if is_flipped else forward)
    wide, step = float64 if x.dtype.kind == "f" else x.dtype, -inner if is_flipped else inner
    lanes, height = (
        lanes_for(inner, _COLUMNS),
        _ROWS if not vary(outer, inner) and inner <= 8 else 1,
    )
    units = ceiling(outer, height), ceiling(inner, lanes)

    def write(code: Code, unit: Index, *starts: Matrix) -> None:
        block, strip = digits_of(unit, units)
        corner = block * (height * length * inner) + strip * lanes
        elements, results = (each._replace(down=step).moved(0, corner) for each in starts)

        def run(rows: int, count: int) -> None:
            totals = [
                Variable(code.constant(-0.0 if is_sum else 1, wide, lanes)) for _ in range(rows)
            ]
            with code.loop(0, length) as iteration:
                places = [(iteration, row * length * inner) for row in range(rows)]
                values = [elements.moved(*place).load(lanes, count) for place in places]
                for total, value, place in zip(totals, values, places, strict=True):
                    total.set(
                        code.binary("+" if is_sum else "*", total.get(), code.convert(value, wide))
                    )
                    results.moved(*place).store(code.convert(total.get(), x.dtype), count)

        with_edge(code, block, outer, height, lambda rows: with_edge(
            code, strip, inner, lanes, lambda count: run(rows, count)
        ))  # fmt: skip

    for_each_row(
        lowering,
        write,
        math.prod(units),
        typical(length) * max(2 * height, lanes / 2),
        [load],
        [out],
    )
    return out
