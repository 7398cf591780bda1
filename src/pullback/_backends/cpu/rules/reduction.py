"""Reductions. Long ones go in stages, which threads can share and which lose less to rounding."""

import copy
import functools
import itertools
import math
from collections.abc import Callable

from pullback._backends.cpu.layout import Layout, common_sizes
from pullback._backends.cpu.lowering import Lowering
from pullback._backends.cpu.rules.shape import assembled
from pullback._backends.cpu.terms import Storage, Term, layouts
from pullback._graph import ops
from pullback._graph.node import Node, Op, RuleTable
from pullback._graph.sizes import call, counted, decided, is_size, span, vary
from pullback._graph.types import Shape, is_float

rules, expansions = RuleTable(), RuleTable()

# The most elements that one stage joins, when they lie side by side and when they lie apart.
_ALONG, _ACROSS = 8192, 64
# Where they lie apart, an inner axis this long is not cut, and so many of it make a stage alone.
_LONGEST_WHOLE, _ENOUGH = 512, 24
_UNROLLED, _FEW, _SHORT = 4, 16, 32
_COMBINES = {ops.sum: ops.add, ops.max: ops.maximum, ops.min: ops.minimum}
# Each reduction as one stage.
_AT_ONCE = {op: copy.copy(op) for op in _COMBINES}


def largest_divisor(number: int, most: int) -> int:
    return next(each for each in range(max(1, min(number, most)), 0, -1) if number % each == 0)


def along(x: Node, axis: int, positions: range) -> Node:
    ranges = tuple(positions if n == axis else span(size) for n, size in enumerate(x.shape))
    return x if ranges == tuple(map(span, x.shape)) else ops.slice(x, ranges=ranges)


def pieces_of(x: Node, axis: int, start: int, count: int, length: int) -> Node:
    """Return `count` pieces of an axis, as two axes."""
    shape = *x.shape[:axis], count, length, *x.shape[axis + 1 :]
    return ops.reshape(along(x, axis, counted(start, count * length)), shape=shape)


def piece_length(rule: Callable[..., int], size: int, *others: int) -> int:
    """Return `rule(size, *others)`. A fixed size has few choices, so this one is fixed too."""
    length: int = call(rule, size, *others)
    return length if is_size(size) else int(decided(length))


def piecewise(size: int, length: int, results: Callable[[int, int, int], Node], axis: int) -> Node:
    """Cut `size` into pieces of `length`, of which the last may be short, and join their results.

    `results(start, count, length)` gives those of some equal pieces along `axis`. The bits are the
    same whether or not the pieces are known to come out even.
    """
    if size % length == 0:
        return results(0, size // length, length)
    last = (size - 1) // length
    parts = results(0, last, length), results(last * length, 1, size - last * length)
    shape, whole = parts[0].shape, [span(size) for size in parts[0].shape]
    regions = tuple(whole), (*whole[:axis], counted(last, 1), *whole[axis + 1 :])
    return assembled(*parts, regions=regions, shape=(*shape[:axis], last + 1, *shape[axis + 1 :]))


def _chunk(size: int, inner: int, most: int) -> int:
    """Return how much of an axis a stage takes, beside `inner` elements for each place on it."""
    divisor = largest_divisor(size, room := most // inner)
    return (
        divisor if divisor == size or inner * divisor >= most // (4 if inner == 1 else 16) else room
    )


def _in_stages(op: Op, x: Node, *, axes: Shape, is_first: bool = True) -> Node:
    if x.type.size == 0:
        return ops.filled(0, x.dtype, op(x, axes=axes).shape)
    if vary(*[x.shape[axis] for axis in axes]) and not is_float(x.dtype):  # Any order will do.
        return _AT_ONCE[op](x, axes=axes)
    last = next((axis for axis in reversed(range(len(x.shape))) if x.shape[axis] > 1), 0)
    run = tuple(itertools.takewhile(axes.__contains__, range(last, -1, -1)))
    width, others = math.prod(x.shape[axis] for axis in run), tuple(x for x in axes if x not in run)
    if run and math.prod(x.shape[axis] for axis in others) >= _SHORT and 1 < width < _SHORT:
        # A short last axis would leave vectors half empty, so the others go first.
        left = sorted(axis - sum(other < axis for other in others) for axis in run)
        return op(op(x, axes=others), axes=tuple(left))
    most, inner = _ALONG if run else _ACROSS, 1
    reduced = sorted([axis for axis in axes if x.shape[axis] != 1], reverse=True)
    for axis in reduced:
        size, limit = x.shape[axis], most
        if not run and inner == 1 and axis != reduced[-1]:
            limit = _LONGEST_WHOLE
        elif not run and inner == 1 and is_first and is_size(size):
            limit = _FEW  # Pieces then serve on both sides of `most`.
        if (not run and inner >= _ENOUGH) or inner * size > limit:
            break
        inner *= size
    else:
        return _AT_ONCE[op](x, axes=axes)

    def partial(start: int, count: int, length: int) -> Node:
        within = tuple(each + 1 for each in axes if each >= axis)
        return _AT_ONCE[op](pieces_of(x, axis, start, count, length), axes=within)

    chunk = 1 if not run and inner >= _ENOUGH else piece_length(_chunk, size, inner, most)
    outer = tuple(each for each in axes if each <= axis)
    return _in_stages(op, piecewise(size, chunk, partial, axis), axes=outer, is_first=False)


def _unrolled(lowering: Lowering, term: Term, shape: Shape, axes: Shape, combine: Op) -> Term:
    """As a term, a very short reduction fuses with what is around it."""
    choices = [
        [range(n, n + 1) for n in range(size)] if axis in axes else [span(size)]
        for axis, size in enumerate(shape)
    ]
    parts = [lowering.part(term, shape, ranges) for ranges in itertools.product(*choices)]
    if common_sizes(layouts(parts)) is None:
        return _unrolled(lowering, lowering.store(term, shape), shape, axes, combine)
    return functools.reduce(lambda *pair: Term.of(combine, term.dtype, pair), parts)


def _reduce(combine: Op, lowering: Lowering, node: Node, *, axes: Shape) -> Term:
    (x,), storage = node.inputs, Storage(node.type.size, node.dtype)
    if not is_size(count := math.prod(x.shape[axis] for axis in axes)) and count <= _UNROLLED:
        return _unrolled(lowering, lowering.term(x), x.shape, axes, combine)
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    destination = storage.seen_through(Layout.counting(x.shape, kept))
    serial = Layout.counting(x.shape, axes)
    lowering.write(
        destination,
        lowering.term(x),
        x.shape,
        serial=serial,
        combine=combine,
        totals=frozenset([destination]),
    )
    return storage.whole()


for _op, _combine in _COMBINES.items():
    expansions[_op] = functools.partial(_in_stages, _op)
    rules[_AT_ONCE[_op]] = functools.partial(_reduce, _combine)
