"""Reductions. Long ones go in stages, which threads can share and which lose less to rounding."""

import functools
import itertools
import math

from pullback._backends.cpu.layout import Layout, common_sizes
from pullback._backends.cpu.lowering import Lowering
from pullback._backends.cpu.terms import Storage, Term, layouts
from pullback._graph import ops
from pullback._graph.node import Node, Op, RuleTable
from pullback._graph.types import Shape

rules, expansions = RuleTable(), RuleTable()

# The most elements that one stage joins, when they lie side by side and when they lie apart.
_ALONG, _ACROSS = 8192, 64
_UNROLLED, _SHORT = 4, 32
_COMBINES = {ops.sum: ops.add, ops.max: ops.maximum, ops.min: ops.minimum}


def largest_divisor(number: int, most: int) -> int:
    return next(each for each in range(max(1, min(number, most)), 0, -1) if number % each == 0)


def along(x: Node, axis: int, positions: range) -> Node:
    ranges = tuple(positions if n == axis else range(size) for n, size in enumerate(x.shape))
    return ops.slice(x, ranges=ranges)


def _in_stages(op: Op, x: Node, *, axes: Shape) -> Node | None:
    if x.type.size == 0:
        return ops.filled(0, x.dtype, op(x, axes=axes).shape)
    last = max((axis for axis, size in enumerate(x.shape) if size > 1), default=0)
    run = tuple(itertools.takewhile(axes.__contains__, range(last, -1, -1)))
    width, others = math.prod(x.shape[axis] for axis in run), tuple(x for x in axes if x not in run)
    if 1 < width < _SHORT and math.prod(x.shape[axis] for axis in others) >= _SHORT:
        # A short last axis would leave vectors half empty, so the others go first.
        left = sorted(axis - sum(other < axis for other in others) for axis in run)
        return op(op(x, axes=others), axes=tuple(left))
    most, inner = _ALONG if last in axes else _ACROSS, 1
    for axis in sorted(axes, reverse=True):
        if inner * x.shape[axis] > most:
            break
        inner *= x.shape[axis]
    else:
        return None
    size, room = x.shape[axis], most // inner
    chunk = largest_divisor(size, room)
    if inner * chunk < most // 16:  # No divisor is of use, so a remainder is reduced by itself.
        parts = range(size - size % room), range(size - size % room, size)
        return _COMBINES[op](*(op(along(x, axis, part), axes=axes) for part in parts))
    x = ops.reshape(x, shape=(*x.shape[:axis], size // chunk, chunk, *x.shape[axis + 1 :]))
    partial = op(x, axes=tuple(each + 1 for each in axes if each >= axis))
    return op(partial, axes=tuple(each for each in axes if each <= axis))


def _unrolled(lowering: Lowering, term: Term, shape: Shape, axes: Shape, combine: Op) -> Term:
    """As a term, a very short reduction fuses with what is around it."""
    choices = [
        [range(n, n + 1) for n in range(size)] if axis in axes else [range(size)]
        for axis, size in enumerate(shape)
    ]
    parts = [lowering.part(term, shape, ranges) for ranges in itertools.product(*choices)]
    if common_sizes(layouts(parts)) is None:
        return _unrolled(lowering, lowering.store(term, shape), shape, axes, combine)
    return functools.reduce(lambda *pair: Term.of(combine, term.dtype, pair), parts)


def _reduce(lowering: Lowering, node: Node, *, axes: Shape) -> Term:
    (x,), storage = node.inputs, Storage(node.type.size, node.dtype)
    if x.type.size <= _UNROLLED * node.type.size:
        return _unrolled(lowering, lowering.term(x), x.shape, axes, _COMBINES[node.op])
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    destination = storage.seen_through(Layout.counting(x.shape, kept))
    serial, combine = Layout.counting(x.shape, axes), _COMBINES[node.op]
    lowering.write(
        destination,
        lowering.term(x),
        x.shape,
        serial=serial,
        combine=combine,
        totals=frozenset([destination]),
    )
    return storage.whole()


for _op in _COMBINES:
    rules[_op], expansions[_op] = _reduce, functools.partial(_in_stages, _op)
