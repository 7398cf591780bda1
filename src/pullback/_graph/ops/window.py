"""Ops on sliding windows. Pooling takes `(batch, *space, channels)`."""

from typing import NamedTuple

from pullback._base.errors import ShapeError
from pullback._graph.node import Node, op, op_with
from pullback._graph.ops import elementwise, reduction
from pullback._graph.ops.requirements import (
    ARITHMETIC,
    FLOATS,
    ORDERED,
    require_axes,
    require_dtype,
    require_shape,
)
from pullback._graph.ops.shape import filled, pad, reshape, slice
from pullback._graph.sizes import counted, hint_of, same
from pullback._graph.types import Shape, TensorType, extremes


class Window(NamedTuple):
    """How a window slides along one axis, which is first padded `before` and `after`."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def count(self, length: int) -> int:
        """Return in how many places the window fits."""
        return (self.before + length + self.after - self.span) // self.stride + 1

    def unpadded(self) -> "Window":
        return self._replace(before=0, after=0)


def window_counts(name: str, shape: Shape, windows: tuple[Window, ...]) -> Shape:
    """Return the spatial sizes of the result of sliding `windows` over `shape`."""
    if len(shape) != len(windows) + 2:
        raise ShapeError(
            f"{name} expects a batch axis, {len(windows)} of space and one of channels, "
            f"but the input is {shape}."
        )
    for window in windows:
        _require_possible(window)
    counts = tuple(window.count(n) for window, n in zip(windows, shape[1:-1], strict=True))
    if any(count < 1 for count in counts):
        spans = tuple(window.span for window in windows)
        raise ShapeError(f"{name}'s window of {spans} does not fit in an input of {shape}.")
    return counts


@op_with(moves=True)
def windows(x: TensorType, *, axis: int, window: Window) -> TensorType:
    """Replace an axis by two: the window's place, and the place within the window."""
    require_axes("windows", x, [axis])
    _require_possible(window)
    count = window.count(x.shape[axis])
    if count < 1 or window != window.unpadded():
        raise ShapeError(f"{window} does not fit axis {axis} of {x.shape} without padding.")
    return TensorType((*x.shape[:axis], count, window.size, *x.shape[axis + 1 :]), x.dtype)


@op
def overlap_add(x: TensorType, *, axis: int, window: Window, length: int) -> TensorType:
    """The transpose of `windows`: add each window into its place on an axis of `length`."""
    require_dtype("overlap_add", ARITHMETIC, x)
    joined = TensorType((*x.shape[:axis], length, *x.shape[axis + 2 :]), x.dtype)
    require_shape("overlap_add", x, windows.schema(joined, axis=axis, window=window).shape)
    return joined


@op
def max_pool(x: TensorType, *, windows: tuple[Window, ...]) -> TensorType:
    require_dtype("max_pool", ORDERED, x)
    counts = window_counts("max_pool", x.shape, windows)
    return TensorType((x.shape[0], *counts, x.shape[-1]), x.dtype)


@op
def max_pool_pick(values: TensorType, x: TensorType, *, windows: tuple[Window, ...]) -> TensorType:
    """From each window of `values`, the element at the place of the first maximum of `x`."""
    require_dtype("max_pool_pick", FLOATS, values, x)
    require_shape("max_pool_pick", values, x.shape)
    counts = window_counts("max_pool_pick", x.shape, windows)
    return TensorType((x.shape[0], *counts, x.shape[-1]), x.dtype)


@op
def max_pool_spread(
    values: TensorType, x: TensorType, *, windows: tuple[Window, ...]
) -> TensorType:
    """The transpose of `max_pool_pick`: add each value at its window's first maximum."""
    require_dtype("max_pool_spread", FLOATS, values, x)
    require_shape("max_pool_spread", values, max_pool.schema(x, windows=windows).shape)
    return x


def padding_of(shape: Shape, windows: tuple[Window, ...]) -> tuple[tuple[range, ...], Shape]:
    """Return where an input of `shape` lies in its padded form, and that form's shape."""
    every = list(zip((Window(1), *windows, Window(1)), shape, strict=True))
    return (
        tuple(counted(window.before, size) for window, size in every),
        tuple(window.before + size + window.after for window, size in every),
    )


def padded(x: Node, windows: tuple[Window, ...], fill: float = 0) -> Node:
    ranges, shape = padding_of(x.shape, windows)
    return x if same(shape, x.shape) else pad(x, filled(fill, x.dtype), ranges=ranges, shape=shape)


def added_back(patches: Node, windows: tuple[Window, ...], shape: Shape) -> Node:
    """Add `(batch, place, within, ..., channels)` into an input of `shape`, less its padding."""
    ranges, whole = padding_of(shape, windows)
    for axis, window in enumerate(windows, 1):
        patches = overlap_add(patches, axis=axis, window=window.unpadded(), length=whole[axis])
    return slice(patches, ranges=ranges)


def _require_possible(window: Window) -> None:
    if any(n < 1 for n in window[:3]) or any(n < 0 for n in window[3:]):
        raise ShapeError(f"{window} needs positive sizes and padding that is not negative.")
    if max(map(hint_of, window)) >= 2**31:
        raise ShapeError(f"{window} is too large: each number must be below 2**31.")


def patches_of(x: Node, geometry: tuple[Window, ...], fill: float) -> tuple[Node, Shape]:
    """Return `(batch, place, within, place, within, ..., channels)` and its `within` axes."""
    x = padded(x, geometry, fill)
    for number, window in enumerate(geometry):
        x = windows(x, axis=1 + 2 * number, window=window.unpadded())
    return x, tuple(range(2, len(x.shape) - 1, 2))


def _is_first_maximum(x: Node, geometry: tuple[Window, ...]) -> Node:
    return elementwise.equal(*reduction.first_peak(*patches_of(x, geometry, extremes(x.dtype)[0])))


@max_pool.decomposes
def _max_pool(x: Node, *, windows: tuple[Window, ...]) -> Node:
    patches, axes = patches_of(x, windows, extremes(x.dtype)[0])
    return reduction.max(patches, axes=axes)


@max_pool_pick.decomposes
def _max_pool_pick(values: Node, x: Node, *, windows: tuple[Window, ...]) -> Node:
    patches, axes = patches_of(values, windows, 0)
    chosen = elementwise.where(_is_first_maximum(x, windows), patches, filled(0, x.dtype))
    return reduction.sum(chosen, axes=axes)


@max_pool_spread.decomposes
def spread_over_patches(values: Node, x: Node, *, windows: tuple[Window, ...]) -> Node:
    places = [size for count in values.shape[1:-1] for size in (count, 1)]
    values = reshape(values, shape=(x.shape[0], *places, x.shape[-1]))
    spread = elementwise.where(_is_first_maximum(x, windows), values, filled(0, x.dtype))
    return added_back(spread, windows, x.shape)
