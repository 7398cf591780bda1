"""Views change a term's layouts. Only pads and joins move elements."""

import numpy as np

from pullback._backends.cpu import views
from pullback._backends.cpu.layout import Digit, Layout
from pullback._backends.cpu.lowering import Lowering
from pullback._backends.cpu.terms import Storage, Term
from pullback._graph import ops
from pullback._graph.node import OPS, Node, RuleTable, op
from pullback._graph.sizes import call, span
from pullback._graph.types import Dtype, Shape, TensorType

rules = RuleTable()


@op
def strided(x: TensorType, *, shape: Shape, strides: Shape) -> TensorType:
    """Each step along an axis moves so many elements on in `x`, counted in row-major order."""
    return TensorType(shape, x.dtype)


@op
def assembled(
    *parts: TensorType, regions: tuple[tuple[range, ...], ...], shape: Shape
) -> TensorType:
    """Each part in its region. The regions cover `shape`, and do not overlap."""
    return TensorType(shape, parts[0].dtype)


del OPS[strided.name], OPS[assembled.name]


@rules.of(strided)
def _strided(lowering: Lowering, node: Node, *, shape: Shape, strides: Shape) -> Term:
    (x,) = node.inputs
    storage, layout = lowering.store(lowering.term(x), x.shape).place
    return storage.seen_through(Layout.of(map(Digit, shape, strides), layout.offset))


@rules.of(assembled)
def _assembled(
    lowering: Lowering, node: Node, *, regions: tuple[tuple[range, ...], ...], shape: Shape
) -> Term:
    whole = Storage(node.type.size, node.dtype).whole()
    for part, region in zip(node.inputs, regions, strict=True):
        if part.type.size:
            lowering.write(lowering.part(whole, shape, region), lowering.term(part), part.shape)
    return whole


@rules.of(ops.constant)
def _constant(lowering: Lowering, node: Node, *, bits: bytes, dtype: Dtype, shape: Shape) -> Term:
    return Term.of(ops.constant, dtype, detail=bits)


@rules.of(ops.size)
def _size(lowering: Lowering, node: Node, *, value: int, dtype: Dtype, shape: Shape) -> Term:
    return Term.of(ops.constant, dtype, detail=call(_bits_of, value, dtype))


def _bits_of(value: float, dtype: Dtype) -> int:
    return int(np.asarray(value, dtype).view(f"i{dtype.itemsize}"))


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
    regions, start = [], 0
    for part in node.inputs:
        region = list(map(span, part.shape))
        region[axis] = span(start, start := start + part.shape[axis])
        regions.append(tuple(region))
    return _assembled(lowering, node, regions=tuple(regions), shape=node.shape)


def flipped(x: Node) -> Node:
    """Exchange the last two axes."""
    last = len(x.shape) - 1
    return ops.transpose(x, axes=(*range(last - 1), last, last - 1))
