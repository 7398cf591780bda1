"""Pooling layers."""

from typing import ClassVar

from pullback._errors import ArgumentError
from pullback._graph import ops
from pullback._tensor.creation import as_tensor
from pullback._tensor.tensor import Operand, Tensor, apply
from pullback.nn._arguments import require_axes
from pullback.nn._module import Module
from pullback.nn._windows import Sizes, as_padding, for_each_axis, windows_over


class _MaxPool(Module):
    rank: ClassVar[int]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
    ) -> None:
        self.kernel_size = for_each_axis(kernel_size, self.rank, "kernel_size")
        self.stride = for_each_axis(kernel_size if stride is None else stride, self.rank, "stride")
        self.padding = as_padding(padding, self.rank)
        self.dilation = for_each_axis(dilation, self.rank, "dilation")
        if not isinstance(self.padding, str) and any(
            2 * each > size for each, size in zip(self.padding, self.kernel_size, strict=True)
        ):
            raise ArgumentError(f"padding {padding} is more than half of the window {kernel_size}.")

    def __call__(self, x: Operand) -> Tensor:
        x, name = as_tensor(x), type(self).__name__
        windows = windows_over(x, name, self.kernel_size, self.stride, self.dilation, self.padding)
        return apply(ops.max_pool, x, windows=windows)

    def _settings(self) -> str:
        return f"{self.kernel_size}, stride={self.stride}, padding={self.padding!r}"


class MaxPool2d(_MaxPool):
    """The greatest element of each window of `(batch, height, width, channels)`.

    `stride` is the window's size unless given. Of equal elements, the first takes the gradient.
    """

    rank = 2


class GlobalAvgPool(Module):
    """The mean over all of space: `(batch, *space, channels)` becomes `(batch, channels)`."""

    def __call__(self, x: Operand) -> Tensor:
        x = as_tensor(x)
        require_axes(self, x, 3)
        return x.mean(range(1, x.ndim - 1))
