"""Ops that combine the elements along some axes."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

from pullback._graph import ops
from pullback._graph.types import HALVES, Shape, extremes, float32, float64, is_float
from pullback._importing.values import ChannelsLast
from pullback._tensor import reduction
from pullback._tensor.applying import apply
from pullback._tensor.arguments import as_axes, as_axis
from pullback._tensor.creation import arange, astype, constant
from pullback._tensor.cumulative import prod
from pullback._tensor.elementwise import exp, isfinite, log, log1p, sqrt, square, where
from pullback._tensor.shape import flip, moveaxis, reshape, squeeze
from pullback._tensor.tensor import Tensor
from pullback.nn._activations import softmax
from pullback.onnx._import.table import Image, Ints, imports

Reducer = Callable[[Tensor, Shape], Tensor]


def _sum(x: Tensor, axes: Shape) -> Tensor:
    return x.sum(axes, keepdims=True)


def wide(x: Tensor) -> Tensor:
    """Return floats of at least 32 bits."""
    if x.dtype in HALVES:
        return astype(x, float32)
    return x if is_float(x.dtype) else astype(x, float64)


def _extreme(function: Callable[..., Tensor], of_nothing: int) -> Reducer:
    def reduce(x: Tensor, axes: Shape) -> Tensor:
        if x.size:
            return function(x, axis=axes, keepdims=True)
        return constant(extremes(x.dtype)[of_nothing], x.dtype, _sum(x, axes).shape)

    return reduce


def _peak(x: Tensor, axes: Shape) -> Tensor:
    return _REDUCERS["ReduceMax"](apply(ops.without_derivative, x), axes)


def _log_sum_exp(x: Tensor, axes: Shape) -> Tensor:
    """The peak's own one stays out of the sum, so that small terms beside it are not lost."""
    x = wide(x)
    peak = _peak(x, axes)
    shifted = where(isfinite(peak), x - peak, 0)
    ones = astype(shifted == 0, x.dtype)
    return peak + log1p(_sum(exp(shifted) - ones, axes) + (_sum(ones, axes) - 1))


# Each keeps its axes.
_REDUCERS: dict[str, Reducer] = {
    "ReduceSum": _sum,
    "ReduceMean": lambda x, axes: wide(x).mean(axes, keepdims=True),
    "ReduceProd": lambda x, axes: prod(x, axis=axes, keepdims=True),
    "ReduceMax": _extreme(reduction.max, 0),
    "ReduceMin": _extreme(reduction.min, 1),
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": lambda x, axes: sqrt(_sum(square(wide(x)), axes)),
    "ReduceSumSquare": lambda x, axes: _sum(square(x), axes),
    "ReduceLogSum": lambda x, axes: log(_sum(wide(x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _reduce(
    reducer: Reducer,
    x: Tensor,
    axes: Ints | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    chosen = as_axes(axes or (() if noop_with_empty_axes else None), x.shape)
    y = astype(reducer(x, chosen), x.dtype)
    return y if keepdims else squeeze(y, chosen)


for _name, _reducer in _REDUCERS.items():
    imports(_name)(functools.partial(_reduce, _reducer))


def _position(
    find: Callable[..., Tensor],
    x: Tensor,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Tensor:
    if select_last_index:
        return x.shape[axis] - 1 - find(flip(x, axis=axis), axis=axis, keepdims=bool(keepdims))
    return find(x, axis=axis, keepdims=bool(keepdims))


imports("ArgMax")(functools.partial(_position, reduction.argmax))
imports("ArgMin")(functools.partial(_position, reduction.argmin))


def _softmax(x: Tensor, axis: int) -> Tensor:
    if x.dtype not in HALVES:
        return softmax(x, axis)
    weights = exp(x - _peak(x, (axis,)))  # ONNX's definition rounds these to half precision.
    return weights / _sum(weights, (axis,))


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = x - _peak(x, (axis,))
    return astype(shifted - _log_sum_exp(shifted, (axis,)), x.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    first = moveaxis(x, axis, -1).argmax(-1, keepdims=True)
    return moveaxis(astype(first == arange(x.shape[axis]), x.dtype), -1, axis)


def _along_an_axis(function: Any, x: Tensor, *, axis: int = -1) -> Any:
    return function(x, axis)


def _along_the_last_axes(function: Any, x: Tensor, *, axis: int = 1) -> Tensor:
    axis = as_axis(axis, x.shape)
    return reshape(function(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])), -1), x.shape)


for _name, _function in {
    "Softmax": _softmax,
    "LogSoftmax": _log_softmax,
    "Hardmax": _hardmax,
}.items():
    imports(_name)(functools.partial(_along_the_last_axes, _function))
    imports(_name, since=13)(functools.partial(_along_an_axis, _function))


@imports("LpNormalization")
def _unit_length(x: Tensor, *, p: Literal[1, 2] = 2, axis: int = -1) -> Tensor:
    length = _REDUCERS[f"ReduceL{p}"](x, (axis,))
    return where(length == 0, 0, x / length)


@imports("GlobalAveragePool")
def _global_mean(x: Image) -> ChannelsLast:
    return ChannelsLast(x.mean(range(1, x.ndim - 1), keepdims=True))


@imports("GlobalMaxPool")
def _global_max(x: Image) -> ChannelsLast:
    return ChannelsLast(x.max(range(1, x.ndim - 1), keepdims=True))


@imports("GlobalLpPool", since=2)
def _global_length(x: Image, *, p: int = 2) -> ChannelsLast:
    return ChannelsLast((abs(x) ** p).sum(range(1, x.ndim - 1), keepdims=True) ** (1 / p))
