"""Windows are a view. Adding them back is one too, unless they overlap."""

from pullback._backends.cpu import views
from pullback._backends.cpu.layout import Layout
from pullback._backends.cpu.lowering import Lowering
from pullback._backends.cpu.terms import Storage, Term
from pullback._graph import ops
from pullback._graph.node import Node, RuleTable
from pullback._graph.ops import Window

rules, expansions = RuleTable(), RuleTable()


@rules.of(ops.windows)
def _windows(lowering: Lowering, node: Node, *, axis: int, window: Window) -> Term:
    (x,) = node.inputs
    term = lowering.load(x) if node.type.size > x.type.size else lowering.term(x)
    return lowering.view(term, x.shape, views.windowed(axis, window, node.shape[axis]))


@expansions.of(ops.overlap_add)
def _side_by_side(x: Node, *, axis: int, window: Window, length: int) -> Node | None:
    if window.stride != window.size or window.dilation != 1:
        return None
    before, after = x.shape[:axis], x.shape[axis + 2 :]
    joined = ops.reshape(x, shape=(*before, x.shape[axis] * window.size, *after))
    if joined.shape[axis] == length:
        return joined
    ranges = tuple(map(range, joined.shape))
    return ops.pad(joined, ops.filled(0, x.dtype), ranges=ranges, shape=(*before, length, *after))


@rules.of(ops.overlap_add)
def _overlap_add(lowering: Lowering, node: Node, *, axis: int, window: Window, length: int) -> Term:
    (x,), total = node.inputs, Storage(node.type.size, node.dtype).whole()
    zero = Term.of(ops.constant, node.dtype, detail=bytes(node.dtype.itemsize))
    lowering.write(total, zero, node.shape)
    places = lowering.view(total, node.shape, views.windowed(axis, window, x.shape[axis]))
    serial = Layout.counting(x.shape, (axis, axis + 1))
    lowering.write(places, lowering.term(x), x.shape, serial=serial, combine=ops.add)
    return total
