"""Linear quantization to 8, 16 and 32 bits."""

from pullback._graph.types import Dtype, float32, int32, uint8
from pullback._tensor import elementwise
from pullback._tensor.arguments import as_axis
from pullback._tensor.patterns import repeat
from pullback._tensor.tensor import Tensor
from pullback.onnx._import.rules.shape import sliced
from pullback.onnx._import.table import Statistic, imports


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
    steps = elementwise.round(steps).astype(float32)
    if zero is None:
        return steps.astype(uint8 if output_dtype is None else output_dtype)
    return (steps + _spread(zero, x, axis, block_size)).astype(zero.dtype)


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
    if x_zero is not None and x_zero.ndim == 1:  # One for each row.
        x_zero = x_zero[:, None]
    return _centred(x, x_zero) @ _centred(y, y_zero)


def _centred(x: Tensor, zero: Tensor | None) -> Tensor:
    return x.astype(int32) if zero is None else x.astype(int32) - zero.astype(int32)
