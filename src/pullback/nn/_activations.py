"""Activation functions. At a kink, each takes the slope that PyTorch's does."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

from pullback._base.errors import ShapeError
from pullback._graph import ops
from pullback._graph.ops import composite
from pullback._runtime.context import context
from pullback._tensor.applying import apply
from pullback._tensor.arguments import as_axes, as_axis
from pullback._tensor.creation import as_float, as_tensor, constant
from pullback._tensor.elementwise import exp, expm1, isfinite, log, tanh, where
from pullback._tensor.following import followed
from pullback._tensor.reduction import max as max_of
from pullback._tensor.shape import squeeze
from pullback._tensor.tensor import Axes, Operand, Tensor
from pullback.nn._arguments import as_choice, as_number

Function = TypeVar("Function", bound=Callable[..., Tensor])

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _with_constants(function: Function) -> Function:
    """Make a formula's numbers part of the program, where they would be inputs to it."""

    @functools.wraps(function)
    def formula(*args: Any, **kwargs: Any) -> Tensor:
        with context.changed(numbers_are_constants=True):
            return function(*args, **kwargs)

    return cast(Function, formula)


def _factor(value: float | Tensor, name: str) -> float | Tensor:
    return value if isinstance(value, Tensor) else as_number(value, name)


@followed
def relu(x: Operand) -> Tensor:
    """`max(x, 0)`, with a slope of zero at zero."""
    x = as_tensor(x)
    zero = constant(0, x.dtype)
    return where(x <= zero, zero, x)


@followed
def relu6(x: Operand) -> Tensor:
    """`min(max(x, 0), 6)`."""
    x = relu(x)
    six = constant(6, x.dtype)
    return where(x >= six, six, x)


@followed
def leaky_relu(x: Operand, negative_slope: float = 0.01) -> Tensor:
    """`x` above zero, and `negative_slope * x` below."""
    x = as_float(x)
    return where(x > constant(0, x.dtype), x, x * _factor(negative_slope, "negative_slope"))


@followed
def elu(x: Operand, alpha: float = 1.0) -> Tensor:
    """`x` above zero, and `alpha * (exp(x) - 1)` below."""
    x = as_float(x)
    return where(x > constant(0, x.dtype), x, expm1(x) * _factor(alpha, "alpha"))


@followed
@_with_constants
def selu(x: Operand) -> Tensor:
    """The scaled `elu` that keeps a mean of zero and a variance of one."""
    return SELU_SCALE * elu(x, SELU_ALPHA)


@followed
def gelu(x: Operand, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`x * P(N < x)` for a standard normal `N`. With "tanh", it uses GPT-2's approximation."""
    is_estimate = as_choice(approximate, "approximate", ("none", "tanh")) == "tanh"
    return apply(composite.gelu, as_float(x), approximate=is_estimate)


@followed
def sigmoid(x: Operand) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return apply(composite.sigmoid, as_float(x))


@followed
def silu(x: Operand) -> Tensor:
    """`x * sigmoid(x)`, also called swish."""
    x = as_float(x)
    return x * sigmoid(x)


@followed
def softplus(x: Operand) -> Tensor:
    """`log(1 + exp(x))`, without overflow."""
    return apply(composite.softplus, as_float(x))


@followed
def log_sigmoid(x: Operand) -> Tensor:
    """`log(sigmoid(x))`, without overflow."""
    return -softplus(-as_float(x))


@followed
def mish(x: Operand) -> Tensor:
    """`x * tanh(softplus(x))`."""
    x = as_float(x)
    return x * tanh(softplus(x))


@followed
@_with_constants
def hardsigmoid(x: Operand) -> Tensor:
    """`relu6(x + 3) / 6`."""
    return relu6(as_float(x) + 3) / 6


@followed
def hardswish(x: Operand) -> Tensor:
    """`x * hardsigmoid(x)`."""
    x = as_float(x)
    return x * hardsigmoid(x)


@followed
def glu(x: Operand, axis: int = -1) -> Tensor:
    """The first half of an axis, times the sigmoid of the second."""
    x = as_float(x)
    axis = as_axis(axis, x.shape)
    half, odd = divmod(x.shape[axis], 2)
    if odd:
        raise ShapeError(f"glu cannot halve axis {axis} of {x.shape}.")
    before = (slice(None),) * axis
    return x[(*before, slice(half))] * sigmoid(x[(*before, slice(half, None))])


@followed
def softmax(x: Operand, axis: int = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along an axis, without overflow."""
    x = as_float(x)
    return apply(ops.softmax, x, axis=as_axis(axis, x.shape))


@followed
def log_softmax(x: Operand, axis: int = -1) -> Tensor:
    """`x - log(sum(exp(x)))` along an axis, without overflow."""
    x = as_float(x)
    return apply(ops.log_softmax, x, axis=as_axis(axis, x.shape))


@followed
@_with_constants
def logsumexp(x: Operand, axis: Axes = -1, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` over some axes, without overflow. Of no elements it is `-inf`.

    A row of `-inf` has a gradient of zero, where PyTorch gives NaN.
    """
    x = as_float(x)
    axes = as_axes(axis, x.shape)
    shift = constant(0, x.dtype)
    if x.size:
        peak = max_of(apply(ops.without_derivative, x), axis=axes, keepdims=True)
        shift = where(isfinite(peak), peak, shift)
    total = exp(x - shift).sum(axes, keepdims=True)
    # A row that is all masked has no gradient, where the logarithm would give it NaNs.
    y = where(total == 0, -math.inf, log(total) + shift)
    return y if keepdims else squeeze(y, axes)
