"""Running sums and products, and the product of all elements."""

import math
from typing import Any

from pullback._base.errors import ShapeError
from pullback._base.habits import checks_keywords
from pullback._graph import ops
from pullback._graph.node import Op
from pullback._graph.ops import ordering
from pullback._graph.sizes import span
from pullback._graph.traced_sizes import at_least
from pullback._graph.types import int64, kind_of, uint64
from pullback._tensor.applying import apply
from pullback._tensor.arguments import as_axes, as_axis
from pullback._tensor.creation import as_tensor, astype, constant
from pullback._tensor.shape import concat, expand_dims, moveaxis, reshape
from pullback._tensor.tensor import Axes, Operand, Tensor


@checks_keywords
def cumulative_sum(
    x: Operand, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """Return the running sums along `axis`, after a 0 if `include_initial`. Dtypes are `sum`'s."""
    return _running(ordering.cumulative_sum, _for_totals(x, dtype), axis, 0, include_initial)


@checks_keywords
def cumulative_prod(
    x: Operand, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """Return the running products along `axis`, after a 1 if `include_initial`."""
    return _running(ordering.cumulative_prod, _for_totals(x, dtype), axis, 1, include_initial)


@checks_keywords
def prod(x: Operand, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """Return the product. Integers and booleans use 64 bits unless `dtype` says otherwise."""
    x = as_tensor(x)
    axes = as_axes(axis, x.shape)
    x = moveaxis(x, axes, range(len(axes)))
    factors = reshape(x, (math.prod(x.shape[: len(axes)]), *x.shape[len(axes) :]))
    product = cumulative_prod(factors, axis=0, dtype=dtype, include_initial=not factors.shape[0])[
        -1
    ]
    return expand_dims(product, axes) if keepdims else product


def shifted(x: Tensor, places: int, axis: int, fill: float) -> Tensor:
    """Move the elements towards the end of an axis, or the start if `places` is negative."""
    size = x.shape[axis]
    kept = at_least(size - abs(places), 0)
    first, last = span(kept), span(size - kept, size)
    old, new = (first, last) if places > 0 else (last, first)
    whole = tuple(map(span, x.shape))
    part = apply(ops.slice, x, ranges=_replaced(whole, axis, old))
    ranges = _replaced(whole, axis, new)
    return apply(ops.pad, part, constant(fill, x.dtype), ranges=ranges, shape=x.shape)


def _running(op: Op, x: Tensor, axis: int | None, initial: int, include_initial: bool) -> Tensor:
    if axis is None and x.ndim != 1:
        raise ShapeError(f"{op.name} needs an axis, because shape {x.shape} is not a vector's.")
    axis = as_axis(0 if axis is None else axis, x.shape)
    totals = apply(op, x, axis=axis)
    if not include_initial:
        return totals
    first = _replaced(x.shape, axis, 1)
    return concat([constant(initial, x.dtype, first), totals], axis=axis)


def _for_totals(x: Operand, dtype: Any) -> Tensor:
    x = as_tensor(x)
    if dtype is None:
        dtype = {"f": x.dtype, "c": x.dtype, "u": uint64}.get(kind_of(x.dtype), int64)
    return astype(x, dtype, copy=False)


def _replaced(items: tuple[Any, ...], place: int, item: Any) -> tuple[Any, ...]:
    return (*items[:place], item, *items[place + 1 :])
