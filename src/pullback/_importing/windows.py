"""Sliding windows over `(batch, *space, channels)`."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from pullback._graph import ops
from pullback._graph.ops import Geometry, Window
from pullback._graph.types import Shape, extremes
from pullback._importing.indexing import resized
from pullback._importing.values import ChannelsLast
from pullback._tensor.applying import apply
from pullback._tensor.creation import arange, ones
from pullback._tensor.indexing import take_along_axis
from pullback._tensor.shape import moveaxis, permute_dims
from pullback._tensor.tensor import Tensor

Windows: TypeAlias = tuple[Window, ...]


def rounded_up(x: Tensor, windows: Windows) -> Windows:
    """Pad each end for one more window, if some elements are left and it starts among them."""

    def extended(window: Window, length: int) -> Window:
        room = window.before + length + window.after - window.span
        last = -(-room // window.stride) * window.stride
        if last >= window.before + length:
            last -= window.stride
        return window._replace(after=max(0, last + window.span - window.before - length))

    return tuple(map(extended, windows, x.shape[1:-1]))


def _padded(x: Tensor, windows: Windows, fill: float) -> Tensor:
    return resized(x, [(0, 0), *[(each.before, each.after) for each in windows], (0, 0)], fill=fill)


def patches(x: Tensor, windows: Windows, fill: float = 0) -> tuple[Tensor, Shape]:
    """Return `(batch, place, within, place, within, ..., channels)` and its `within` axes."""
    x = _padded(x, windows, fill)
    for number, window in enumerate(windows):
        x = apply(ops.windows, x, axis=1 + 2 * number, window=window.unpadded())
    return x, tuple(range(2, x.ndim - 1, 2))


def sums(x: Tensor, windows: Windows) -> Tensor:
    return Tensor.sum(*patches(x, windows))


def places_of_peaks(x: Tensor, windows: Windows, is_column_major: int) -> ChannelsLast:
    def flat(values: Tensor, fill: float) -> Tensor:
        values, within = patches(values, windows, fill)
        values = moveaxis(values, within, range(-len(within), 0))
        return values.reshape(*values.shape[: x.ndim], -1)

    batch, *space, channels = x.shape
    axes = list(range(2, x.ndim))[:: -1 if is_column_major else 1]
    numbers = arange(x.size).reshape(batch, channels, *[space[axis - 2] for axis in axes])
    numbers = flat(permute_dims(numbers, (0, *axes, 1)), 0)
    first = flat(x, extremes(x.dtype)[0]).argmax(-1, keepdims=True)
    return ChannelsLast(take_along_axis(numbers, first)[..., 0])


def averages(x: Tensor, asked: Windows, ceil_mode: bool, count_include_pad: bool) -> Tensor:
    windows = rounded_up(x, asked) if ceil_mode else asked
    counted, beyond = ones((1, *x.shape[1:-1], 1), dtype=x.dtype), windows
    if count_include_pad:  # What rounding up adds never counts.
        counted = _padded(counted, asked, 1)
        beyond = tuple(
            ours._replace(before=0, after=ours.after - theirs.after)
            for ours, theirs in zip(windows, asked, strict=True)
        )
    return sums(x, windows) / sums(counted, beyond)


def patches_added(x: Tensor, windows: Windows, image_shape: Sequence[int]) -> Tensor:
    """From `(batch, channels * within, places)`, return the image in which the patches add up."""
    block_shape = [window.size for window in windows]
    rank, channels = len(image_shape), x.shape[1] // math.prod(block_shape)
    x = x.reshape(len(x), channels, *block_shape, *map(Window.count, windows, image_shape))
    x = permute_dims(x, (0, *[2 + n + side for n in range(rank) for side in (rank, 0)], 1))
    for axis, (window, size) in enumerate(zip(windows, image_shape, strict=True), 1):
        length = window.before + size + window.after
        x = apply(ops.overlap_add, x, axis=axis, window=window.unpadded(), length=length)
    return x[:, *[slice(each.before, -each.after or None) for each in windows]]


def reach(x: Tensor, windows: Windows) -> list[int]:
    """Return the lengths that windows cover, if one starts for each place of `x`."""
    return [
        (n - 1) * each.stride + each.span for each, n in zip(windows, x.shape[1:-1], strict=True)
    ]


def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    geometry: Geometry,
    crops: Sequence[tuple[int, int]],
    extras: Sequence[int],
) -> Tensor:
    """The gradient of a convolution with no padding. `weight` is `(in, out / groups, *kernel)`."""
    y = apply(
        ops.convolution_input_gradient,
        x,
        moveaxis(weight, (0, 1), (-1, -2)),
        geometry=geometry,
        shape=(len(x), *reach(x, geometry.windows), weight.shape[1] * geometry.groups),
    )
    widths = [
        (-before, extra - after) for (before, after), extra in zip(crops, extras, strict=True)
    ]
    return resized(y, [(0, 0), *widths, (0, 0)])
