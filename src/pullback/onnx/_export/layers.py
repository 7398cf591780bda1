"""ONNX's layers, as both the rules and the fusions write them."""

from collections.abc import Sequence
from typing import Any

from pullback._graph.ops import Geometry, Window
from pullback._graph.sizes import vary
from pullback._graph.types import Shape
from pullback.onnx._export.builder import Builder, Permuted, Value


def channels_first(x: Value) -> Shape:
    return (0, x.rank - 1, *range(1, x.rank - 1))


def window_attributes(windows: Sequence[Window]) -> dict[str, Any]:
    sizes, strides, dilations, before, after = map(list, zip(*windows, strict=True))
    return {
        "kernel_shape": sizes,
        "strides": strides,
        "dilations": dilations,
        "pads": before + after,
    }


def _operands(builder: Builder, x: Value, weight: Value) -> tuple[str, str]:
    *kernel, channels, filters = range(weight.rank)
    return builder.laid(x, channels_first(x)), builder.laid(weight, (filters, channels, *kernel))


def convolution(
    builder: Builder, x: Value, weight: Value, *bias: Value, geometry: Geometry
) -> Permuted:
    settings = window_attributes(geometry.windows)
    y = builder("Conv", *_operands(builder, x, weight), *bias, group=geometry.groups, **settings)
    return Permuted(y, channels_first(x))


def unreached(windows: Sequence[Window], counts: Shape, shape: Shape) -> list[int]:
    """Return how much of each padded axis of `shape` lies beyond its last window."""
    return [
        window.before + length + window.after - (count - 1) * window.stride - window.span
        for window, count, length in zip(windows, counts[1:], shape[1:], strict=False)
    ]


def are_fixed(windows: Sequence[Window]) -> bool:
    """ONNX's layers take their windows as attributes, which cannot follow a free size."""
    return not any(vary(*window) for window in windows)


def transposed_convolution(
    builder: Builder, x: Value, weight: Value, *bias: Value, geometry: Geometry, shape: Shape
) -> Permuted:
    extra = unreached(geometry.windows, x.shape, shape)
    settings = window_attributes(geometry.windows) | {"output_padding": extra}
    inputs: list[str | Value] = [*_operands(builder, x, weight), *bias]
    return Permuted(
        builder("ConvTranspose", *inputs, group=geometry.groups, **settings), channels_first(x)
    )


def layer_norm(builder: Builder, x: Value, *affine: str | Value, axes: Shape, eps: float) -> str:
    return builder("LayerNormalization", x, *affine, axis=-len(axes), epsilon=eps)


def without(layout: Shape, axes: Shape) -> list[int]:
    """Return the layout of what is left when some axes are dropped."""
    kept = [axis for axis in layout if axis not in axes]
    return [sorted(kept).index(axis) for axis in kept]


def reduced(builder: Builder, op: str, x: Value, axes: Shape) -> Permuted:
    if not axes:
        return Permuted(x.name, x.layout)
    held = builder.integers(sorted(map(x.layout.index, axes)))
    return Permuted(builder(op, x.name, held, keepdims=0), without(x.layout, axes))
