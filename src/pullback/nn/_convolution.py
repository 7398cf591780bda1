"""Convolution layers, on `(batch, *space, channels)`."""

import math
from typing import ClassVar

from pullback._base.errors import ArgumentError
from pullback._graph import ops
from pullback._graph.types import Array
from pullback._tensor.applying import apply
from pullback._tensor.arguments import as_integer
from pullback._tensor.creation import as_tensor, promote
from pullback._tensor.following import followed
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn._arguments import as_choice, require_channels
from pullback.nn._deferred import Deferred, sized
from pullback.nn._initialisers import Initialiser
from pullback.nn._layouts import TorchLayout, TorchTensor
from pullback.nn._module import Module
from pullback.nn._padding import PADDING_MODES, padded
from pullback.nn._windows import Sizes, as_padding, for_each_axis, windows_over


class ConvolutionBase(Module):
    """What plain and transposed convolutions share: their settings, weight and bias."""

    _rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int | None,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes,
        padding: Sizes | str,
        dilation: Sizes,
        groups: int,
        bias: bool,
        weight_init: Initialiser | None,
        bias_init: Initialiser | None,
    ) -> None:
        self.out_channels = as_integer(out_channels, "out_channels", least=1)
        self.kernel_size = for_each_axis(kernel_size, self._rank, "kernel_size")
        self.stride = for_each_axis(stride, self._rank, "stride")
        self.padding = as_padding(padding, self._rank)
        self.dilation = for_each_axis(dilation, self._rank, "dilation")
        self.groups = as_integer(groups, "groups", least=1)
        self._require_groups(self.out_channels, "output")
        shape = (*self.kernel_size, None, self.out_channels)
        self.weight: Tensor | Deferred = Deferred(shape, weight_init)
        self.bias: Tensor | Deferred | None = Deferred(shape[-1:], bias_init) if bias else None
        if in_channels is not None:
            self._size(as_integer(in_channels, "in_channels", least=1))

    @property
    def in_channels(self) -> int | None:
        return self.weight.shape[-2] * self.groups if isinstance(self.weight, Tensor) else None

    def _size(self, channels: int) -> tuple[Tensor, Tensor | None]:
        self._require_groups(channels, "input")
        shape = (*self.kernel_size, channels // self.groups, self.out_channels)
        fan_in = math.prod(self.kernel_size) * self._fan_channels(channels) // self.groups
        if isinstance(self.weight, Deferred):
            self.weight = sized(self.weight, shape, fan_in)
        if isinstance(self.bias, Deferred):
            self.bias = sized(self.bias, shape[-1:], fan_in)
        return self.weight, self.bias

    def _fan_channels(self, in_channels: int) -> int:
        return in_channels

    def _require_groups(self, channels: int, side: str) -> None:
        if channels % self.groups:
            raise ArgumentError(
                f"{channels} {side} channels do not divide into {self.groups} groups."
            )


def _from_torch(weight: Array) -> Array:
    return weight.transpose(*range(2, weight.ndim), 1, 0)


def _to_torch(weight: Array) -> Array:
    return weight.transpose(-1, -2, *range(weight.ndim - 2))


KERNEL = TorchLayout(_from_torch, _to_torch)


class Convolution(ConvolutionBase):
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
        padding_mode: str = "zeros",
        *,
        weight_init: Initialiser | None = None,
        bias_init: Initialiser | None = None,
    ) -> None:
        self.padding_mode = as_choice(padding_mode, "padding_mode", ["zeros", *PADDING_MODES])
        geometry = kernel_size, stride, padding, dilation, groups
        super().__init__(in_channels, out_channels, *geometry, bias, weight_init, bias_init)

    @followed
    def __call__(self, x: Operand) -> Tensor:
        x, name = as_tensor(x), type(self).__name__
        windows = windows_over(x, name, self.kernel_size, self.stride, self.dilation, self.padding)
        require_channels(self, x, self.in_channels)
        ops.window.window_counts(name, x.shape, windows)
        if self.padding_mode != "zeros":
            x = padded(x, [(each.before, each.after) for each in windows], self.padding_mode)
            windows = tuple(window.unpadded() for window in windows)
        weight, bias = self._size(x.shape[-1])
        geometry = ops.Geometry(windows, self.groups)
        y = apply(ops.convolution, *promote(x, weight), geometry=geometry)
        return y if bias is None else y + bias

    def _torch_layout(self) -> list[TorchTensor]:
        return [TorchTensor("weight", ("weight",), KERNEL)]


class Conv1d(Convolution):
    """`Conv2d` for `(batch, length, channels)`."""

    _rank = 1


class Conv2d(Convolution):
    """Cross-correlation of `(batch, height, width, channels)` with a kernel, plus a bias.

    `weight` is `(*kernel_size, in_channels / groups, out_channels)`. `padding` is a width for each
    side, "valid" or "same", and `padding_mode` is "zeros", "reflect", "replicate" or "circular".
    With None for `in_channels`, the layer is sized by its first input.
    """

    _rank = 2


class Conv3d(Convolution):
    """`Conv2d` for `(batch, depth, height, width, channels)`."""

    _rank = 3
