"""Functions that combine the elements along some axes, or along all when `axis` is None."""

import math
from typing import Any

from pullback._graph import ops
from pullback._graph.node import Op
from pullback._graph.ops import composite
from pullback._graph.types import boolean, int64, is_inexact, kind_of, real_dtype, uint64
from pullback._tensor.applying import apply
from pullback._tensor.arguments import as_axes, as_axis, as_number
from pullback._tensor.creation import as_float, as_tensor, astype, constant, widened
from pullback._tensor.elementwise import squared_size
from pullback._tensor.following import followed
from pullback._tensor.shape import expand_dims, reshape
from pullback._tensor.tensor import Axes, Operand, Tensor


@followed
def sum(x: Operand, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """Return the sum. Integers and booleans are added in 64 bits unless `dtype` says otherwise."""
    x = as_tensor(x)
    if dtype is None:
        dtype = {"f": x.dtype, "c": x.dtype, "u": uint64}.get(kind_of(x.dtype), int64)
    return _reduce(ops.sum, astype(x, dtype, copy=False), axis, keepdims)


@followed
def max(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the greatest element. Ties share its gradient evenly."""
    return _reduce(ops.max, as_tensor(x), axis, keepdims)


@followed
def min(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the least element. Ties share its gradient evenly."""
    return _reduce(ops.min, as_tensor(x), axis, keepdims)


@followed
def mean(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    x = as_float(x)
    total = sum(widened(x), axis=axis, keepdims=keepdims)
    return astype(total / constant(_count(x, axis), total.dtype), x.dtype, copy=False)


@followed
def var(
    x: Operand, /, *, axis: Axes = None, correction: float = 0, keepdims: bool = False
) -> Tensor:
    """Return the variance: the sum of squared deviations, divided by `n - correction`."""
    x = as_float(x)
    wide = widened(x)
    total = sum(
        squared_size(wide - mean(wide, axis=axis, keepdims=True)), axis=axis, keepdims=keepdims
    )
    freedom = _count(x, axis) - as_number(correction, "correction")
    variance = total / constant(freedom if freedom > 0 else math.nan, total.dtype)
    return astype(variance, real_dtype(x.dtype), copy=False)


@followed
def std(
    x: Operand, /, *, axis: Axes = None, correction: float = 0, keepdims: bool = False
) -> Tensor:
    """Return the standard deviation. Where it is zero, so is its gradient."""
    x = as_float(x)
    variance = var(widened(x), axis=axis, correction=correction, keepdims=keepdims)
    return astype(apply(composite.safe_sqrt, variance), real_dtype(x.dtype), copy=False)


@followed
def count_nonzero(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return sum(astype(as_tensor(x), boolean), axis=axis, keepdims=keepdims)


@followed
def any(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return astype(count_nonzero(x, axis=axis, keepdims=keepdims), boolean)


@followed
def all(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return ~any(~astype(as_tensor(x), boolean), axis=axis, keepdims=keepdims)


@followed
def argmax(x: Operand, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Return the position of the first greatest element, or of the first NaN."""
    x = as_tensor(x)
    if axis is None:
        position = apply(ops.argmax, reshape(x, x.size), axis=0)
    else:
        position = apply(ops.argmax, x, axis=as_axis(axis, x.shape))
    return expand_dims(position, as_axes(axis, x.shape)) if keepdims else position


@followed
def argmin(x: Operand, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Return the position of the first least element, or of the first NaN."""
    x = as_tensor(x)
    return argmax(-x if is_inexact(x.dtype) else ~x, axis=axis, keepdims=keepdims)


def _reduce(op: Op, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    axes = tuple(sorted(as_axes(axis, x.shape)))
    result = apply(op, x, axes=axes)
    return expand_dims(result, axes) if keepdims else result


def _count(x: Tensor, axis: Axes) -> int:
    return math.prod(x.shape[each] for each in as_axes(axis, x.shape))
