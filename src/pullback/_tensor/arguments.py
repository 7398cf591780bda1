"""Reading the sizes and axes that users pass."""

import operator
from typing import Any

import numpy as np

from pullback._base.errors import ArgumentError, ArgumentTypeError, IndexRangeError, ShapeError
from pullback._graph.traced_sizes import TracedSize
from pullback._graph.types import Shape


def as_integer(value: Any, name: str, least: int | None = None) -> int:
    try:
        is_kept = type(value) is TracedSize and isinstance(value, int)
        integer: int = value if is_kept else operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name} must be an integer, not {value!r}.") from None
    if least is not None and integer < least:
        raise ArgumentError(f"{name} must be at least {least}, not {integer}.")
    return integer


def as_number(value: Any, name: str) -> Any:
    """Accept a Python integer or float, or an array or a tensor of shape ()."""
    number = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(number, int | float):
        raise ArgumentTypeError(f"{name} must be a number, not {value!r}.")
    return number


def as_integers(values: Any, name: str, least: int | None = None) -> Shape:
    """Accept one integer or a sequence of them."""
    values = values.tolist() if isinstance(values, np.ndarray) else values
    each = values if isinstance(values, tuple | list | range) else [values]
    return tuple([as_integer(value, name, least) for value in each])


def as_shape(sizes: Any) -> Shape:
    return as_integers(sizes, "A size")


def as_axis(axis: Any, shape: Shape, extra: int = 0) -> int:
    """Return an axis counted from the start. `extra` axes are about to be added to `shape`."""
    axis, rank = as_integer(axis, "An axis"), len(shape) + extra
    if not -rank <= axis < rank:
        raise AxisError(f"Axis {axis} is out of range for shape {shape}.")
    return int(axis % rank)


def as_axes(axes: Any, shape: Shape, extra: int = 0) -> Shape:
    """Like `as_axis`, for several. None means all."""
    if axes is None:
        return tuple(range(len(shape)))
    result = tuple([as_axis(axis, shape, extra) for axis in as_integers(axes, "An axis")])
    if len(set(result)) < len(result):
        raise ShapeError(f"Axes {axes} name an axis of shape {shape} twice.")
    return result


class AxisError(IndexRangeError, ValueError):
    """Both an `IndexError` and a `ValueError`, as NumPy's is."""
