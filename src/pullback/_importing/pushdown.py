"""Slice pushdown: computing only the rows that a model goes on to read.

A classifier reads one token of its last layer, and a decoder the logits of one. When a step takes
such a part of a value, the row-wise ops that made the value are applied again to that part of their
operands. The first ones are then dead code, for the backward pass too.

Only rounding changes: dropout drops the same elements. A value that something else reads stays
whole, and no choice depends on what has been computed so far.
"""

import collections
import contextlib
import heapq
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pullback._graph import ops
from pullback._graph.node import Node, derived_from
from pullback._graph.ops import attention, composite
from pullback._graph.sizes import hint_of, length_of, span
from pullback._graph.traced_sizes import for_choice, shortcut
from pullback._graph.types import Shape
from pullback._runtime.context import context
from pullback._tensor.applying import apply, apply_several, wrap
from pullback._tensor.creation import constant
from pullback._tensor.elementwise import where
from pullback._tensor.shape import broadcast_to, moveaxis, reshape
from pullback._tensor.tensor import Tensor
from pullback._transforms.batching.rules import ELEMENTWISE
from pullback.nn._attention import restricted

# A larger share of the rows is not worth the copies.
_LEAST_SAVING = 4
# The first two are the edges of traces and of custom derivatives.
_ELEMENTWISE = ELEMENTWISE - {ops.identity, ops.without_derivative} | {ops.broadcast}
_REDUCTIONS = (ops.sum, ops.max, ops.min)
_ALONG_AXES = (ops.softmax, ops.log_softmax, ops.concatenate, composite.normalize)


class _Axes(NamedTuple):
    """Where the rows are: the axes from `start` up to `stop` reshape to `(outer, rows, inner)`."""

    start: int
    stop: int
    outer: int = 1
    inner: int = 1

    def at(self, start: int) -> "_Axes":
        return self._replace(start=start, stop=start + self.stop - self.start)

    def of(self, items: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(items[self.start : self.stop])

    def replaced(self, items: Sequence[Any], first: Any, others: Any = 1) -> tuple[Any, ...]:
        middle = first, *[others] * (self.stop - self.start - 1)
        return *items[: self.start], *middle, *items[self.stop :]


class _Rows(NamedTuple):
    """Those of `total` rows that are read."""

    total: int
    positions: range | Tensor

    @property
    def count(self) -> int:  # type: ignore[override]
        positions = self.positions
        return positions.size if isinstance(positions, Tensor) else length_of(positions)

    def shape_of(self, whole: Shape, axes: _Axes) -> Shape:
        """A part keeps the rank of the whole, so that an op's attributes still hold."""
        return axes.replaced(whole, axes.outer * self.count * axes.inner)

    def of(self, x: Tensor, axes: _Axes) -> Tensor:
        shape, axis = x.shape, axes.start + 1
        x = reshape(
            x, (*shape[: axes.start], axes.outer, self.total, axes.inner, *shape[axes.stop :])
        )
        if isinstance(self.positions, Tensor):
            rows = apply(ops.gather, moveaxis(x, axis, 0), reshape(self.positions, self.count))
            x = moveaxis(rows, 0, axis)
        else:
            ranges = _Axes(axis, axis + 1).replaced(list(map(span, x.shape)), self.positions)
            x = apply(ops.slice, x, ranges=ranges)
        return reshape(x, self.shape_of(shape, axes))


class _Made(NamedTuple):
    node: Node
    inputs: tuple[Node, ...]  # A node forgets these when it is computed.


def last_readers(reads: Iterable[Iterable[str]]) -> dict[str, int]:
    """Return the last step to read each name, given what each reads and then the outputs."""
    return {name: number for number, names in enumerate(reads) for name in names}


class Pushdown:
    """Records the ops of an importer's steps, in the way that a tape does."""

    tracked: frozenset[Node] = frozenset()  # It differentiates nothing.

    def __init__(self) -> None:
        self._made: dict[Node, _Made] = {}
        self._reads = collections.Counter[Node]()
        self._last_steps: dict[Node, int] = {}  # Of each step's result, the last step to read it.

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with context.changed(tapes=(self, *context.tapes)):  # The last is the innermost derivative.
            yield

    def record(self, node: Node, results: Sequence[Node]) -> None:
        self._reads.update(node.inputs)
        if results and (results[0] is node or node.op is composite.normalize):
            self._made[results[0]] = _Made(node, node.inputs)

    def adopt(self, node: Node) -> None:
        pass

    def result(self, value: Any, step: int, last_reader: int) -> Any:
        """Take the result of the step with that number, and return what to use in its place."""
        if isinstance(value, Tensor) and not context.eager:
            cheaper = self._cheaper(value._node, step)
            value = value if cheaper is None else cheaper
        self._note(value, last_reader)
        return value

    def _note(self, value: Any, last_reader: int) -> None:
        if isinstance(value, list | tuple):
            for each in value:
                self._note(each, last_reader)
        elif isinstance(value, Tensor):
            self._last_steps[value._node] = max(last_reader, self._last_steps.get(value._node, 0))

    def _cheaper(self, result: Node, step: int) -> Tensor | None:
        """Return the same value from less work, if this step made it as a part of another."""
        if result in self._last_steps or result not in self._made:
            return None
        node, inputs = self._made[result]
        if node.op in (ops.reshape, ops.transpose):
            x = self._cheaper(inputs[0], step)
            return x if x is None else apply(node.op, x, **dict(node.attributes))
        if node.op is ops.gather:
            axis, positions = 0, wrap(inputs[1])
        elif node.op is ops.slice and len(cut := _cut_axes(node["ranges"], inputs[0].shape)) == 1:
            axis, positions = cut[0], node["ranges"][cut[0]]
        else:
            return None
        if inputs[0] not in self._made or not hint_of(node.type.size):
            return None
        rows = _Rows(inputs[0].shape[axis], positions)
        if _LEAST_SAVING * for_choice(rows.count) > for_choice(rows.total):
            return None
        parts: dict[Node, Tensor] = {}
        plan = self._plan(inputs[0], _Axes(axis, axis + 1), rows, step)
        with context.changed(products_in=None):  # The ops are as mixed precision has left them.
            for value, (axes, needs) in reversed(plan.items()):
                made = self._made[value]
                # What no product feeds is fused with its readers, and so is never made whole.
                if made.node.op in (ops.matmul, attention.attention) or parts.keys() & made.inputs:
                    with derived_from(made.node):
                        parts[value] = _applied(made, value.shape, axes, needs, rows, parts)
        return reshape(parts[inputs[0]], node.shape) if inputs[0] in parts else None

    def _plan(
        self, first: Node, axes: _Axes, rows: _Rows, step: int
    ) -> dict[Node, tuple[_Axes, list[_Axes | None]]]:
        """Return the values whose readers all want the same rows, each before its operands."""
        plan, wanted, queue = {}, {first: [axes]}, [(-first.serial, first)]
        while queue:
            value = heapq.heappop(queue)[1]
            axes, *others = wanted[value]
            if (
                value in self._made
                and hint_of(value.type.size)
                and self._reads[value] == len(wanted[value])
                and self._last_steps.get(value, step) <= step
                and all(_equal(axes, each) for each in others)
                and (needs := _needs(self._made[value], value.shape, axes, rows)) is not None
            ):
                plan[value] = axes, needs
                for x, need in zip(self._made[value].inputs, needs, strict=True):
                    if need is not None:
                        if x not in wanted:
                            heapq.heappush(queue, (-x.serial, x))
                        wanted.setdefault(x, []).append(need)
        return plan


def _equal(one: Sequence[int], other: Sequence[int]) -> bool:
    pairs = zip(one, other, strict=False)
    return len(one) == len(other) and all(shortcut(operator.eq, *pair) for pair in pairs)


def _cut_axes(ranges: Sequence[range], shape: Shape) -> list[int]:
    return [n for n, x in enumerate(ranges) if not _equal((length_of(x), x.step), (shape[n], 1))]


def _needs(made: _Made, shape: Shape, axes: _Axes, rows: _Rows) -> list[_Axes | None] | None:
    """Return where each operand has those rows, or None for an op that mixes rows.

    An operand without them, such as a weight or a bias, has None.
    """
    (node, inputs), within = made, list(range(axes.start, axes.stop))
    op, attributes, are_matrix_rows = node.op, dict(node.attributes), within == [len(shape) - 2]
    if op in _ELEMENTWISE:
        return [_broadcast_from(x.shape, shape, axes) for x in inputs]
    if op is ops.reshape:
        return None if (found := _reshaped(axes, shape, inputs[0].shape)) is None else [found]
    if op is ops.transpose or op in _REDUCTIONS:
        kept = [n for n in range(len(inputs[0].shape)) if n not in node["axes"]]
        sources = axes.of(node["axes"] if op is ops.transpose else kept)
        is_in_order = sources == tuple(range(sources[0], sources[0] + len(sources)))
        return [axes.at(sources[0])] if is_in_order else None
    if op is ops.slice or op in _ALONG_AXES:
        along = attributes.get("axes", [attributes.get("axis")])
        along = _cut_axes(node["ranges"], inputs[0].shape) if op is ops.slice else along
        return [axes] * len(inputs) if set(along).isdisjoint(within) else None
    if op is ops.matmul and are_matrix_rows:
        return [axes, None]
    if op is attention.attention and are_matrix_rows:
        # With dropout the weights are stored, which is cheap while they are fewer than the values.
        if attributes.get("dropout") and for_choice(rows.count) > for_choice(shape[-1]):
            return None
        return [axes, None, None, *[_broadcast_from(x.shape, shape, axes) for x in inputs[3:]]]
    return None


def _broadcast_from(operand: Shape, shape: Shape, axes: _Axes) -> _Axes | None:
    missing = len(shape) - len(operand)
    has_rows = missing <= axes.start and _equal(axes.of((1,) * missing + operand), axes.of(shape))
    return axes.at(axes.start - missing) if has_rows else None


def _reshaped(axes: _Axes, shape: Shape, other: Shape) -> _Axes | None:
    """Return the fewest axes of another shape that hold the same rows."""
    outer = math.prod(shape[: axes.start]) * axes.outer
    inner = math.prod(shape[axes.stop :]) * axes.inner
    start, stop = 0, len(other)
    while start < stop and shortcut(operator.eq, outer % other[start], 0):
        outer, start = outer // other[start], start + 1
    while start < stop and shortcut(operator.eq, inner % other[stop - 1], 0):
        inner, stop = inner // other[stop - 1], stop - 1
    return _Axes(start, stop, outer, inner) if start < stop else None


def _applied(
    made: _Made,
    shape: Shape,
    axes: _Axes,
    needs: list[_Axes | None],
    rows: _Rows,
    parts: dict[Node, Tensor],
) -> Tensor:
    """Return some rows of an op's result, given the `parts` of values that have been made so."""
    op, attributes = made.node.op, dict(made.node.attributes)
    operands: list[Tensor] = []
    for node, need in zip(made.inputs, needs, strict=True):
        x = parts[node] if node in parts else wrap(node)
        if need is not None:
            x = x if node in parts else rows.of(x, need)
        elif op in _ELEMENTWISE or (op is attention.attention and len(operands) >= 3):
            x = _spread(x, shape, axes, rows)
        operands.append(x)
    if op in (ops.reshape, ops.broadcast):
        return (reshape if op is ops.reshape else broadcast_to)(
            operands[0], rows.shape_of(shape, axes)
        )
    if op is attention.attention:
        return _attention(made.inputs[0].shape[:-1], axes, rows, *operands, **attributes)
    if op is ops.slice:
        whole = span(operands[0].shape[axes.start])
        attributes["ranges"] = axes.replaced(attributes["ranges"], whole, range(1))
    if op.has_several_results:
        return apply_several(op, *operands, **attributes)[0]
    return apply(op, *operands, **attributes)


def _spread(x: Tensor, shape: Shape, axes: _Axes, rows: _Rows) -> Tensor:
    """Take the rows of an operand that broadcasts along some of their axes, if not along all."""
    aligned = (1,) * (len(shape) - x.ndim) + x.shape
    if _equal(axes.of(aligned), (1,) * (axes.stop - axes.start)):
        return x
    return rows.of(
        broadcast_to(x, aligned[: axes.start] + axes.of(shape) + aligned[axes.stop :]), axes
    )


def _attention(
    queries: Shape,
    axes: _Axes,
    rows: _Rows,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *others: Tensor,
    causal: bool,
    scale: float,
    dropout: bool = False,
) -> Tensor:
    """The op takes a query's place in the causal mask, and its draws, from its number."""
    (masks, draw), scores = attention.masks_and_draw(others, dropout), (*queries, k.shape[-2])
    if causal:
        visible = reshape(
            wrap(attention.causal_mask(*scores[-2:])), (1,) * (q.ndim - 2) + scores[-2:]
        )
        masks = [restricted(masks[0] if masks else None, rows.of(visible, axes))]
    if not dropout:
        return apply(attention.attention, q, k, v, *masks, causal=False, scale=scale)
    weights = apply(attention.attention_weights, q, k, *masks, causal=False, scale=scale)
    kept = rows.of(apply(attention.dropout_mask, *draw, shape=scores), axes)
    return apply(ops.matmul, where(kept, weights, constant(0, q.dtype)), v)
