"""Ops that make, move or rearrange elements."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback._graph import ops
from pullback._graph.sizes import Span, larger, length_of, same, smaller
from pullback._graph.types import Dtype, Shape
from pullback.onnx._export.builder import Builder, Permuted, Value, is_empty, value_of
from pullback.onnx._export.table import RULES, WIDENED

WIDENED.add(ops.pad)
_LEAST = -(2**63)


@RULES.of(ops.constant)
def _constant(builder: Builder, *, bits: bytes, dtype: Dtype, shape: Shape) -> Value:
    array = np.frombuffer(bits, dtype).reshape(())
    name = _everywhere(builder, builder.constant(array, dtype), shape)
    return dataclasses.replace(value_of(name, shape, dtype), number=array.item())


@RULES.of(ops.size)
def _size(builder: Builder, *, value: Any, dtype: Dtype, shape: Shape) -> str:
    return _everywhere(builder, builder.cast(builder.integer(value), dtype), shape)


def _everywhere(builder: Builder, number: str, shape: Shape) -> str:
    return builder("Expand", number, builder.integers(shape)) if shape else number


@RULES.of(ops.iota)
def _iota(builder: Builder, *, shape: Shape) -> str:
    numbers = builder.count(math.prod(shape))
    return numbers if len(shape) == 1 else builder.reshaped(numbers, shape)


@RULES.of(ops.reshape)
def _reshape(builder: Builder, x: Value, *, shape: Shape) -> str:
    return builder.reshaped(x, shape)


@RULES.of(ops.transpose)
def _transpose(builder: Builder, x: Value, *, axes: Shape) -> Permuted:
    return Permuted(x.name, [axes.index(axis) for axis in x.layout])


@RULES.of(ops.broadcast)
def _broadcast(builder: Builder, x: Value, *, shape: Shape) -> str:
    return builder("Expand", x, builder.integers(shape))


@RULES.of(ops.slice)
def _slice(builder: Builder, x: Value, *, ranges: tuple[range, ...]) -> Permuted:
    spans = x.held(list(map(_span, ranges)))
    name = _sliced(builder, x.name, list(map(_ascending, spans)), x.held(x.shape))
    return Permuted(_reversed(builder, name, spans), x.layout)


def _span(positions: range) -> Span:
    return Span(positions.start, length_of(positions), positions.step)


def _ascending(span: Span) -> Span:
    return span if span.step > 0 else Span(span[-1], span.length, -span.step)


def _sliced(builder: Builder, x: str, spans: Sequence[Span], shape: Sequence[int]) -> str:
    rows = [
        (span.start, span.stop, axis, span.step)
        for axis, (span, size) in enumerate(zip(spans, shape, strict=True))
        if not same(span, Span(0, size, 1))
    ]
    return builder("Slice", x, *map(builder.integers, zip(*rows, strict=True))) if rows else x


def _reversed(builder: Builder, x: str, spans: Sequence[Span]) -> str:
    """Reverse the whole of each axis whose span descends. Any other such slice is hard to empty."""
    rows = [(-1, _LEAST, axis, -1) for axis, span in enumerate(spans) if span.step < 0]
    return builder("Slice", x, *map(builder.integers, zip(*rows, strict=True))) if rows else x


@RULES.of(ops.pad)
def _pad(
    builder: Builder, x: Value, fill: Value, *, ranges: tuple[range, ...], shape: Shape
) -> Permuted:
    if x.rank == 0:
        return Permuted(x.name, ())
    if is_empty(x.shape):
        return Permuted(builder("Expand", fill, builder.integers(x.held(shape))), x.layout)
    spans, sizes = x.held(list(map(_span, ranges))), x.held(shape)
    name, spans = _reversed(builder, x.name, spans), list(map(_ascending, spans))
    starts = [smaller(span.start, size) for span, size in zip(spans, sizes, strict=True)]
    lengths = [span.length for span in spans]
    if not all(same(span.step, 1) for span in spans):  # Follow each element by the gap to the next.
        apart = builder.reshaped(name, [size for length in lengths for size in (length, 1)])
        gaps = [0, 0] * x.rank + [size for span in spans for size in (0, span.step - 1)]
        apart = builder("Pad", apart, builder.integers(gaps), fill)
        spread = [span.length * span.step for span in spans]
        # The last gap may reach past the end.
        lengths = [larger(span[-1] + 1 - span.start, 0) for span in spans]
        kept = [Span(0, length, 1) for length in lengths]
        name = _sliced(builder, builder.reshaped(apart, spread), kept, spread)
    after = [size - start - n for size, start, n in zip(sizes, starts, lengths, strict=True)]
    return Permuted(builder("Pad", name, builder.integers(starts + after), fill), x.layout)


@RULES.of(ops.concatenate)
def _concatenate(builder: Builder, *parts: Value, axis: int) -> Permuted:
    layout = max(parts, key=lambda x: x.weight).layout
    held = [builder.laid(x, layout) for x in parts]
    return Permuted(builder("Concat", *held, axis=layout.index(axis)), layout)
