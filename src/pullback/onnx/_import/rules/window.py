"""Pooling."""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

from pullback._graph import ops
from pullback._graph.ops import Window
from pullback._graph.types import Shape, extremes
from pullback._tensor.applying import apply
from pullback._tensor.creation import arange, ones, zeros
from pullback._tensor.indexing import take_along_axis
from pullback._tensor.shape import moveaxis, permute_dims
from pullback._tensor.tensor import Tensor
from pullback.onnx._import.rules.shape import pairs, resized
from pullback.onnx._import.table import ChannelsLast, Image, Ints, imports

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Windows: TypeAlias = tuple[Window, ...]


def windows_over(
    x: Tensor,
    kernel: Sequence[int],
    strides: Ints | None,
    dilations: Ints | None,
    pads: Ints | None,
    auto_pad: str,
) -> Windows:
    plain = [1] * len(kernel)
    margins = pairs(pads or [0] * 2 * len(kernel))
    windows = []
    for length, margin, *sizes in zip(
        x.shape[1:-1], margins, kernel, strides or plain, dilations or plain, strict=True
    ):
        window = Window(*sizes)
        if auto_pad.startswith("SAME"):
            reach = (length - 1) // window.stride * window.stride + window.span
            margin = split_padding(max(0, reach - length), auto_pad)
        windows.append(window._replace(before=margin[0], after=margin[1]))
    return tuple(windows)


def split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def _rounded_up(x: Tensor, windows: Windows) -> Windows:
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


@imports("MaxPool")
def _max_pool(
    x: Image,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
    outputs: int,
) -> list[ChannelsLast]:
    windows = windows_over(x, kernel_shape, strides, dilations, pads, auto_pad)
    windows = _rounded_up(x, windows) if ceil_mode else windows
    peaks = ChannelsLast(apply(ops.max_pool, x, windows=windows))
    return [peaks] if outputs == 1 else [peaks, _places_of_peaks(x, windows, storage_order)]


def _places_of_peaks(x: Tensor, windows: Windows, is_column_major: int) -> ChannelsLast:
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


# With all three, ONNX's reference and onnxruntime divide by different counts.
_DISPUTED = {"ceil_mode": bool, "count_include_pad": bool, "dilations": lambda x: set(x) != {1}}


@imports("AveragePool", not_together=_DISPUTED)
def _average_pool(
    x: Image,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> ChannelsLast:
    asked = windows_over(x, kernel_shape, strides, dilations, pads, auto_pad)
    windows = _rounded_up(x, asked) if ceil_mode else asked
    counted, beyond = ones((1, *x.shape[1:-1], 1), dtype=x.dtype), windows
    if count_include_pad:  # What rounding up adds never counts.
        counted = _padded(counted, asked, 1)
        beyond = tuple(
            ours._replace(before=0, after=ours.after - theirs.after)
            for ours, theirs in zip(windows, asked, strict=True)
        )
    return ChannelsLast(sums(x, windows) / sums(counted, beyond))


@imports("LpPool", since=2)
def _length_pool(
    x: Image,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    p: int = 2,
) -> ChannelsLast:
    windows = windows_over(x, kernel_shape, strides, dilations, pads, auto_pad)
    return ChannelsLast(
        sums(abs(x) ** p, _rounded_up(x, windows) if ceil_mode else windows) ** (1 / p)
    )


@imports("Col2Im")
def _add_up_patches(
    x: Tensor,
    image_shape: Ints,
    block_shape: Ints,
    *,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
) -> ChannelsLast:
    rank, channels = len(image_shape), x.shape[1] // math.prod(block_shape)
    windows = windows_over(zeros((1, *image_shape, 1)), block_shape, strides, dilations, pads, "")
    x = x.reshape(len(x), channels, *block_shape, *map(Window.count, windows, image_shape))
    x = permute_dims(x, (0, *[2 + n + side for n in range(rank) for side in (rank, 0)], 1))
    for axis, (window, size) in enumerate(zip(windows, image_shape, strict=True), 1):
        length = window.before + size + window.after
        x = apply(ops.overlap_add, x, axis=axis, window=window.unpadded(), length=length)
    return ChannelsLast(x[:, *[slice(each.before, -each.after or None) for each in windows]])
