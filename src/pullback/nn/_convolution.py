"""Convolution layers."""

import math
from typing import ClassVar

from pullback._errors import ArgumentError, ShapeError
from pullback._graph import ops
from pullback._tensor.arguments import as_integer
from pullback._tensor.creation import as_tensor, promote
from pullback._tensor.tensor import Operand, Tensor, apply
from pullback.nn._deferred import Deferred, sized
from pullback.nn._module import Module
from pullback.nn._windows import Sizes, as_padding, for_each_axis, windows_over


class _Convolution(Module):
    rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int | None,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        self.out_channels = as_integer(out_channels, "out_channels", least=1)
        self.kernel_size = for_each_axis(kernel_size, self.rank, "kernel_size")
        self.stride = for_each_axis(stride, self.rank, "stride")
        self.padding = as_padding(padding, self.rank)
        self.dilation = for_each_axis(dilation, self.rank, "dilation")
        self.groups = as_integer(groups, "groups", least=1)
        self.weight: Tensor | Deferred = Deferred()
        self.bias: Tensor | Deferred | None = Deferred() if bias else None
        if in_channels is not None:
            self._size(as_integer(in_channels, "in_channels", least=1))

    @property
    def in_channels(self) -> int | None:
        return self.weight.shape[-2] * self.groups if isinstance(self.weight, Tensor) else None

    def __call__(self, x: Operand) -> Tensor:
        x, name = as_tensor(x), type(self).__name__
        windows = windows_over(x, name, self.kernel_size, self.stride, self.dilation, self.padding)
        if self.in_channels not in (None, x.shape[-1]):
            raise ShapeError(
                f"{name} expects {self.in_channels} channels on the last axis, but the input is "
                f"{x.shape}. Its weight is {self._size(0)[0].shape}.",
                hint="Images are channels-last here: use pb.moveaxis(x, 1, -1)."
                * (x.shape[1] == self.in_channels),
            )
        ops.window.window_counts(name, x.shape, windows)
        weight, bias = self._size(x.shape[-1])
        y = apply(ops.convolution, *promote(x, weight), geometry=ops.Geometry(windows, self.groups))
        return y if bias is None else y + bias

    def _size(self, channels: int) -> tuple[Tensor, Tensor | None]:
        if channels % self.groups or self.out_channels % self.groups:
            raise ArgumentError(
                f"{channels} input and {self.out_channels} output channels do not both divide "
                f"into {self.groups} groups."
            )
        shape = (*self.kernel_size, channels // self.groups, self.out_channels)
        fan_in = math.prod(shape[:-1])
        self.weight = sized(self.weight, shape, fan_in)
        self.bias = None if self.bias is None else sized(self.bias, shape[-1:], fan_in)
        return self.weight, self.bias

    def _settings(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, {self.kernel_size}, stride={self.stride}, "
            f"padding={self.padding!r}"
        )


class Conv2d(_Convolution):
    """Cross-correlation of `(batch, height, width, channels)` with a kernel, plus a bias.

    `weight` is `(*kernel_size, in_channels / groups, out_channels)`. `padding` is zeros on each
    side, "valid" or "same". With None for `in_channels`, the layer is sized by its first input.
    """

    rank = 2
