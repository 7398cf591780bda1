"""Products and convolutions. ONNX's weights are `(out, in / groups, *kernel)`."""

from pullback import linalg
from pullback._graph import ops
from pullback._graph.ops import Geometry
from pullback._importing.values import ChannelsLast
from pullback._importing.windows import reach, transposed_convolution
from pullback._tensor.applying import apply
from pullback._tensor.einsum import einsum
from pullback._tensor.shape import moveaxis
from pullback._tensor.tensor import Tensor
from pullback.onnx._import.rules.shape import pairs
from pullback.onnx._import.rules.window import AutoPad, split_padding, windows_over
from pullback.onnx._import.table import Image, Ints, imports


@imports("MatMul")
def _matmul(x: Tensor, y: Tensor) -> Tensor:
    return x @ y


@imports("Gemm")
def _gemm(
    x: Tensor,
    y: Tensor,
    bias: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = (x.mT if transA and x.ndim > 1 else x) @ (y.T if transB else y)
    total = product if alpha == 1 else alpha * product
    if bias is not None and beta:
        total = total + (bias if beta == 1 else beta * bias)
    return total.astype(x.dtype)


@imports("Einsum")
def _einsum(*operands: Tensor, equation: str) -> Tensor:
    return einsum(equation, *operands).astype(operands[0].dtype)


@imports("Det")
def _determinant(x: Tensor) -> Tensor:
    return linalg.det(x)


@imports("Conv")
def convolution(
    x: Image,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: AutoPad = "NOTSET",
) -> ChannelsLast:
    windows = windows_over(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    weight = moveaxis(weight, (0, 1), (-1, -2))
    y = apply(ops.convolution, x, weight, geometry=Geometry(windows, group))
    return ChannelsLast(y if bias is None else y + bias)


@imports("ConvTranspose")
def _transposed_convolution(
    x: Image,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: AutoPad = "NOTSET",
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
) -> ChannelsLast:
    windows = windows_over(x, weight.shape[2:], strides, dilations, None, "VALID")
    rank, lengths = len(windows), x.shape[1:-1]
    extras = output_padding or [0] * rank
    if output_shape is None and auto_pad.startswith("SAME"):
        output_shape = [n * window.stride for window, n in zip(windows, lengths, strict=True)]
    crops = pairs(pads or [0] * 2 * rank)
    if output_shape is not None:
        totals = zip(reach(x, windows), extras, output_shape[-rank:], strict=True)
        crops = [_crop(size + extra - wanted, auto_pad) for size, extra, wanted in totals]
    y = transposed_convolution(x, weight, Geometry(windows, group), crops, extras)
    return ChannelsLast(y if bias is None else y + bias)


def _crop(total: int, auto_pad: str) -> tuple[int, int]:
    return split_padding(total, auto_pad) if total > 0 else (0, total)
