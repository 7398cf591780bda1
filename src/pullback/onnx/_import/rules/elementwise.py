"""Arithmetic, comparisons, casts and activations."""

import functools
from collections.abc import Callable
from typing import Literal

import numpy as np

from pullback import random
from pullback._graph import ops
from pullback._graph.types import Dtype, boolean, float64, is_float
from pullback._importing.arithmetic import truncated_quotient, truncated_remainder
from pullback._importing.values import Value, tensor_of
from pullback._tensor import elementwise
from pullback._tensor.applying import apply
from pullback._tensor.creation import astype, ones
from pullback._tensor.elementwise import clip, where
from pullback._tensor.tensor import Tensor
from pullback.nn import _activations as activations
from pullback.onnx._import.table import imports

_SAME_NAME = """
    Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Equal Erf Exp Expm1 Floor Greater IsNaN
    Less Log Log1p Reciprocal Round Sign Sin Sinh Sqrt Tan Tanh Where
"""
_PLAIN: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(elementwise, name.lower()) for name in _SAME_NAME.split()},
    "And": elementwise.logical_and,
    "BitwiseAnd": elementwise.bitwise_and,
    "BitwiseNot": elementwise.bitwise_invert,
    "BitwiseOr": elementwise.bitwise_or,
    "BitwiseXor": elementwise.bitwise_xor,
    "GreaterOrEqual": elementwise.greater_equal,
    "HardSwish": activations.hardswish,
    "LessOrEqual": elementwise.less_equal,
    "Max": lambda *xs: functools.reduce(elementwise.maximum, xs),
    "Mean": lambda *xs: functools.reduce(elementwise.add, xs) / len(xs),
    "Min": lambda *xs: functools.reduce(elementwise.minimum, xs),
    "Mish": activations.mish,
    "Mul": elementwise.multiply,
    "Neg": elementwise.negative,
    "Not": elementwise.logical_not,
    "Or": elementwise.logical_or,
    "PRelu": lambda x, slope: where(x < 0, x * slope, x),
    "Relu": activations.relu,
    "Sigmoid": activations.sigmoid,
    "Softplus": activations.softplus,
    "Sub": elementwise.subtract,
    "Sum": lambda *xs: functools.reduce(elementwise.add, xs),
    "Xor": elementwise.logical_xor,
}


def _plain(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    return function(*operands)


for _name, _function in _PLAIN.items():
    imports(_name, elementwise=True)(functools.partial(_plain, _function))


@imports("Identity")
def _identity(x: Value) -> Value:
    return x


@imports("Div", elementwise=True)
def _divide(x: Tensor, y: Tensor) -> Tensor:
    return x / y if is_float(x.dtype) else truncated_quotient(x, y)


@imports("Mod", elementwise=True)
def _modulo(x: Tensor, y: Tensor, *, fmod: int = 0) -> Tensor:
    return truncated_remainder(x, y) if fmod else x % y


@imports("Pow", elementwise=True)
def _power(x: Tensor, exponent: Value) -> Tensor:
    if isinstance(exponent, np.ndarray) and not exponent.shape and exponent.item() in (2, 3, 4):
        return x ** int(exponent.item())
    y = tensor_of(exponent)
    if is_float(y.dtype) and not is_float(x.dtype):
        return astype(astype(x, float64) ** y, x.dtype)
    return x ** astype(y, x.dtype)


@imports("BitShift", elementwise=True)
def _shift(x: Tensor, y: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return x << y if direction == "LEFT" else x >> y


@imports("IsInf", elementwise=True)
def _is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return elementwise.isinf(x) & where(x < 0, bool(detect_negative), bool(detect_positive))


@imports("Cast", elementwise=True)
def _cast(x: Tensor, *, to: Dtype, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`saturate` and `round_mode` concern only 8-bit floats."""
    return astype(x, to)


@imports("CastLike")
def _cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    if isinstance(x, np.ndarray) and is_float(like.dtype):  # It stays known, whatever `like` is.
        with np.errstate(over="ignore"):
            return x.astype(like.dtype)
    return x if x.dtype == like.dtype else astype(tensor_of(x), like.dtype)


@imports("BitCast", elementwise=True)
def _bitcast(x: Tensor, *, to: Dtype) -> Tensor:
    if boolean in (x.dtype, to):
        return astype(x, to)
    return apply(ops.bitcast, x, dtype=to)


@imports("Clip", elementwise=True)
def _clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    return clip(x, min, max)


@imports("LeakyRelu", elementwise=True)
def _leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return activations.leaky_relu(x, alpha)


@imports("Elu", elementwise=True)
def _elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return activations.elu(x, alpha)


@imports("HardSigmoid", elementwise=True)
def _hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return clip(alpha * x + beta, 0, 1)


@imports("Gelu", elementwise=True)
def _gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return activations.gelu(x, approximate)


@imports("Dropout")
def _dropout(
    x: Value, ratio: float = 0.5, training_mode: int = 0, *, outputs: int, training: bool
) -> list[Value]:
    """One with a `seed` is refused, since it asks for another generator's numbers."""
    if not (training and training_mode and ratio):
        return [x] if outputs == 1 else [x, ones(x.shape, dtype=boolean)]
    kept = random.bernoulli(1 - ratio, x.shape)
    return [where(kept, tensor_of(x) / (1 - ratio), 0), kept]
