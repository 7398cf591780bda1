"""The gradient of a lookup in a large table: each row is written once, as the sum of its updates.

The sums have the order and the float64 of any other scatter-add of so many updates.
"""

import math

from pullback._backends.buffer import ALIGNMENT
from pullback._backends.cpu.code import Code, Index, Variable
from pullback._backends.cpu.kernel import least
from pullback._backends.cpu.lowering import Lowering
from pullback._backends.cpu.routines import contiguous, for_each_row, results_of
from pullback._backends.cpu.rules.indexing import scatter_add_as_it_is
from pullback._backends.cpu.small_products import Matrix, in_pieces
from pullback._backends.cpu.terms import Term
from pullback._graph import ops
from pullback._graph.accumulation import in_float64, needs_float64, scatter_add_in_float64
from pullback._graph.graph import Graph
from pullback._graph.node import OPS, Node, RuleTable, op
from pullback._graph.ops import ordering
from pullback._graph.sizes import call, is_size, vary
from pullback._graph.types import TensorType, boolean, float32, float64, int64

rules, expansions = RuleTable(), RuleTable()

# Updates are read in no order that hardware could follow, so one is asked for so far ahead.
_LANES, _AHEAD = 32, 2


@op
def segment_sums(
    updates: TensorType, start: TensorType, order: TensorType, bounds: TensorType
) -> TensorType:
    """Row `n` is `start` plus the rows `updates[order[bounds[n] : bounds[n + 1]]]`."""
    return TensorType((bounds.size - 1, updates.shape[1]), updates.dtype)


del OPS[segment_sums.name]


@expansions.of(ops.scatter_add)
def _scatter_add(x: Node, indices: Node, updates: Node) -> Node | None:
    count, rows, width = indices.type.size, x.shape[0], math.prod(x.shape[1:])
    is_filled = x.op is ops.constant
    if is_filled and is_size(count) and x.dtype == float32:
        return _in_either_dtype(x, indices, updates)
    if vary(count, rows, width) or not (
        is_filled and needs_float64(x.dtype, count) and rows > count and width >= _LANES
    ):
        return scatter_add_in_float64(x, indices, updates)
    indices = ops.convert(ops.reshape(indices, shape=(count,)), dtype=int64)
    sizes = ops.scatter_add(ops.filled(0, int64, (rows,)), indices, ops.filled(1, int64, (count,)))
    bounds = ops.concatenate(
        ops.filled(0, int64, (1,)), ordering.cumulative_sum(sizes, axis=0), axis=0
    )
    updates, order = ops.reshape(updates, shape=(count, width)), ordering.argsort(indices, axis=0)
    start = ops.constant(bits=x["bits"], dtype=x.dtype, shape=())
    return ops.reshape(segment_sums(updates, start, order, bounds), shape=x.shape)


def _in_either_dtype(*inputs: Node) -> Node:
    """Choose as the program runs, so that one serves for few updates and for many."""
    parameters = [ops.parameter(type=x.type) for x in inputs]
    wide, narrow = (
        Graph.between(parameters, [add(*parameters)]) for add in (in_float64, scatter_add_as_it_is)
    )
    is_wide = ops.filled(call(needs_float64, float32, inputs[1].type.size), boolean)
    return ops.results(ops.cond(is_wide, *inputs, if_true=wide, if_false=narrow))[0]


@rules.of(segment_sums)
def _segment_sums(lowering: Lowering, node: Node) -> Term:
    (rows, width), last, results = node.shape, node.inputs[0].shape[0] - 1, results_of(node)

    def write(code: Code, row: Index, *arguments: Matrix) -> None:
        updates, start, order, bounds, out = arguments
        first, stop = (bounds.moved(0, row + n).load() for n in (0, 1))
        filling = code.splat(start.load(), _LANES)

        def fill(column: Index, count: int) -> None:
            out.moved(0, row * width + column).store(filling, count)

        def add(column: Index, count: int) -> None:
            total = Variable(code.convert(filling, float64))
            with code.loop(first, stop) as iteration:
                update, later = (
                    updates.moved(0, order.moved(0, n).load() * width + column)
                    for n in (iteration, least(iteration + _AHEAD, last))
                )
                for lane in range(0, count, ALIGNMENT // updates.dtype.itemsize):
                    code.prefetch(later.moved(0, lane).pointer)
                total.set(total.get() + code.convert(update.load(_LANES, count), float64))
            out.moved(0, row * width + column).store(code.convert(total.get(), out.dtype), count)

        code.either(
            first < stop,
            lambda: in_pieces(code, width, _LANES, add),
            lambda: in_pieces(code, width, _LANES, fill),
        )

    inputs = [contiguous(lowering, x) for x in node.inputs]
    for_each_row(lowering, write, rows, width / 4, inputs, results)
    return results[0]
