"""Pooling's gradients keep their decompositions.

XLA's select-and-scatter has no deterministic form on a GPU, and treats NaN in its own way.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pullback._graph import ops
from pullback._graph.node import RuleTable
from pullback._graph.ops import Window
from pullback._graph.types import boolean, extremes

rules = RuleTable()

# A window up to this size is one strided slice for each tap, which XLA fuses with its readers.
_MOST_TAPS = 32


def _places(window: Window, count: int) -> Array:
    return window.stride * jnp.arange(count)[:, None] + window.dilation * jnp.arange(window.size)


def _tiles(window: Window, length: int) -> bool:
    return window.size == window.stride == window.span and length % window.size == 0


@rules.of(ops.windows)
def _windows(x: Array, *, axis: int, window: Window) -> Array:
    length = x.shape[axis]
    if _tiles(window, length):
        return x.reshape(*x.shape[:axis], -1, window.size, *x.shape[axis + 1 :])
    if window.size > _MOST_TAPS:
        return jnp.take(x, _places(window, window.count(length)), axis)
    taps = [
        lax.slice_in_dim(x, start, start + length - window.span + 1, window.stride, axis)
        for start in range(0, window.span, window.dilation)
    ]
    return jnp.stack(taps, axis + 1)


@rules.of(ops.overlap_add)
def _overlap_add(x: Array, *, axis: int, window: Window, length: int) -> Array:
    shape, count = (*x.shape[:axis], length, *x.shape[axis + 2 :]), x.shape[axis]
    if _tiles(window, length):
        return x.reshape(shape)
    if window.size > _MOST_TAPS:
        return jnp.zeros(shape, x.dtype).at[*[slice(None)] * axis, _places(window, count)].add(x)

    def spread(tap: int) -> Array:
        start, margins = tap * window.dilation, [(0, 0, 0)] * len(shape)
        margins[axis] = start, length - start - 1 - (count - 1) * window.stride, window.stride - 1
        return lax.pad(lax.index_in_dim(x, tap, axis + 1, False), np.zeros((), x.dtype), margins)

    return functools.reduce(lax.add, map(spread, range(window.size)))


@rules.of(ops.max_pool)
def _max_pool(x: Array, *, windows: tuple[Window, ...]) -> Array:
    sizes, strides, dilations, before, after = zip(Window(1), *windows, Window(1), strict=True)
    pooled: Array = lax.reduce_window(
        x,
        np.asarray(extremes(x.dtype)[0], x.dtype),
        lax.bitwise_or if x.dtype == boolean else lax.max,
        sizes,
        strides,
        list(zip(before, after, strict=True)),
        window_dilation=dilations,
    )
    return pooled
