"""Ops that make, move or rearrange elements."""

import dataclasses
import math

import numpy as np

from pullback._graph import ops
from pullback._graph.types import Dtype, Shape, float64, is_float
from pullback.onnx._export.builder import Builder, Laid, Value, value_of
from pullback.onnx._export.sizes import (
    Differing,
    Length,
    Lengths,
    NotFollowingError,
    Span,
    length_of,
    typical,
)
from pullback.onnx._export.table import RULES, WIDENED

WIDENED.add(ops.pad)


@RULES.of(ops.constant)
def _constant(builder: Builder, *, bits: bytes | Differing, dtype: Dtype, shape: Lengths) -> Value:
    if isinstance(bits, Differing):
        numbers = [np.frombuffer(each, dtype).item() for each in bits.values]
        name, number = builder.cast(_following(builder, numbers, dtype), dtype), None
    else:
        array = np.frombuffer(bits, dtype).reshape(())
        name, number = builder.constant(array, dtype), array.item()
    name = builder("Expand", name, builder.integers(shape)) if shape else name
    return dataclasses.replace(value_of(name, shape, dtype), number=number)


def _following(builder: Builder, numbers: list[float], dtype: Dtype) -> str:
    """Write a number that is a size in each trace, as a mean's count is, or one over a size."""
    if all(math.isfinite(each) and each == int(each) for each in numbers):
        return builder.integer(length_of(list(map(int, numbers))))
    if is_float(dtype) and all(0 < abs(each) <= 1 for each in numbers):
        sizes = [round(1 / each) for each in numbers]
        if np.array_equal(np.array([1 / size for size in sizes], dtype), np.array(numbers, dtype)):
            size = builder.cast(builder.integer(length_of(sizes)), float64)
            return builder("Div", builder.constant(1, float64), size)
    raise NotFollowingError(f"a number here changes with it, as {', '.join(map(str, numbers))}")


@RULES.of(ops.iota)
def _iota(builder: Builder, *, shape: Lengths) -> str:
    numbers = builder.count(math.prod(shape))
    return numbers if len(shape) == 1 else builder.reshaped(numbers, shape)


@RULES.of(ops.reshape)
def _reshape(builder: Builder, x: Value, *, shape: Lengths) -> str:
    return builder.reshaped(x, shape)


@RULES.of(ops.transpose)
def _transpose(builder: Builder, x: Value, *, axes: Shape) -> Laid:
    return Laid(x.name, [axes.index(axis) for axis in x.layout])


@RULES.of(ops.broadcast)
def _broadcast(builder: Builder, x: Value, *, shape: Lengths) -> str:
    return builder("Expand", x, builder.integers(shape))


@RULES.of(ops.slice)
def _slice(builder: Builder, x: Value, *, ranges: tuple[Span, ...]) -> Laid:
    return Laid(_sliced(builder, x.name, x.held(ranges), x.held(x.shape)), x.layout)


def _sliced(builder: Builder, x: str, spans: list[Span], shape: list[Length]) -> str:
    def stop(span: Span, size: Length) -> Length:
        # Going backwards, ONNX can stop before the first element only by counting from the end.
        return span.last + 1 if typical(span.step) > 0 else span.last - 1 - size

    rows = [
        (span.start, stop(span, size), axis, span.step)
        for axis, (span, size) in enumerate(zip(spans, shape, strict=True))
        if span != (0, size, 1)
    ]
    return builder("Slice", x, *map(builder.integers, zip(*rows, strict=True))) if rows else x


@RULES.of(ops.pad)
def _pad(
    builder: Builder, x: Value, fill: Value, *, ranges: tuple[Span, ...], shape: Lengths
) -> Laid:
    if x.rank == 0:
        return Laid(x.name, ())
    if 0 in x.shape:
        return Laid(builder("Expand", fill, builder.integers(x.held(shape))), x.layout)
    spans, name = x.held(ranges), x.name
    is_reversed = [typical(span.step) < 0 for span in spans]
    if any(is_reversed):
        order = [
            Span(n - 1, n, -1) if back else Span(0, n, 1)
            for back, (_, n, _) in zip(is_reversed, spans, strict=True)
        ]
        name = _sliced(builder, name, order, x.held(x.shape))
        spans = [
            Span(span.last, span.length, -1 * span.step) if back else span
            for back, span in zip(is_reversed, spans, strict=True)
        ]
    if any(span.step != 1 for span in spans):  # Follow each element by the gap to the next.
        apart = builder.reshaped(name, [size for span in spans for size in (span.length, 1)])
        gaps = [0, 0] * x.rank + [size for span in spans for size in (0, span.step - 1)]
        apart = builder("Pad", apart, builder.integers(gaps), fill)
        name = builder.reshaped(apart, [span.length * span.step for span in spans])
        # The last gap may reach past the end.
        spans = [Span(span.start, span.last + 1 - span.start, 1) for span in spans]
        name = _sliced(builder, name, [span._replace(start=0) for span in spans], [-1] * x.rank)
    after = [size - 1 - span.last for span, size in zip(spans, x.held(shape), strict=True)]
    margins = builder.integers([span.start for span in spans] + after)
    return Laid(builder("Pad", name, margins, fill), x.layout)


@RULES.of(ops.concatenate)
def _concatenate(builder: Builder, *parts: Value, axis: int) -> Laid:
    layout = max(parts, key=lambda x: x.weight).layout
    held = [builder.laid(x, layout) for x in parts]
    return Laid(builder("Concat", *held, axis=layout.index(axis)), layout)
