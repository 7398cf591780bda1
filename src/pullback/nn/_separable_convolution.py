"""Convolutions that filter each channel by itself."""

from typing import ClassVar

from pullback._tensor.arguments import as_integer
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn._convolution import Conv1d, Conv2d, Conv3d, Convolution
from pullback.nn._deferred import Deferred
from pullback.nn._initialisers import Initialiser
from pullback.nn._module import Module
from pullback.nn._windows import Sizes


class Depthwise(Convolution):
    def __init__(
        self,
        in_channels: int | None,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        multiplier: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        weight_init: Initialiser | None = None,
        bias_init: Initialiser | None = None,
    ) -> None:
        self.multiplier = as_integer(multiplier, "multiplier", least=1)
        super().__init__(None, 1, kernel_size, stride, padding, dilation, 1, False, padding_mode)
        self.weight = Deferred((*self.kernel_size, 1, None), weight_init)
        self.bias = Deferred((None,), bias_init) if bias else None
        if in_channels is not None:
            self._size(as_integer(in_channels, "in_channels", least=1))

    @property
    def in_channels(self) -> int | None:
        return self.weight.shape[-1] // self.multiplier if isinstance(self.weight, Tensor) else None

    def _size(self, channels: int) -> tuple[Tensor, Tensor | None]:
        sizes = max(1, channels), channels * self.multiplier
        if sizes != (vars(self).get("groups"), vars(self).get("out_channels")):
            self.groups, self.out_channels = sizes
        return super()._size(channels)


class DepthwiseConv1d(Depthwise):
    """`DepthwiseConv2d` for `(batch, length, channels)`."""

    _rank = 1


class DepthwiseConv2d(Depthwise):
    """A `Conv2d` with a group for each input channel, and `multiplier` outputs in each group."""

    _rank = 2


class DepthwiseConv3d(Depthwise):
    """`DepthwiseConv2d` for `(batch, depth, height, width, channels)`."""

    _rank = 3


class _Separable(Module):
    _parts: ClassVar[tuple[type[Depthwise], type[Convolution]]]

    def __init__(
        self,
        in_channels: int | None,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        multiplier: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
    ) -> None:
        depthwise, pointwise = self._parts
        self.depthwise = depthwise(
            in_channels, kernel_size, stride, padding, dilation, multiplier, False, padding_mode
        )
        self.pointwise = pointwise(
            in_channels and in_channels * multiplier, out_channels, 1, bias=bias
        )

    def __call__(self, x: Operand) -> Tensor:
        return self.pointwise(self.depthwise(x))


class SeparableConv1d(_Separable):
    """`SeparableConv2d` for `(batch, length, channels)`."""

    _parts = DepthwiseConv1d, Conv1d


class SeparableConv2d(_Separable):
    """A `depthwise` convolution with no bias, and then a `pointwise` one with a kernel of 1."""

    _parts = DepthwiseConv2d, Conv2d


class SeparableConv3d(_Separable):
    """`SeparableConv2d` for `(batch, depth, height, width, channels)`."""

    _parts = DepthwiseConv3d, Conv3d
