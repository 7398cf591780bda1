from collections.abc import Iterator

import numpy as np

from pullback._backends.reference.shape import as_slices
from pullback._graph import ops
from pullback._graph.node import RuleTable
from pullback._graph.ops import Window
from pullback._graph.ops.window import padding_of
from pullback._graph.types import Array, Shape, extremes

rules = RuleTable()


def padded(x: Array, windows: tuple[Window, ...], fill: float = 0) -> tuple[Array, Array]:
    """Return a padded copy of `x`, and the view of it that holds `x`."""
    ranges, shape = padding_of(x.shape, windows)
    whole = np.full(shape, fill, x.dtype)
    whole[as_slices(ranges)] = x
    return whole, whole[as_slices(ranges)]


def taps(whole: Array, windows: tuple[Window, ...]) -> Iterator[tuple[Shape, Array]]:
    """Yield each place within the window, with a view of the elements that it visits."""
    for place in np.ndindex(*(window.size for window in windows)):
        along = zip(place, windows, whole.shape[1:-1], strict=True)
        yield place, whole[:, *(_visits(*each) for each in along)]


def _visits(place: int, window: Window, length: int) -> slice:
    start = place * window.dilation
    return slice(start, start + length - window.span + 1, window.stride)


def _stacked(x: Array, windows: tuple[Window, ...], fill: float) -> Array:
    return np.stack([tap for _, tap in taps(padded(x, windows, fill)[0], windows)])


@rules.of(ops.windows)
def _windows(x: Array, *, axis: int, window: Window) -> Array:
    visits = [_visits(place, window, x.shape[axis]) for place in range(window.size)]
    return np.stack([x[*[slice(None)] * axis, each] for each in visits], axis + 1)


@rules.of(ops.overlap_add)
def _overlap_add(x: Array, *, axis: int, window: Window, length: int) -> Array:
    total = np.zeros((*x.shape[:axis], length, *x.shape[axis + 2 :]), x.dtype)
    for place in range(window.size):
        total[*[slice(None)] * axis, _visits(place, window, length)] += x.take(place, axis + 1)
    return total


@rules.of(ops.max_pool)
def _max_pool(x: Array, *, windows: tuple[Window, ...]) -> Array:
    return np.asarray(_stacked(x, windows, extremes(x.dtype)[0]).max(0))


@rules.of(ops.max_pool_pick)
def _max_pool_pick(values: Array, x: Array, *, windows: tuple[Window, ...]) -> Array:
    first = _stacked(x, windows, -np.inf).argmax(0, keepdims=True)
    return np.take_along_axis(_stacked(values, windows, 0), first, 0).squeeze(0)


@rules.of(ops.max_pool_spread)
def _max_pool_spread(values: Array, x: Array, *, windows: tuple[Window, ...]) -> Array:
    first = _stacked(x, windows, -np.inf).argmax(0)
    whole, inside = padded(np.zeros_like(x), windows)
    for number, (_, tap) in enumerate(taps(whole, windows)):
        tap += np.where(first == number, values, 0)
    return inside
