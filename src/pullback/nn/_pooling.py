"""Pooling by a sliding window, on `(batch, *space, channels)`."""

from typing import Any, ClassVar

import numpy as np

from pullback._base.errors import ArgumentError
from pullback._graph import ops
from pullback._graph.ops import Window
from pullback._graph.sizes import larger, same, smaller
from pullback._graph.types import Shape
from pullback._tensor.applying import apply
from pullback._tensor.creation import as_float, as_tensor, asarray, constant
from pullback._tensor.following import followed
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn._module import Module
from pullback.nn._padding import padded
from pullback.nn._windows import Sizes, as_padding, for_each_axis, table_functions, windows_over


class Pool(Module):
    _rank: ClassVar[int]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size = for_each_axis(kernel_size, self._rank, "kernel_size")
        self.stride = for_each_axis(kernel_size if stride is None else stride, self._rank, "stride")
        self.padding = as_padding(padding, self._rank)
        self.dilation = for_each_axis(dilation, self._rank, "dilation")
        self.ceil_mode = ceil_mode
        if not isinstance(self.padding, str) and any(
            2 * each > size for each, size in zip(self.padding, self.kernel_size, strict=True)
        ):
            raise ArgumentError(f"padding {padding} is more than half of the window {kernel_size}.")

    def _windows(self, x: Tensor) -> tuple[tuple[Window, ...], tuple[Window, ...]]:
        """Return the windows as they are padded, and with what `ceil_mode` adds at their ends."""
        name = type(self).__name__
        plain = windows_over(x, name, self.kernel_size, self.stride, self.dilation, self.padding)
        whole = tuple(map(_rounded_up, plain, x.shape[1:-1])) if self.ceil_mode else plain
        ops.window.window_counts(name, x.shape, whole)
        return plain, whole


def _rounded_up(window: Window, length: int) -> Window:
    """Make room for one more window, if some elements are left over and it starts among them."""
    short = (window.span - window.before - length - window.after) % window.stride
    start = (window.count(length + short) - 1) * window.stride
    is_among = smaller(1, larger(0, window.before + length - start))
    return window._replace(after=window.after + short * is_among)


class _MaxPool(Pool):
    @followed
    def __call__(self, x: Operand) -> Tensor:
        x = as_tensor(x)
        return apply(ops.max_pool, x, windows=self._windows(x)[1])


class _AvgPool(Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes | str = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode=ceil_mode)
        self.count_include_pad = count_include_pad

    @followed
    def __call__(self, x: Operand) -> Tensor:
        x = as_float(x)
        plain, whole = self._windows(x)
        counts = self._counts(plain, whole, x.shape[1:-1])
        x = padded(x, [(window.before, window.after) for window in whole])
        for number, window in enumerate(whole):
            x = apply(ops.windows, x, axis=1 + 2 * number, window=window.unpadded())
        totals = x.sum(range(2, x.ndim - 1, 2))
        if not isinstance(counts, Tensor) and counts.min() == counts.max():
            return totals / constant(counts.max(), x.dtype)
        return totals / asarray(counts[..., None], dtype=x.dtype)

    def _counts(self, plain: tuple[Window, ...], whole: tuple[Window, ...], lengths: Shape) -> Any:
        """Return how many elements each window averages."""
        if same(whole, plain if self.count_include_pad else tuple(map(Window.unpadded, plain))):
            return np.prod(self.kernel_size)
        xp, counts = table_functions(*lengths), np.ones((), int)
        for window, longer, length in zip(plain, whole, lengths, strict=True):
            starts = xp.arange(longer.count(length)) * window.stride - window.before
            limits = (
                (-window.before, length + window.after) if self.count_include_pad else (0, length)
            )
            counts = counts[..., None] * (
                xp.clip(starts + window.size, *limits) - xp.clip(starts, *limits)
            )
        return counts


class MaxPool1d(_MaxPool):
    """`MaxPool2d` for `(batch, length, channels)`."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """The greatest element of each window of `(batch, height, width, channels)`.

    `stride` is the window's size unless given. With `ceil_mode`, a last window may overhang. Of
    equal elements, the first takes the gradient.
    """

    _rank = 2


class MaxPool3d(_MaxPool):
    """`MaxPool2d` for `(batch, depth, height, width, channels)`."""

    _rank = 3


class AvgPool1d(_AvgPool):
    """`AvgPool2d` for `(batch, length, channels)`."""

    _rank = 1


class AvgPool2d(_AvgPool):
    """The mean of each window of `(batch, height, width, channels)`.

    `stride` is the window's size unless given. Padding counts as zeros if `count_include_pad`.
    With `ceil_mode`, a last window may overhang, and the overhang never counts.
    """

    _rank = 2


class AvgPool3d(_AvgPool):
    """`AvgPool2d` for `(batch, depth, height, width, channels)`."""

    _rank = 3
