"""Pooling."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from pullback._graph import ops
from pullback._graph.ops import Window
from pullback._importing.values import ChannelsLast
from pullback._importing.windows import (
    Windows,
    averages,
    patches_added,
    places_of_peaks,
    rounded_up,
    sums,
)
from pullback._tensor.applying import apply
from pullback._tensor.creation import zeros
from pullback._tensor.tensor import Tensor
from pullback.onnx._import.rules.shape import pairs
from pullback.onnx._import.table import Image, Ints, imports

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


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
    windows = rounded_up(x, windows) if ceil_mode else windows
    peaks = ChannelsLast(apply(ops.max_pool, x, windows=windows))
    return [peaks] if outputs == 1 else [peaks, places_of_peaks(x, windows, storage_order)]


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
    return ChannelsLast(averages(x, asked, bool(ceil_mode), bool(count_include_pad)))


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
        sums(abs(x) ** p, rounded_up(x, windows) if ceil_mode else windows) ** (1 / p)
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
    windows = windows_over(zeros((1, *image_shape, 1)), block_shape, strides, dilations, pads, "")
    return ChannelsLast(patches_added(x, windows, image_shape))
