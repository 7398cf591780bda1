"""The batching rules of the ops that compute. An operand that is shared is not repeated if the op
can do without: a weight stays one matrix, and a system is factorised once.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from pullback._graph import ops
from pullback._graph.node import Node, Op
from pullback._graph.ops import Geometry, attention, collective, composite, linalg, ordering
from pullback._graph.ops.window import patches_of
from pullback._graph.sizes import span
from pullback._graph.traced_sizes import for_choice
from pullback._graph.types import Shape, boolean, int64, uint64
from pullback._transforms.batching.graphs import RULES, Value, merged, moved, split

ELEMENTWISE = {x for x in vars(ops.elementwise).values() if isinstance(x, Op)}
ELEMENTWISE |= {composite.sigmoid, composite.softplus, composite.gelu, composite.safe_sqrt}
ELEMENTWISE |= {*ops.special.FUNCTIONS}


def _shared_by(*family: Op) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a rule for several ops. It takes the op first."""

    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update({op: functools.partial(rule, op) for op in family})
        return rule

    return register


def _values(node: Node) -> Node | list[Node]:
    return ops.results(node) if node.op.has_several_results else node


@_shared_by(*ELEMENTWISE, ops.checked_index, ops.checked_finite)
@_shared_by(ops.foreign.named, ops.placement.to_device)
def _elementwise(op: Op, _: int, *inputs: Value, **attributes: Any) -> Node:
    rank = max(len(x.shape) for x in inputs)
    return op(*(x.aligned(rank) for x in inputs), **attributes)


@_shared_by(ops.checked, ops.placement.beside)
def _first_operand(op: Op, size: int, x: Value, other: Value, **attributes: Any) -> Value:
    return Value(op(x.node, other.node, **attributes), x.is_batched)


@_shared_by(ops.sum, ops.max, ops.min, ops.argmax, ops.softmax, ops.log_softmax)
@_shared_by(ops.concatenate, ops.windows, ops.overlap_add, composite.normalize)
@_shared_by(ordering.argsort, ordering.top_positions)
@_shared_by(ordering.cumulative_sum, ordering.cumulative_prod)
@_shared_by(*(x for x in vars(linalg).values() if isinstance(x, Op)))
@_shared_by(ops.fourier.fft, ops.fourier.rfft, ops.fourier.irfft)
def _with_leading_axis(op: Op, size: int, *inputs: Value, **attributes: Any) -> Any:
    """These ops take any axes before the ones that they work on."""
    if "axis" in attributes:
        attributes["axis"] += 1
    if "axes" in attributes:
        attributes["axes"] = tuple(axis + 1 for axis in attributes["axes"])
    return _values(op(*(x.whole(size) for x in inputs), **attributes))


@RULES.of(collective.all_reduce)
def _all_reduce(size: int, token: Value, *values: Value, kind: str) -> list[Value]:
    node = collective.all_reduce(token.node, *(x.node for x in values), kind=kind)
    return [
        Value(y, x.is_batched) for x, y in zip((token, *values), ops.results(node), strict=True)
    ]


@RULES.of(ops.reshape)
def _reshape(size: int, x: Value, *, shape: Shape) -> Node:
    return ops.reshape(x.node, shape=(size, *shape))


@RULES.of(ops.transpose)
def _transpose(size: int, x: Value, *, axes: Shape) -> Node:
    return ops.transpose(x.node, axes=(0, *(axis + 1 for axis in axes)))


@RULES.of(ops.broadcast)
def _broadcast(size: int, x: Value, *, shape: Shape) -> Node:
    return ops.broadcast(x.aligned(len(shape)), shape=(size, *shape))


@RULES.of(ops.slice)
def _slice(size: int, x: Value, *, ranges: tuple[range, ...]) -> Node:
    return ops.slice(x.node, ranges=(span(size), *ranges))


@RULES.of(ops.pad)
def _pad(size: int, x: Value, fill: Value, *, ranges: tuple[range, ...], shape: Shape) -> Node:
    padded = functools.partial(ops.pad, ranges=(span(size), *ranges), shape=(size, *shape))
    if not fill.is_batched:
        return padded(x.node, fill.node)
    everywhere, nowhere = ops.filled(True, boolean, x.shape), ops.filled(False, boolean)
    is_inside = ops.pad(everywhere, nowhere, ranges=ranges, shape=shape)
    inside = padded(x.whole(size), ops.filled(0, x.node.dtype))
    return ops.where(is_inside, inside, fill.aligned(len(shape)))


def _rows_among_all(size: int, indices: Value, rows: int) -> Node:
    """Return each member's indices, into the rows of all the members one after another."""
    own = ops.maximum(indices.node, ops.filled(0, int64))
    own = ops.minimum(own, ops.filled(rows - 1, int64))
    members = ops.iota(shape=(size, *[1] * len(indices.shape)))
    return ops.add(own, ops.multiply(members, ops.filled(rows, int64)))


@RULES.of(ops.gather)
def _gather(size: int, x: Value, indices: Value) -> Node:
    if not x.is_batched:
        return ops.gather(x.node, indices.node)
    if not indices.is_batched:
        return moved(ops.gather(moved(x.node, 0, 1), indices.node), len(indices.shape), 0)
    return ops.gather(merged(x.node), _rows_among_all(size, indices, x.shape[0]))


@_shared_by(ops.scatter, ops.scatter_add)
def _scatter(op: Op, size: int, x: Value, indices: Value, updates: Value) -> Node:
    if indices.is_batched:
        rows = _rows_among_all(size, indices, x.shape[0])
        return split(op(merged(x.whole(size)), rows, updates.whole(size)), size)
    by_row = moved(updates.whole(size), 0, len(indices.shape))
    return moved(op(moved(x.whole(size), 0, 1), indices.node, by_row), 1, 0)


def _flipped(x: Node) -> Node:
    return moved(x, len(x.shape) - 1, len(x.shape) - 2)


def _on_all_columns(function: Callable[[Node], Node], x: Node) -> Node:
    """Apply a function of each column of a matrix to a batch of matrices, side by side."""
    axis = len(x.shape) - 2
    return moved(split(function(merged(moved(x, 0, axis), axis)), x.shape[0], axis), axis, 0)


@RULES.of(ops.matmul)
def _matmul(size: int, x: Value, y: Value) -> Node:
    # A wide result stays in row-major order, and is not much smaller than the repeats of `x`.
    is_wide = for_choice(y.shape[-1]) >= 16 and for_choice(8 * y.shape[-1] - y.shape[-2]) >= 0
    if y.is_batched and (x.is_batched or is_wide):
        return ops.matmul(x.whole(size), y.node)
    if y.is_batched:  # As `(y.T @ x.T).T`, which leaves each member's result in one piece.
        return _flipped(
            _matmul(size, Value(_flipped(y.node), True), Value(_flipped(x.node), False))
        )
    axis = len(x.shape) - 2
    rows = merged(moved(x.node, 0, axis), axis)
    return moved(split(ops.matmul(rows, y.node), size, axis), axis, 0)


@_shared_by(linalg.solve, linalg.solve_triangular)
def _solve(op: Op, size: int, a: Value, b: Value, **attributes: Any) -> Node:
    if a.is_batched:
        return op(a.node, b.whole(size), **attributes)
    return _on_all_columns(lambda columns: op(a.node, columns, **attributes), b.node)


@_shared_by(ops.max_pool, ops.max_pool_pick, ops.max_pool_spread)
def _pool(op: Op, size: int, *inputs: Value, **attributes: Any) -> Node:
    return split(op(*(merged(x.whole(size)) for x in inputs), **attributes), size)


def _as_groups(x: Value, size: int) -> Node:
    """Put the members side by side on the last axis, as a convolution has its groups."""
    last = len(x.shape) - 1
    return merged(moved(x.whole(size), 0, last), last)


def _from_groups(x: Node, size: int) -> Node:
    last = len(x.shape) - 1
    return moved(split(x, size, last), last, 0)


@_shared_by(ops.convolution, ops.convolution_input_gradient, ops.convolution_weight_gradient)
def _convolution(
    op: Op, size: int, x: Value, other: Value, *, geometry: Geometry, shape: Shape = ()
) -> Node:
    """With one weight the members are more samples, and otherwise they are more groups."""
    if op is ops.convolution_weight_gradient:
        if geometry.groups == 1:
            return _weight_gradients(x.whole(size), other.whole(size), geometry, shape)
    elif not other.is_batched:
        wider = {"shape": (size * shape[0], *shape[1:])} if shape else {}
        return split(op(merged(x.node), other.node, geometry=geometry, **wider), size)
    wider = {"shape": (*shape[:-1], size * shape[-1])} if shape else {}
    geometry = geometry._replace(groups=size * geometry.groups)
    grouped = op(_as_groups(x, size), _as_groups(other, size), geometry=geometry, **wider)
    return _from_groups(grouped, size)


def _weight_gradients(x: Node, seed: Node, geometry: Geometry, shape: Shape) -> Node:
    """One product for each member, whose patches stay together in memory as groups would not."""
    size, places = x.shape[0], math.prod(seed.shape[1:-1])
    patches, within = patches_of(merged(x), geometry.windows, 0)
    axes = 0, *(axis - 1 for axis in within), *within, len(patches.shape) - 1
    patches = ops.transpose(patches, axes=axes)
    patches = ops.reshape(patches, shape=(size, places, math.prod(shape[:-1])))
    products = ops.matmul(_flipped(patches), ops.reshape(seed, shape=(size, places, shape[-1])))
    return ops.reshape(products, shape=(size, *shape))


@RULES.of(attention.dropout_mask)
def _dropout_mask(size: int, key: Value, threshold: Value, *, shape: Shape) -> Node:
    counters = ops.convert(ops.iota(shape=shape), dtype=uint64)
    return ops.less(ops.threefry(key.aligned(len(shape)), counters), threshold.aligned(len(shape)))


def _attention(op: Op, dense: int, size: int, *inputs: Value, **attributes: Any) -> Any:
    """The first `dense` operands have the whole batch, and masks broadcast to it."""
    if attributes.get("dropout"):  # The op takes one key, and each member has its own.
        return None
    masks = [
        x.node if x.is_batched else ops.reshape(x.node, shape=(1, *x.shape)) for x in inputs[dense:]
    ]
    return _values(op(*(x.whole(size) for x in inputs[:dense]), *masks, **attributes))


RULES[attention.attention_weights] = functools.partial(_attention, attention.attention_weights, 2)
RULES[attention.attention] = functools.partial(_attention, attention.attention, 3)
RULES[attention.attention_gradients] = functools.partial(
    _attention, attention.attention_gradients, 5
)
