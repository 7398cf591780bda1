"""Views change a term's layouts. Only `pad` and `concatenate` move elements."""

from pullback._backends.cpu import views
from pullback._backends.cpu.layout import Layout
from pullback._backends.cpu.lowering import Lowering
from pullback._backends.cpu.terms import Storage, Term
from pullback._graph import ops
from pullback._graph.node import Node, RuleTable
from pullback._graph.types import Dtype, Shape

rules = RuleTable()


@rules.of(ops.constant)
def _constant(lowering: Lowering, node: Node, *, bits: bytes, dtype: Dtype, shape: Shape) -> Term:
    return Term.of(ops.constant, dtype, detail=bits)


@rules.of(ops.iota)
def _iota(lowering: Lowering, node: Node, *, shape: Shape) -> Term:
    return Term.of(ops.iota, node.dtype, layout=Layout.contiguous(node.type.size))


@rules.of(ops.reshape)
def _reshape(lowering: Lowering, node: Node, *, shape: Shape) -> Term:
    return lowering.term(node.inputs[0])


@rules.of(ops.transpose)
def _transpose(lowering: Lowering, node: Node, *, axes: Shape) -> Term:
    (x,) = node.inputs
    return lowering.view(lowering.term(x), x.shape, views.transposed(axes))


@rules.of(ops.broadcast)
def _broadcast(lowering: Lowering, node: Node, *, shape: Shape) -> Term:
    (x,) = node.inputs
    return lowering.spread(lowering.term(x), x.shape, shape)


@rules.of(ops.slice)
def _slice(lowering: Lowering, node: Node, *, ranges: tuple[range, ...]) -> Term:
    (x,) = node.inputs
    return lowering.part(lowering.term(x), x.shape, ranges)


@rules.of(ops.pad)
def _pad(lowering: Lowering, node: Node, *, ranges: tuple[range, ...], shape: Shape) -> Term:
    return lowering.padded(node)


@rules.of(ops.concatenate)
def _concatenate(lowering: Lowering, node: Node, *, axis: int) -> Term:
    whole, start = Storage(node.type.size, node.dtype).whole(), 0
    for part in node.inputs:
        if part.type.size:
            region = list(map(range, part.shape))
            region[axis] = range(start, start := start + part.shape[axis])
            destination = lowering.part(whole, node.shape, tuple(region))
            lowering.write(destination, lowering.term(part), part.shape)
    return whole
