"""Activation functions."""

from pullback._graph import ops
from pullback._tensor.arguments import as_axis
from pullback._tensor.creation import as_float, as_tensor, constant
from pullback._tensor.elementwise import where
from pullback._tensor.tensor import Operand, Tensor, apply


def relu(x: Operand) -> Tensor:
    """`max(x, 0)`, with a slope of zero at zero."""
    x = as_tensor(x)
    zero = constant(0, x.dtype)
    return where(x <= zero, zero, x)


def softmax(x: Operand, axis: int = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along an axis, without overflow."""
    x = as_float(x)
    return apply(ops.softmax, x, axis=as_axis(axis, x.shape))


def log_softmax(x: Operand, axis: int = -1) -> Tensor:
    """`x - log(sum(exp(x)))` along an axis, without overflow."""
    x = as_float(x)
    return apply(ops.log_softmax, x, axis=as_axis(axis, x.shape))
