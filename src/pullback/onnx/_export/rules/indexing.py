"""Ops whose positions are data."""

import functools

from pullback._graph import ops
from pullback._graph.checks import STEP
from pullback._graph.types import int64
from pullback.onnx._export.builder import Builder, Permuted, Value, is_empty
from pullback.onnx._export.table import RULES, WIDENED

WIDENED.add(ops.scatter_add)


@RULES.of(ops.checked_index)
def _checked_index(builder: Builder, x: Value, *, size: int, noun: str) -> Permuted:
    """A runtime checks an index where it uses it."""
    indices, zero = x.name if x.dtype == int64 else builder.cast(x.name, int64), builder.integer(0)
    if noun == STEP:  # Nothing else would stop a loop at its limit, so index out of range there.
        laps = builder("Div", indices, builder.integer(size))
        indices = builder("Add", indices, builder("Gather", builder.integers([0]), laps))
    elif noun == "index":
        from_start = builder("Add", indices, builder.integer(size))
        indices = builder("Where", builder("Less", indices, zero), from_start, indices)
    return Permuted(indices, x.layout)


def _clamped(builder: Builder, indices: Value, rows: int) -> str:
    if indices.op is ops.checked_index:
        return builder.laid(indices, range(indices.rank))
    return builder("Clip", indices, builder.integer(0), builder.integer(rows - 1))


@RULES.of(ops.gather)
def _gather(builder: Builder, x: Value, indices: Value) -> Permuted:
    axis, count = x.layout.index(0), indices.rank
    rows = builder("Gather", x.name, _clamped(builder, indices, x.shape[0]), axis=axis)
    others = [each - 1 + count for each in x.layout]
    return Permuted(rows, [*others[:axis], *range(count), *others[axis + 1 :]])


def _scatter(
    how: str, builder: Builder, x: Value, indices: Value, updates: Value
) -> str | Permuted:
    if is_empty(indices.shape):
        return Permuted(x.name, x.layout)
    points = builder("Unsqueeze", _clamped(builder, indices, x.shape[0]), builder.integers([-1]))
    return builder("ScatterND", x, points, updates, reduction=how)


RULES[ops.scatter] = functools.partial(_scatter, "none")
RULES[ops.scatter_add] = functools.partial(_scatter, "add")
