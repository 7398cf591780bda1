"""Whole layers, which a back end or an exporter may take as one op."""

import math

from pullback._graph.node import Node, op, op_with_several_results
from pullback._graph.ops import elementwise
from pullback._graph.ops.elementwise import add, divide, multiply, negative, subtract
from pullback._graph.ops.reduction import keeping_axes, sum
from pullback._graph.ops.requirements import FLOATS, require_axes, require_dtype
from pullback._graph.ops.shape import filled
from pullback._graph.types import Shape, TensorType

# The approximate GELU is `x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x))`.
GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


@op_with_several_results
def normalize(x: TensorType, *, axes: Shape, centred: bool, eps: float) -> tuple[TensorType, ...]:
    """`(x - mean) / sqrt(variance + eps)`, the mean and the variance, which keep `axes` as ones.

    The variance is the mean of the squares of `x - mean`. Unless `centred`, the mean is zero.
    """
    require_dtype("normalize", FLOATS, x)
    require_axes("normalize", x, axes)
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return x, TensorType(kept, x.dtype), TensorType(kept, x.dtype)


@op
def sigmoid(x: TensorType) -> TensorType:
    require_dtype("sigmoid", FLOATS, x)
    return x


@op
def softplus(x: TensorType) -> TensorType:
    """`log(1 + exp(x))`."""
    require_dtype("softplus", FLOATS, x)
    return x


@op
def safe_sqrt(x: TensorType) -> TensorType:
    """The square root, with a slope of zero at zero, as a norm needs."""
    require_dtype("safe_sqrt", FLOATS, x)
    return x


@op
def gelu(x: TensorType, *, approximate: bool) -> TensorType:
    """`x` times the normal distribution function of `x`, or the usual estimate of it by tanh."""
    require_dtype("gelu", FLOATS, x)
    return x


@normalize.decomposes
def _normalize(x: Node, *, axes: Shape, centred: bool, eps: float) -> list[Node]:
    count = filled(math.prod(x.shape[axis] for axis in axes), x.dtype)
    mean = divide(keeping_axes(sum, x, axes), count)
    if centred:
        x = subtract(x, mean)
    variance = divide(keeping_axes(sum, multiply(x, x), axes), count)
    scale = divide(filled(1, x.dtype), elementwise.sqrt(add(variance, filled(eps, x.dtype))))
    return [multiply(x, scale), mean if centred else filled(0, x.dtype, mean.shape), variance]


@sigmoid.decomposes
def _sigmoid(x: Node) -> Node:
    one = filled(1, x.dtype)
    return divide(one, add(one, elementwise.exp(negative(x))))


@safe_sqrt.decomposes
def _safe_sqrt(x: Node) -> Node:
    return elementwise.sqrt(x)


@softplus.decomposes
def _softplus(x: Node) -> Node:
    small = elementwise.exp(negative(elementwise.absolute(x)))
    # This is `log1p(small)` by way of `log`, which is vectorised: it adds what rounding lost.
    one = filled(1, x.dtype)
    rounded = add(one, small)
    lost = divide(subtract(small, subtract(rounded, one)), rounded)
    return add(elementwise.maximum(x, filled(0, x.dtype)), add(elementwise.log(rounded), lost))


@gelu.decomposes
def _gelu(x: Node, *, approximate: bool) -> Node:
    if approximate:
        linear, cubic = filled(GELU_LINEAR, x.dtype), filled(GELU_CUBIC, x.dtype)
        return multiply(x, sigmoid(multiply(x, add(linear, multiply(cubic, multiply(x, x))))))
    half, erf = filled(0.5, x.dtype), elementwise.erf(multiply(x, filled(math.sqrt(0.5), x.dtype)))
    return multiply(x, add(half, multiply(half, erf)))
