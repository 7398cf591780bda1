"""Transposed convolutions: each input place adds a copy of the kernel into the output."""

from typing import TypeVar

from pullback._base.errors import ArgumentError, ShapeError
from pullback._graph import ops
from pullback._graph.ops import Geometry, Window
from pullback._graph.types import Array, Shape
from pullback._tensor.applying import apply
from pullback._tensor.creation import as_tensor, promote
from pullback._tensor.following import followed
from pullback._tensor.shape import permute_dims
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn._arguments import require_channels
from pullback.nn._convolution import KERNEL, ConvolutionBase
from pullback.nn._initialisers import Initialiser
from pullback.nn._layouts import TorchLayout, TorchTensor
from pullback.nn._padding import padded
from pullback.nn._windows import Sizes, for_each_axis, require_rank

Weight = TypeVar("Weight", Tensor, Array)


class TransposedConvolution(ConvolutionBase):
    def __init__(
        self,
        in_channels: int | None,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        *,
        weight_init: Initialiser | None = None,
        bias_init: Initialiser | None = None,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation, groups
        super().__init__(in_channels, out_channels, *geometry, bias, weight_init, bias_init)
        self.output_padding = for_each_axis(output_padding, self._rank, "output_padding", least=0)
        limits = map(max, self.stride, self.dilation)
        if any(extra >= limit for extra, limit in zip(self.output_padding, limits, strict=True)):
            raise ArgumentError(
                f"output_padding {output_padding} must be less than the stride or the dilation."
            )

    @followed
    def __call__(self, x: Operand) -> Tensor:
        x = as_tensor(x)
        require_rank(x, type(self).__name__, self._rank)
        require_channels(self, x, self.in_channels)
        cuts = [self._window(axis) for axis in range(self._rank)]
        # Where less than nothing is cut from the end, the places added there meet no input.
        windows = tuple(each._replace(after=max(0, each.after)) for each in cuts)
        sizes = [
            (length - 1) * each.stride + each.span - each.before - each.after
            for length, each in zip(x.shape[1:-1], windows, strict=True)
        ]
        if any(size < 1 for size in (*sizes, *x.shape[1:-1])):
            raise ShapeError(f"{self!r} leaves nothing of an input of {x.shape}.")
        weight, bias = self._size(x.shape[-1])
        y = apply(
            ops.convolution_input_gradient,
            *promote(x, _reversed(weight, self.groups)),
            geometry=Geometry(windows, self.groups),
            shape=(x.shape[0], *sizes, self.out_channels),
        )
        y = padded(y, [(0, max(0, -each.after)) for each in cuts])
        return y if bias is None else y + bias

    def _window(self, axis: int) -> Window:
        """The window of the convolution that this transposes. Its padding is what is cut off."""
        window = Window(self.kernel_size[axis], self.stride[axis], self.dilation[axis])
        if isinstance(self.padding, str):
            total = window.span - window.stride if self.padding == "same" else 0
        else:
            total = 2 * self.padding[axis]
        before = max(0, total) // 2
        return window._replace(before=before, after=total - before - self.output_padding[axis])

    def _fan_channels(self, in_channels: int) -> int:
        return self.out_channels  # As PyTorch counts them.

    def _torch_layout(self) -> list[TorchTensor]:
        layout = TorchLayout(
            lambda weight: _reversed(KERNEL.from_torch(weight), self.groups),
            lambda weight: KERNEL.to_torch(_reversed(weight, self.groups)),
        )
        return [TorchTensor("weight", ("weight",), layout)]


def _reversed(weight: Weight, groups: int) -> Weight:
    """`(*kernel, a / groups, b)` as `(*kernel, b / groups, a)`: each group's matrix transposed."""
    shape: Shape = weight.shape
    *kernel, rows, columns = shape
    split = weight.reshape((*kernel, rows, groups, columns // groups))
    axes = (*range(len(kernel)), -1, -2, -3)
    swapped = permute_dims(split, axes) if isinstance(split, Tensor) else split.transpose(axes)
    return swapped.reshape((*kernel, columns // groups, groups * rows))


class ConvTranspose1d(TransposedConvolution):
    """`ConvTranspose2d` for `(batch, length, channels)`."""

    _rank = 1


class ConvTranspose2d(TransposedConvolution):
    """The transpose of a `Conv2d`, on `(batch, height, width, channels)`.

    A length `n` becomes `(n - 1) * stride + dilation * (kernel_size - 1) + 1 - 2 * padding +
    output_padding`, and "same" makes it `n * stride`. `weight` is `(*kernel_size, in_channels /
    groups, out_channels)`.
    """

    _rank = 2


class ConvTranspose3d(TransposedConvolution):
    """`ConvTranspose2d` for `(batch, depth, height, width, channels)`."""

    _rank = 3
