"""Linear quantization to 8, 16 and 32 bits."""

from pullback._graph.types import Dtype, float32, float64, int32, uint8
from pullback._importing.indexing import sliced
from pullback._importing.values import ChannelsLast
from pullback._tensor import elementwise
from pullback._tensor.arguments import as_axis
from pullback._tensor.creation import constant
from pullback._tensor.patterns import repeat
from pullback._tensor.tensor import Tensor
from pullback.onnx._import.rules.contraction import convolution
from pullback.onnx._import.rules.window import AutoPad
from pullback.onnx._import.table import Image, Ints, Statistic, imports


def _spread(setting: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Make a scale or zero point of the whole tensor, of an axis or of blocks broadcast with it."""
    if block_size:
        return sliced(repeat(setting, block_size, axis=axis), [axis], [slice(x.shape[axis])])
    if setting.size == 1:
        return setting.reshape(())
    return setting.reshape(-1, *[1] * (x.ndim - 1 - as_axis(axis, x.shape)))


@imports("QuantizeLinear")
def _quantize(
    x: Tensor,
    scale: Statistic,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Dtype | None = None,
    precision: Dtype | None = None,
    saturate: int = 1,
) -> Tensor:
    dtype = scale.dtype if precision is None else precision
    steps = x.astype(dtype) / _spread(scale, x, axis, block_size).astype(dtype)
    if zero is None:
        return _stepped(steps, constant(0, uint8 if output_dtype is None else output_dtype))
    return _stepped(steps, _spread(zero, x, axis, block_size))


@imports("DequantizeLinear")
def _dequantize(
    x: Tensor,
    scale: Statistic,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Dtype | None = None,
) -> Tensor:
    steps = _centred(x, None if zero is None else _spread(zero, x, axis, block_size))
    y = steps.astype(float32) * _spread(scale, x, axis, block_size)
    return y.astype(scale.dtype if output_dtype is None else output_dtype)


@imports("MatMulInteger")
def _integer_product(
    x: Tensor, y: Tensor, x_zero: Tensor | None = None, y_zero: Tensor | None = None
) -> Tensor:
    return _centred(x, None if x_zero is None else _by_rows(x_zero)) @ _centred(y, y_zero)


@imports("QLinearMatMul")
def _quantized_product(
    x: Tensor,
    x_scale: Statistic,
    x_zero: Tensor,
    y: Tensor,
    y_scale: Statistic,
    y_zero: Tensor,
    scale: Statistic,
    zero: Tensor,
) -> Tensor:
    factor = _by_rows(x_scale).astype(float32) * y_scale / _by_rows(scale)
    return _stepped(_integer_product(x, y, x_zero, y_zero) * factor, _by_rows(zero))


@imports("ConvInteger")
def _integer_convolution(
    x: Image,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: AutoPad = "NOTSET",
) -> ChannelsLast:
    """Our convolutions take floats, and float64 holds these sums exactly."""
    weight_zero = None if weight_zero is None else _spread(weight_zero, weight, 0, 0)
    operands = _centred(x, x_zero), _centred(weight, weight_zero)
    image, weight = (each.astype(float64) for each in operands)
    sums = convolution(
        image,
        weight,
        group=group,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
    )
    return ChannelsLast(sums.tensor.astype(int32))


def _by_rows(setting: Tensor) -> Tensor:
    return setting[:, None] if setting.ndim == 1 else setting


def _stepped(steps: Tensor, zero: Tensor) -> Tensor:
    return (elementwise.round(steps).astype(float32) + zero).astype(zero.dtype)


def _centred(x: Tensor, zero: Tensor | None) -> Tensor:
    return x.astype(int32) if zero is None else x.astype(int32) - zero.astype(int32)
