"""Arranging the operands of `attention_kernels`, which never store the scores."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from pullback._backends.cpu import attention_kernels, elementwise
from pullback._backends.cpu.attention_kernels import (
    AttentionOperands,
    Cotangents,
    PatchedRows,
    StridedOperand,
)
from pullback._backends.cpu.kernel import Kernel
from pullback._backends.cpu.lowering import Lowering
from pullback._backends.cpu.regions import Routine
from pullback._backends.cpu.rules.reduction import along
from pullback._backends.cpu.rules.shape import flipped
from pullback._backends.cpu.terms import Storage, Term, members
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import OPS, Node, Op, RuleTable, derived_from
from pullback._graph.ops.attention import attention, attention_gradients, masks_and_draw
from pullback._graph.ops.reduction import keeping_axes
from pullback._graph.sizes import call, ceiling, decided, span, typical
from pullback._graph.types import Shape, TensorType, boolean, int32

rules, expansions = RuleTable(), RuleTable()

# So few queries go one at a time. Otherwise a block's overhead is that of so many more queries.
_FEW_QUERIES, _OVERHEAD, _LANES = 3, 12, 16
# The backward pass is cut until there are so many units of work, each of at least so many blocks.
_ENOUGH_UNITS, _LEAST_BLOCKS = 16, 8
# Keys and values that more blocks read are worth storing side by side.
_MANY_BLOCKS = 3


def _forward_schema(q: TensorType, k: TensorType, v: TensorType, *_: TensorType, **__: Any) -> Any:
    return [TensorType((*q.shape[:-2], rows, q.shape[-1]), q.dtype) for rows in (v.shape[-1], 2)]


def _parts(heads: int, blocks: int) -> int:
    return max(1, min(math.ceil(_ENOUGH_UNITS / heads), blocks // _LEAST_BLOCKS))


def _backward_schema(q: TensorType, k: TensorType, v: TensorType, *_: TensorType, **__: Any) -> Any:
    *batch, blocks, _width, _size = q.shape
    parts = decided(call(_parts, math.prod(batch), blocks))
    return q, *(TensorType((*batch, parts, *x.shape[-2:]), q.dtype) for x in (k, v))


# Their operands are those of `_operands`. Then the first may have patches, and the second has the
# `Cotangents`.
_forward = Op("attention_in_blocks", _forward_schema, has_several_results=True)
_backward = Op("attention_gradients_in_blocks", _backward_schema, has_several_results=True)
del OPS[_forward.name], OPS[_backward.name]


def _block_size(queries: int, keys: int, causal: bool) -> int:
    if queries <= _FEW_QUERIES:
        return 1
    vectors: int = call(_vectors, queries, keys if causal else 1, causal)
    return _LANES * vectors


def _vectors(queries: int, keys: int, causal: bool) -> int:
    def cost(vectors: int) -> int:
        size = _LANES * vectors
        ends = range(size, queries + size, size)
        seen = (min(keys, max(0, end + keys - queries)) if causal else keys for end in ends)
        return sum(seen) * (size + _OVERHEAD)

    return min((4, 3, 2, 1), key=cost)


def _by_query(x: Node, size: int) -> Node:
    """From `(..., queries, width)` to `(..., blocks, size, width)`, padded with zeros."""
    *batch, queries, width = x.shape
    if queries % size:
        shape = *batch, ceiling(queries, size) * size, width
        x = ops.pad(x, ops.filled(0, x.dtype), ranges=tuple(map(span, x.shape)), shape=shape)
    return ops.reshape(x, shape=(*batch, x.shape[-2] // size, size, width))


def _in_blocks(x: Node, size: int) -> Node:
    return flipped(_by_query(x, size))


def _out_of_blocks(x: Node, queries: int) -> Node:
    *batch, blocks, width, size = x.shape
    joined = ops.reshape(flipped(x), shape=(*batch, blocks * size, width))
    return along(joined, len(batch), span(queries))


def _seen(masks: Sequence[Node], keys: int) -> list[Node]:
    """Return the first key that each block of queries may see, and the one after the last."""
    mask, axes = masks[0], (len(masks[0].shape) - 2, len(masks[0].shape) - 1)
    if mask.dtype != boolean:
        mask = ops.not_equal(mask, ops.filled(-math.inf, mask.dtype))
    key = ops.convert(ops.iota(shape=(keys, 1)), dtype=int32)
    start = ops.min(ops.where(mask, key, ops.filled(keys, int32)), axes=axes)
    last = ops.max(ops.where(mask, key, ops.filled(-1, int32)), axes=axes)
    bounds = start, ops.add(last, ops.filled(1, int32))
    return [ops.reshape(x, shape=(*x.shape, 1, 1)) for x in bounds]


def _operands(
    q: Node, k: Node, v: Node, *others: Node, causal: bool, scale: float, dropout: bool = False
) -> tuple[list[Node], dict[str, Any]]:
    queries, keys = q.shape[-2], k.shape[-2]
    # A product with one column sums in an order of its own, and needs its length.
    if 1 in map(operator.index, (q.shape[-1], v.shape[-1])):
        queries, keys = map(operator.index, (queries, keys))
    size, (masks, draw) = _block_size(queries, keys, causal), masks_and_draw(others, dropout)
    masks = [_in_blocks(x, size if x.shape[-2] > 1 else 1) for x in masks]
    seen = _seen(masks, keys) if masks else []
    counts = len(masks), len(seen), len(draw)
    attributes = {"counts": counts, "queries": queries, "causal": causal, "scale": scale}
    return [_in_blocks(q, size), k, v, *masks, *seen, *draw], attributes


@expansions.of(attention)
def _attention(*inputs: Node, **attributes: Any) -> Any:
    if not all(x.type.size for x in inputs):
        return attention.decomposition and attention.decomposition(*inputs, **attributes)
    operands, attributes = _operands(*inputs, **attributes)
    return _out_of_blocks(ops.results(_forward(*operands, **attributes))[0], attributes["queries"])


@expansions.of(attention_gradients)
def _gradients(seed: Node, y: Node, *inputs: Node, **attributes: Any) -> Any:
    if not all(x.type.size for x in inputs):
        assert attention_gradients.decomposition
        return attention_gradients.decomposition(seed, y, *inputs, **attributes)
    operands, attributes = _operands(*inputs, **attributes)
    size, last = operands[0].shape[-1], len(y.shape) - 1
    _, totals = ops.results(_forward(*operands, **attributes))  # This merges with the forward pass.
    in_blocks = _in_blocks(seed, size)
    means = keeping_axes(ops.sum, ops.multiply(in_blocks, _in_blocks(y, size)), (last,))
    # Turning the queries back lets the array that they came from die.
    known = in_blocks, _by_query(seed, size), flipped(operands[0]), totals, means
    on_q, *parts = ops.results(_backward(*operands, *known, **attributes))
    sums = [ops.sum(x, axes=(last - 1,)) for x in parts]
    return [_out_of_blocks(on_q, attributes["queries"]), *sums]


def with_patches_read_apart(graph: Graph) -> Graph:
    """Where the keys are an input with some rows scattered in, read the input and those rows.

    Nothing then needs the whole result before the commit point, so a cache is not copied.
    """

    def rule(node: Node, inputs: list[Node]) -> Node:
        if node.op is not _forward or typical(node.inputs[0].shape[-3]) > _MANY_BLOCKS:
            return node.with_inputs(tuple(inputs))
        with derived_from(node):
            k, v = (_patched(x, -2) for x in inputs[1:3])
            if not k or not v:
                return node.with_inputs(tuple(inputs))
            return node.with_inputs((inputs[0], k[0], v[0], *inputs[3:], *k[1:], *v[1:]))

    is_needed = {_forward, ops.scatter} <= {node.op for node in graph.nodes}
    return graph.rewrite(rule) if is_needed else graph


def _patched(x: Node, axis: int) -> tuple[Node, Node, Node] | None:
    """If `x` is a view of a scatter along a negative `axis`, return the same view of the input and
    of the new rows, and for each row of the input the new one that replaces it, or else -1."""
    if x.op is ops.scatter:
        old, indices, new = x.inputs
        if (
            old.op is not ops.parameter
            or axis != -len(x.shape)
            or indices.shape != new.shape[:1]
            or not indices.type.size
        ):
            return None
        numbers = ops.iota(shape=indices.shape)
        return old, new, ops.scatter(ops.filled(-1, numbers.dtype, x.shape[:1]), indices, numbers)
    if x.op is ops.transpose:
        found = _patched(x.inputs[0], x["axes"][axis] - len(x.shape))
    elif x.op in (ops.convert, ops.reshape, ops.broadcast):
        found = _patched(x.inputs[0], axis) if x.shape[axis:] == x.inputs[0].shape[axis:] else None
    else:
        return None
    if found is None:
        return None
    (old, new, sources), attributes = found, dict(x.attributes)
    if "shape" in attributes:
        attributes["shape"] = *x.shape[:axis], *new.shape[axis:]
    return x.with_inputs((old,)), x.op(new, **attributes), sources


def _stored(lowering: Lowering, x: Node, shape: Shape | None = None) -> StridedOperand:
    """Return a node of `(*batch, blocks, rows, columns)` as a load, broadcast to `shape`."""
    shape = shape or x.shape
    load = lowering.spread(lowering.store(lowering.term(x), x.shape), x.shape, shape)
    return StridedOperand(load, (math.prod(shape[:-3]), *shape[-3:]))


def _rows(lowering: Lowering, x: Node, is_reused: bool = False) -> StridedOperand:
    """Return keys or values as a term that the kernel computes, if it can and that is cheaper."""
    term, shape = lowering.term(x), (math.prod(x.shape[:-2]), 1, *x.shape[-2:])

    def suits(member: Term) -> bool:
        if not member.is_load:
            return member.op in elementwise.rules or member.op is ops.constant
        axes = member.place[1].by_axis(shape)
        return (
            axes is not None and len(axes[2]) <= 1 and [x.stride for x in axes[3]] in ([], [0], [1])
        )

    if is_reused or not all(map(suits, members([term]))):
        term = lowering.store(term, x.shape)
    return StridedOperand(term, shape)


def _given(
    lowering: Lowering, node: Node, *, counts: Shape, **attributes: Any
) -> tuple[AttentionOperands, list[Node]]:
    """Return what both passes read, and the other inputs."""
    q, k, v, *rest = node.inputs
    (*outer, _, size), found = q.shape, []
    shapes = (*outer, k.shape[-2], size), (*outer, 1, 1), (1, 1, 1)
    for count, shape in zip(counts, shapes, strict=True):
        found.append([_stored(lowering, rest.pop(0), shape) for _ in range(count)])
    masks, seen, draw = found
    is_reused = typical(outer[-1]) > _MANY_BLOCKS
    keys, values = (PatchedRows(_rows(lowering, x, is_reused)) for x in (k, v))
    return AttentionOperands(
        _stored(lowering, q), keys, values, masks, seen, draw, **attributes
    ), rest


def _results(node: Node) -> list[StridedOperand]:
    return [
        StridedOperand(Storage(x.size, x.dtype).whole(), (math.prod(x.shape[:-3]), *x.shape[-3:]))
        for x in node.result_types
    ]


@rules.of(_forward)
def _forward_rule(lowering: Lowering, node: Node, **attributes: Any) -> list[Term]:
    (given, patches), results = _given(lowering, node, **attributes), _results(node)
    if patches:
        k, v = (
            PatchedRows(
                x.whole,
                _rows(lowering, new),
                StridedOperand(lowering.load(sources), (1, 1, *sources.shape, 1)),
            )
            for x, (new, sources) in [(given.k, patches[:2]), (given.v, patches[2:])]
        )
        given = given._replace(k=k, v=v)
    kernel = attention_kernels.forward(lowering.target, given, *results)
    return _added(lowering, "attention", kernel, given, results, (1, 1))


@rules.of(_backward)
def _backward_rule(lowering: Lowering, node: Node, **attributes: Any) -> list[Term]:
    (given, rest), results = _given(lowering, node, **attributes), _results(node)
    known = Cotangents(*(_stored(lowering, x) for x in rest))
    kernel = attention_kernels.backward(lowering.target, given, known, *results)
    return _added(lowering, "attention's gradients", kernel, given, results, (3, 2))


def _added(
    lowering: Lowering,
    name: str,
    kernel: Kernel,
    given: AttentionOperands,
    results: list[StridedOperand],
    products: Shape,
) -> list[Term]:
    """Each score takes part in so many `products` of the keys' width, and of the values'."""
    (heads, _, keys, width), value_width = given.k.whole.shape, given.v.whole.shape[3]
    operations = 2 * given.pairs * (products[0] * width + products[1] * value_width)
    name, written = (
        f"{name} ({heads}x{given.queries}x{keys}x{width})",
        [x.term.place[0] for x in results],
    )
    lowering.steps.append(Routine(name, kernel, written, lowering.origin, operations))
    return [x.term for x in results]
