"""Operators that combine, accumulate or sort the elements along some axes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback._graph import ops
from pullback._graph.types import Dtype, boolean, extremes, int64
from pullback._importing.indexing import grid, sliced
from pullback._importing.values import ChannelsLast, Value, tensor_of
from pullback._pytorch.rules.shape import held_axis
from pullback._pytorch.table import Ints, axes_of, converts
from pullback._tensor import reduction
from pullback._tensor.applying import apply
from pullback._tensor.arguments import as_axis
from pullback._tensor.creation import widened
from pullback._tensor.cumulative import cumulative_prod, cumulative_sum, prod, shifted
from pullback._tensor.elementwise import logaddexp, sqrt, where
from pullback._tensor.indexing import take_along_axis
from pullback._tensor.ordering import argsort, top_k
from pullback._tensor.shape import broadcast_to, reshape, squeeze
from pullback._tensor.tensor import Tensor
from pullback.linalg import vector_norm
from pullback.nn._activations import log_softmax, logsumexp, softmax

Dims = int | Ints | None


def _reduces(names: str, function: Callable[..., Tensor]) -> None:
    @converts(names, "values")
    def rule(x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: Dtype) -> Value:
        if isinstance(x, ChannelsLast) and keepdim and dim:
            axes = [
                held_axis(axis, len(x.shape)) for axis in ([dim] if isinstance(dim, int) else dim)
            ]
            return ChannelsLast(function(x.tensor.astype(dtype), axis=axes, keepdims=True))
        y = tensor_of(x).astype(dtype)
        return function(y, axis=axes_of(y, dim), keepdims=keepdim)


_reduces("sum sum.dim_IntList", reduction.sum)
_reduces("mean mean.dim", reduction.mean)
_reduces("prod prod.dim_int", prod)
_reduces("max amax", reduction.max)
_reduces("min amin", reduction.min)
_reduces("any any.dim any.dims", reduction.any)
_reduces("all all.dim all.dims", reduction.all)
_reduces("logsumexp", logsumexp)


@converts("var.correction")
def _variance(
    x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    correction = 1 if correction is None else correction
    return reduction.var(x, axis=axes_of(x, dim), correction=correction, keepdims=keepdim)


@converts("var_mean.correction")
def _moments(x: Tensor, dim: Dims = None, *, keepdim: bool = False, **options: Any) -> list[Tensor]:
    return [
        _variance(x, dim, keepdim=keepdim, **options),
        x.mean(axes_of(x, dim), keepdims=keepdim),
    ]


@converts("std.correction")
def _deviation(x: Tensor, dim: Dims = None, **options: Any) -> Tensor:
    return root(_variance(x, dim, **options))


def root(x: Tensor) -> Tensor:
    """A square root with no gradient at zero, as PyTorch's norms and deviations have none."""
    return where(x == 0, 0, sqrt(where(x == 0, 1, x)))


@converts("linalg_vector_norm")
def _norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Dtype
) -> Tensor:
    x = x if x.dtype.kind == "c" else x.astype(dtype)
    return vector_norm(x, axis=axes_of(x, dim), keepdims=keepdim, ord=ord)


@converts("_cdist_forward")
def _distances(x: Tensor, y: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return vector_norm(x[..., None, :] - y[..., None, :, :], axis=-1, ord=p)


@converts("_pdist_forward")
def _pair_distances(x: Tensor, p: float = 2) -> Tensor:
    first, second = np.triu_indices(len(x), 1)
    return vector_norm(x[first] - x[second], axis=-1, ord=p)


def _numbers(x: Tensor) -> Tensor:
    return reshape(x.astype(int64) if x.dtype == boolean else x, x.shape or (1,))


def _finds(name: str, find: Callable[..., Tensor]) -> None:
    @converts(f"arg{name}")
    def place(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return find(_numbers(x), axis=dim, keepdims=keepdim and bool(x.ndim))

    @converts(f"{name}.dim")
    def value_and_place(x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
        """Among equals, the first has the whole gradient."""
        places = find(_numbers(x), axis=dim, keepdims=True)
        return _kept([take_along_axis(_numbers(x), places, axis=dim), places], dim, keepdim)


def _kept(results: list[Tensor], dim: int, keepdim: bool) -> list[Tensor]:
    return results if keepdim else [squeeze(each, dim) for each in results]


_finds("max", reduction.argmax)
_finds("min", reduction.argmin)


def _along(names: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @converts(names)
    def rule(x: Tensor, dim: int, _: Any = None, *, dtype: Dtype) -> Tensor:
        return reshape(function(reshape(x.astype(dtype), x.shape or (1,)), dim), x.shape)


def _safe_softmax(x: Tensor, axis: int) -> Tensor:
    is_hidden = reduction.all(x == -math.inf, axis=axis, keepdims=True)
    return where(is_hidden, 0, softmax(where(is_hidden, 0, x), axis))


def _running_log_sum_exp(x: Tensor, axis: int) -> Tensor:
    x, axis = widened(x), as_axis(axis, x.shape)
    for doubling in range(max(x.shape[axis] - 1, 0).bit_length()):
        x = logaddexp(x, shifted(x, 2**doubling, axis, -math.inf))
    return x


_along("softmax.int _softmax", softmax)
_along("log_softmax.int _log_softmax", log_softmax)
_along("_safe_softmax", _safe_softmax)
_along("cumsum", lambda x, axis: cumulative_sum(x, axis=axis))
_along("cumprod", lambda x, axis: cumulative_prod(x, axis=axis))
_along("logcumsumexp", _running_log_sum_exp)


def _running_extreme(x: Tensor, dim: int, is_max: bool) -> list[Tensor]:
    """Among equals, the last is chosen."""
    x, axis = _numbers(x), as_axis(dim, x.shape or (1,))
    best, fill = apply(ops.without_derivative, x), extremes(x.dtype)[not is_max]
    places = broadcast_to(grid(x.shape)[axis], x.shape)
    for doubling in range(max(x.shape[axis] - 1, 0).bit_length()):
        earlier = shifted(best, 2**doubling, axis, fill)
        wins = (earlier > best if is_max else earlier < best) | (earlier != earlier)
        best = where(wins, earlier, best)
        places = where(wins, shifted(places, 2**doubling, axis, 0), places)
    return [take_along_axis(x, places, axis=axis), places]


converts("cummax")(lambda x, dim: _running_extreme(x, dim, is_max=True))
converts("cummin")(lambda x, dim: _running_extreme(x, dim, is_max=False))


@converts("sort sort.stable")
def _sort(
    x: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = None
) -> list[Tensor]:
    places = argsort(_numbers(x), axis=dim, descending=descending)
    return [take_along_axis(_numbers(x), places, axis=dim), places]


converts("argsort argsort.stable")(lambda *args, **options: _sort(*args, **options)[1])


@converts("topk")
def _top(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Tensor]:
    return list(top_k(x, k, axis=dim, mode="largest" if largest else "smallest"))


@converts("kthvalue")
def _kth(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    return _kept([sliced(each, [dim], [slice(k - 1, k)]) for each in _sort(x, dim)], dim, keepdim)


@converts("median.dim")
def _median(x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    return _kth(x, (x.shape[dim] + 1) // 2, dim, keepdim)


converts("median")(lambda x: _median(reshape(x, x.size), 0)[0])
