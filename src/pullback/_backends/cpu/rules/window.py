"""Windows are a view. Adding them back is one too, unless they overlap."""

import math

from pullback._backends.cpu import views
from pullback._backends.cpu.layout import Layout
from pullback._backends.cpu.lowering import Lowering
from pullback._backends.cpu.rules.phases import by_phases
from pullback._backends.cpu.terms import Storage, Term, layouts
from pullback._graph import ops
from pullback._graph.node import Node, RuleTable
from pullback._graph.ops import Window
from pullback._graph.ops.reduction import first_peak
from pullback._graph.ops.window import patches_of, spread_over_patches
from pullback._graph.sizes import span, typical
from pullback._graph.types import Shape, extremes

rules, expansions = RuleTable(), RuleTable()


@rules.of(ops.windows)
def _windows(lowering: Lowering, node: Node, *, axis: int, window: Window) -> Term:
    (x,) = node.inputs
    term = lowering.load(x) if typical(node.type.size) > typical(x.type.size) else lowering.term(x)
    return lowering.view(term, x.shape, views.windowed(axis, window, node.shape[axis]))


@expansions.of(ops.overlap_add)
def _side_by_side(x: Node, *, axis: int, window: Window, length: int) -> Node | None:
    if window.stride != window.size or window.dilation != 1:
        return None
    before, after = x.shape[:axis], x.shape[axis + 2 :]
    joined = ops.reshape(x, shape=(*before, x.shape[axis] * window.size, *after))
    if joined.shape[axis] == length:
        return joined
    ranges = tuple(map(span, joined.shape))
    return ops.pad(joined, ops.filled(0, x.dtype), ranges=ranges, shape=(*before, length, *after))


@rules.of(ops.overlap_add)
def _overlap_add(lowering: Lowering, node: Node, *, axis: int, window: Window, length: int) -> Term:
    """What is only repeated along other axes, as an average pool's gradient is, is added once."""
    (x,), term = node.inputs, lowering.term(node.inputs[0])
    read = [layout.by_axis(x.shape) for layout in layouts([term])]
    shape = tuple(
        size
        if n in (axis, axis + 1) or any(not each or any(y.stride for y in each[n]) for each in read)
        else 1
        for n, size in enumerate(x.shape)
    )
    term = lowering.part(term, x.shape, tuple(map(span, shape)))
    result = *shape[:axis], length, *shape[axis + 2 :]
    total = Storage(math.prod(result), node.dtype).whole()
    zero = Term.of(ops.constant, node.dtype, detail=bytes(node.dtype.itemsize))
    lowering.write(total, zero, result)
    places = lowering.view(total, result, views.windowed(axis, window, x.shape[axis]))
    serial = Layout.counting(shape, (axis, axis + 1))
    lowering.write(places, term, shape, serial=serial, combine=ops.add)
    return lowering.spread(total, result, node.shape)


@expansions.of(ops.max_pool_spread)
def _max_pool_spread(values: Node, x: Node, *, windows: tuple[Window, ...]) -> Node:
    """Where windows overlap, each place gathers from those whose first maximum it is."""
    if x.type.size == 0 or all(window.stride >= window.span for window in windows):
        return spread_over_patches(values, x, windows=windows)
    numbers, first = first_peak(*patches_of(x, windows, extremes(x.dtype)[0]))

    def phase(taps: tuple[range, ...], dilations: Shape, *seeds: Node) -> Node:
        its = tuple(Window(len(each), 1, step) for each, step in zip(taps, dilations, strict=True))
        (values, axes), (first, _) = (patches_of(seed, its, 0) for seed in seeds)
        ranges = range(1), *(each for own in taps for each in (range(1), own)), range(1)
        is_chosen = ops.equal(first, ops.slice(numbers, ranges=ranges))
        return ops.sum(ops.where(is_chosen, values, ops.filled(0, x.dtype)), axes=axes)

    return by_phases(phase, [values, ops.reshape(first, shape=values.shape)], windows, x.shape)
