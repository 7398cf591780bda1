"""Pooling, patches and resampling."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback._graph import ops
from pullback._graph.ops import Window
from pullback._graph.types import float32
from pullback._importing import windows as sliding
from pullback._importing.sampling import interpolated, taken
from pullback._importing.values import ChannelsLast, Value, image_of, tensor_of
from pullback._pytorch.table import Function, Ints, converts
from pullback._tensor.applying import apply
from pullback._tensor.arguments import as_axis
from pullback._tensor.creation import arange
from pullback._tensor.indexing import take_along_axis
from pullback._tensor.patterns import repeat
from pullback._tensor.shape import broadcast_to, moveaxis, permute_dims, reshape, squeeze
from pullback._tensor.tensor import Tensor
from pullback.nn import _adaptive_pooling as adaptive
from pullback.nn import grid_sample


def on_images(
    names: str, rank: int | None = None, **options: Any
) -> Callable[[Function], Function]:
    """Register a rule whose first operand and results have their channels last.

    If the `rank` of their space is known, PyTorch's may have no batch axis.
    """

    def register(function: Function) -> Function:
        @converts(names, "values", **options)
        def rule(x: Value, *args: Any, **kwargs: Any) -> Any:
            is_single = len(x.shape) - 1 == rank
            others = [tensor_of(each) if hasattr(each, "dtype") else each for each in args]
            result = function(image_of(tensor_of(x)[None] if is_single else x), *others, **kwargs)
            images = list(map(ChannelsLast, result if isinstance(result, list) else [result]))
            values = [tensor_of(each)[0] if is_single else each for each in images]
            return values if isinstance(result, list) else values[0]

        return function

    return register


def each_axis(sizes: Any, rank: int) -> Ints:
    given = [sizes] if isinstance(sizes, int) else list(sizes)
    return given * (rank // len(given))


def windows_of(rank: int, size: Any, stride: Any, padding: Any, dilation: Any) -> sliding.Windows:
    """With no stride, the windows lie side by side."""
    windows = list(map(Window, *(each_axis(x, rank) for x in (size, stride or size, dilation))))
    if isinstance(padding, str):
        totals = [(window.span - 1) * (padding == "same") for window in windows]
    else:
        totals = [2 * width for width in each_axis(padding, rank)]
    return tuple(
        window._replace(before=total // 2, after=total - total // 2)
        for window, total in zip(windows, totals, strict=True)
    )


def _peaks_and_places(
    x: Tensor,
    kernel_size: Ints,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    *,
    with_places: bool = True,
) -> Any:
    windows = windows_of(x.ndim - 2, kernel_size, stride, padding, dilation)
    windows = sliding.rounded_up(x, windows) if ceil_mode else windows
    peaks = apply(ops.max_pool, x, windows=windows)
    if not with_places:
        return peaks
    return [peaks, sliding.places_of_peaks(x, windows, 0).tensor % math.prod(x.shape[1:-1])]


def _average_pool(
    x: Tensor,
    kernel_size: Ints,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    windows = windows_of(x.ndim - 2, kernel_size, stride, padding, 1)
    if divisor_override is None:
        return sliding.averages(x, windows, ceil_mode, count_include_pad)
    return (
        sliding.sums(x, sliding.rounded_up(x, windows) if ceil_mode else windows) / divisor_override
    )


def _adaptive_average(x: Tensor, output_size: Ints) -> Tensor:
    y: Tensor = getattr(adaptive, f"AdaptiveAvgPool{x.ndim - 2}d")(output_size)(x)
    return y


def _adaptive_max(x: Tensor, output_size: Ints) -> list[Tensor]:
    places = broadcast_to(reshape(arange(math.prod(x.shape[1:-1])), (*x.shape[1:-1], 1)), x.shape)
    # From the last axis, so that the first of equal peaks is the first in memory.
    for axis, count in reversed(list(enumerate(each_axis(output_size, x.ndim - 2), 1))):
        bins = [adaptive._in_bins(each, axis, count)[0] for each in (x, places)]
        first = bins[0].argmax(axis + 1, keepdims=True)
        x, places = (squeeze(take_along_axis(b, first, axis=axis + 1), axis + 1) for b in bins)
    return [x, places]


for _rank in (1, 2, 3):
    on_images(f"max_pool{_rank}d", _rank)(functools.partial(_peaks_and_places, with_places=False))
    on_images(f"max_pool{_rank}d_with_indices", _rank)(_peaks_and_places)
    on_images(f"avg_pool{_rank}d", _rank)(_average_pool)
    on_images(f"adaptive_avg_pool{_rank}d", _rank)(_adaptive_average)
    on_images(f"adaptive_max_pool{_rank}d", _rank)(_adaptive_max)


for _rank in (2, 3):
    on_images(f"_adaptive_avg_pool{_rank}d", _rank)(_adaptive_average)


@converts("unfold unfold_copy")
def _unfold(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    axis = as_axis(dimension, x.shape)
    return moveaxis(apply(ops.windows, x, axis=axis, window=Window(size, step)), axis + 1, -1)


@on_images("im2col", 2)
def _patches(x: Tensor, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Tensor:
    y = sliding.patches(x, windows_of(2, kernel_size, stride, padding, dilation))[0]
    y = permute_dims(y, (0, 1, 3, 5, 2, 4))
    return reshape(y, (y.shape[0], math.prod(y.shape[1:3]), math.prod(y.shape[3:])))


@on_images("col2im", 1)
def _patches_added(
    x: Tensor, output_size: Ints, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints
) -> Tensor:
    windows = windows_of(2, kernel_size, stride, padding, dilation)
    return sliding.patches_added(x.mT, windows, output_size)


@on_images("grid_sampler grid_sampler_2d grid_sampler_3d")
def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return grid_sample(x, grid, modes[mode], paddings[padding], align_corners)


def _axes(x: Tensor, sizes: Ints | None, factors: list[float] | None) -> Any:
    """Yield each axis that changes, its new length, and the distance between its outputs."""
    for axis, length in enumerate(x.shape[1:-1], 1):
        factor = factors[axis - 1] if factors else None
        count = sizes[axis - 1] if sizes else int(length * (factor or 1))
        if count != length:
            yield axis, count, 1 / factor if factor else length / count


def _nearest(shift: float, x: Tensor, sizes: Ints | None, factors: list[float] | None) -> Tensor:
    for axis, count, step in _axes(x, sizes, factors):
        if count % (length := x.shape[axis]) == 0 and step == length / count:
            x = repeat(x, count // length, axis=axis)
        else:  # PyTorch rounds these to 32 bits.
            x = taken(x, np.floor((np.arange(count, dtype=float32) + shift) * step), axis)
    return x


def _smooth(
    cubic: float | None,
    antialias: bool,
    x: Tensor,
    sizes: Ints | None,
    align_corners: bool,
    factors: list[float] | None,
) -> Tensor:
    for axis, count, step in _axes(x, sizes, factors):
        if align_corners:
            step = (x.shape[axis] - 1) / (count - 1) if count > 1 else 0
        shift = 0.5 * (antialias or not align_corners)
        stretch = 1 / max(step, 1) if antialias else 1
        places = (np.arange(count) + shift) * step - shift
        x = interpolated(x, places, axis, stretch, cubic, antialias)
    return x


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    on_images(f"upsample_nearest{_rank}d.vec")(functools.partial(_nearest, 0))
    on_images(f"_upsample_nearest_exact{_rank}d.vec")(functools.partial(_nearest, 0.5))
    on_images(f"upsample_{_linear}{_rank}d.vec")(functools.partial(_smooth, None, False))
on_images("upsample_bicubic2d.vec")(functools.partial(_smooth, -0.75, False))
on_images("_upsample_bilinear2d_aa.vec")(functools.partial(_smooth, None, True))
on_images("_upsample_bicubic2d_aa.vec")(functools.partial(_smooth, -0.5, True))
