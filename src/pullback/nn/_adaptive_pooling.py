"""Pooling to a given size, whatever the size of the input."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, ClassVar

from pullback._base.errors import ShapeError
from pullback._graph import ops
from pullback._graph.ops import Window
from pullback._graph.sizes import ceiling, larger
from pullback._graph.traced_sizes import shortcut
from pullback._tensor.applying import apply
from pullback._tensor.creation import as_float, as_tensor, asarray, constant
from pullback._tensor.elementwise import where
from pullback._tensor.following import followed
from pullback._tensor.indexing import take
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn._arguments import require_axes, require_room
from pullback.nn._module import Module
from pullback.nn._windows import for_each_axis, require_rank, table_functions


class AdaptivePool(Module):
    _rank: ClassVar[int]

    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        given = output_size if isinstance(output_size, Sequence) else [output_size] * self._rank
        sizes = for_each_axis([1 if n is None else n for n in given], self._rank, "output_size")
        self.output_size = tuple(
            None if given[axis % len(given)] is None else size for axis, size in enumerate(sizes)
        )

    def _counts(self, x: Tensor) -> list[int]:
        require_rank(x, type(self).__name__, self._rank)
        pairs = zip(self.output_size, _space(self, x), strict=True)
        require_room(x, counts := [n or x.shape[axis] for n, axis in pairs])
        return counts


def _space(layer: Module, x: Tensor) -> range:
    require_axes(layer, x, 3)
    if 0 in x.shape[1:-1]:
        raise ShapeError(f"{type(layer).__name__} has nothing to pool in {x.shape}.")
    return range(1, x.ndim - 1)


def _in_bins(x: Tensor, axis: int, count: int) -> tuple[Tensor, Any]:
    """Replace an axis by two: the bin, and the place in it. Also return the widths, if unequal.

    Bins overlap where `count` does not divide the length. A narrow one repeats its last element.
    """
    length = x.shape[axis]
    if shortcut(operator.eq, length % count, 0):
        return x.reshape((*x.shape[:axis], count, length // count, *x.shape[axis + 1 :])), None
    xp = table_functions(count, length)
    bins = xp.arange(count)
    starts, stops = bins * length // count, ((bins + 1) * length + count - 1) // count
    widest = functools.reduce(
        larger, (ceiling(n * length % count + length, count) for n in range(count))
    )
    places = xp.minimum(starts[:, None] + xp.arange(widest), stops[:, None] - 1)
    return take(x, places, axis=axis), stops - starts


class _AdaptiveMaxPool(AdaptivePool):
    @followed
    def __call__(self, x: Operand) -> Tensor:
        x, windows = as_tensor(x), []
        for axis, count in enumerate(self._counts(x), 1):
            bins, _ = _in_bins(x, axis, count)
            windows.append(Window(width := bins.shape[axis + 1], width))
            x = bins.reshape((*x.shape[:axis], count * width, *x.shape[axis + 1 :]))
        return apply(ops.max_pool, x, windows=tuple(windows))


class _AdaptiveAvgPool(AdaptivePool):
    @followed
    def __call__(self, x: Operand) -> Tensor:
        x = as_float(x)
        for axis, count in enumerate(self._counts(x), 1):
            bins, widths = _in_bins(x, axis, count)
            if widths is None:
                x = bins.mean(axis + 1)
                continue
            ones, widest = [1] * (x.ndim - 1 - axis), bins.shape[axis + 1]
            is_inside = table_functions(widest).arange(widest) < widths[:, None]
            is_inside = is_inside.reshape(count, widest, *ones)
            totals = where(is_inside, bins, constant(0, x.dtype)).sum(axis + 1)
            x = totals / asarray(widths.reshape(count, *ones), dtype=x.dtype)
        return x


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """`AdaptiveMaxPool2d` for `(batch, length, channels)`."""

    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """Maxima that give `(batch, *output_size, channels)`. A size of None keeps its axis."""

    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """`AdaptiveMaxPool2d` for `(batch, depth, height, width, channels)`."""

    _rank = 3


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """`AdaptiveAvgPool2d` for `(batch, length, channels)`."""

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Means that give `(batch, *output_size, channels)`. A size of None keeps its axis."""

    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """`AdaptiveAvgPool2d` for `(batch, depth, height, width, channels)`."""

    _rank = 3


class GlobalAvgPool(Module):
    """Average over all spatial axes: `(batch, *space, channels)` becomes `(batch, channels)`."""

    @followed
    def __call__(self, x: Operand) -> Tensor:
        x = as_tensor(x)
        return x.mean(_space(self, x))


class GlobalMaxPool(Module):
    """Maximum over all spatial axes: `(batch, *space, channels)` becomes `(batch, channels)`.

    Equal elements share the gradient.
    """

    @followed
    def __call__(self, x: Operand) -> Tensor:
        x = as_tensor(x)
        return x.max(_space(self, x))
