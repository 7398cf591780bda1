"""Ops on sliding windows."""

import math

from pullback._graph import ops
from pullback._graph.node import Node
from pullback._graph.ops import Window
from pullback._graph.types import is_float
from pullback._tensor.applying import apply
from pullback._tensor.creation import arange, zeros
from pullback._tensor.shape import moveaxis
from pullback._tensor.tensor import Tensor
from pullback.onnx._export.builder import Builder, Permuted, Value
from pullback.onnx._export.layers import are_fixed, channels_first, window_attributes
from pullback.onnx._export.table import EXPANSIONS, RULES, WIDENED, expands

WIDENED.add(ops.max_pool)


@RULES.of(ops.windows)
def _windows(builder: Builder, x: Value, *, axis: int, window: Window) -> Permuted:
    length = x.shape[axis]
    starts = builder("Mul", builder.count(window.count(length)), builder.integer(window.stride))
    within = builder("Mul", builder.count(window.size), builder.integer(window.dilation))
    places = builder("Add", builder("Unsqueeze", starts, builder.integers([1])), within)
    layout = [each + (each > axis) for each in x.layout]
    layout.insert(layout.index(axis) + 1, axis + 1)
    return Permuted(builder("Gather", x.name, places, axis=x.layout.index(axis)), layout)


@expands(ops.overlap_add)
def _overlap_add(x: Tensor, *, axis: int, window: Window, length: int) -> Tensor:
    patches = moveaxis(x, (axis, axis + 1), (0, 1))
    places = (
        arange(patches.shape[0])[:, None] * window.stride + arange(window.size) * window.dilation
    )
    empty = zeros((length, *patches.shape[2:]), dtype=x.dtype)
    return moveaxis(apply(ops.scatter_add, empty, places, patches), 0, axis)


@EXPANSIONS.of(ops.max_pool)
def _unless_runtimes_have_it(x: Node, *, windows: tuple[Window, ...]) -> Node | None:
    is_usual = is_float(x.dtype) and 1 <= len(windows) <= 3
    if is_usual and are_fixed(windows) and all(max(x.before, x.after) < x.size for x in windows):
        return None
    if (
        is_usual
        and are_fixed(unpadded := tuple(map(Window.unpadded, windows)))
        and not are_fixed(windows)
    ):
        return ops.max_pool(ops.window.padded(x, windows, -math.inf), windows=unpadded)
    assert ops.max_pool.decomposition
    decomposed: Node = ops.max_pool.decomposition(x, windows=windows)
    return decomposed


@RULES.of(ops.max_pool)
def _max_pool(builder: Builder, x: Value, *, windows: tuple[Window, ...]) -> Permuted:
    layout = channels_first(x)
    return Permuted(
        builder("MaxPool", builder.laid(x, layout), **window_attributes(windows)), layout
    )
