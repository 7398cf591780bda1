"""Transposes, slices, broadcasts and windows, as changes of a layout."""

from collections.abc import Callable
from typing import TypeAlias

from pullback._backends.cpu.layout import Digit, Layout
from pullback._graph.ops import Window
from pullback._graph.sizes import length_of, span
from pullback._graph.types import Shape

# From the digits of each axis to a layout, or to None if the result would not be one. That never
# happens when each axis is one digit, as it is once a value has been stored.
View: TypeAlias = Callable[[list[list[Digit]]], Layout | None]


def viewed(layout: Layout, shape: Shape, view: View) -> Layout | None:
    axes = layout.by_axis(shape)
    changed = None if axes is None else view(axes)
    return changed and changed._replace(offset=changed.offset + layout.offset)


def transposed(order: Shape) -> View:
    return lambda axes: Layout.of(digit for axis in order for digit in axes[axis])


def broadcast(shape: Shape) -> View:
    def view(axes: list[list[Digit]]) -> Layout:
        aligned = zip([[]] * (len(shape) - len(axes)) + axes, shape, strict=True)
        return Layout.of(digit for digits, size in aligned for digit in digits or [Digit(size, 0)])

    return view


def sliced(ranges: tuple[range, ...], shape: Shape) -> View:
    def view(axes: list[list[Digit]]) -> Layout | None:
        offset, kept = 0, list[Digit]()
        for digits, positions, length in zip(axes, ranges, shape, strict=True):
            if positions == span(length):
                kept += digits
            elif len(digits) == 1:
                offset += positions.start * digits[0].stride
                kept.append(Digit(length_of(positions), positions.step * digits[0].stride))
            else:
                return None
        return Layout.of(kept, offset)

    return view


def windowed(axis: int, window: Window, count: int) -> View:
    def view(axes: list[list[Digit]]) -> Layout | None:
        if len(axes[axis]) > 1:
            return None
        stride = axes[axis][0].stride if axes[axis] else 0
        pair = [Digit(count, window.stride * stride), Digit(window.size, window.dilation * stride)]
        return Layout.of(
            digit for each in (*axes[:axis], pair, *axes[axis + 1 :]) for digit in each
        )

    return view
