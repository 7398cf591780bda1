"""Adding margins to a tensor."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pullback._base.errors import ArgumentError, ShapeError
from pullback._graph import ops
from pullback._graph.sizes import counted, larger
from pullback._graph.traced_sizes import coincide
from pullback._graph.types import int64
from pullback._runtime.context import context
from pullback._tensor.applying import apply
from pullback._tensor.arguments import as_integers
from pullback._tensor.creation import arange, as_tensor, constant, stored_as
from pullback._tensor.elementwise import clip, minimum
from pullback._tensor.following import followed
from pullback._tensor.shape import concat, moveaxis
from pullback._tensor.tensor import Operand, Tensor


def _mirrored(places: Tensor, period: int, far_end: int) -> Tensor:
    places = places % constant(larger(1, period), int64)
    return minimum(places, far_end - places)


# Which element of an axis of `size` each place outside of it copies.
_SOURCES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "edge": lambda places, size: clip(places, 0, size - 1),
    "reflect": lambda places, size: _mirrored(places, 2 * size - 2, 2 * size - 2),
    "symmetric": lambda places, size: _mirrored(places, 2 * size, 2 * size - 1),
    "wrap": lambda places, size: places % size,
}


@followed
def pad(
    x: Operand, /, pad_width: Any, mode: str = "constant", *, constant_values: Operand = 0
) -> Tensor:
    """Add margins, as `numpy.pad` does.

    `pad_width` is one width, one `(before, after)`, or one such pair for each axis. `mode` is
    "constant", "edge", "reflect", "symmetric" or "wrap". `constant_values` is one number.

    The pairs start with the first axis, and a margin may be wider than its axis.
    """
    x = as_tensor(x)
    widths = _widths(pad_width, x)
    if mode == "constant":
        return _filled(x, widths, constant_values)
    if mode not in list(_SOURCES):
        raise ArgumentError(f"mode must be one of constant, {', '.join(_SOURCES)}, not {mode!r}.")
    for axis, (before, after) in enumerate(widths):
        size = x.shape[axis]
        if not coincide((before, after), (0, 0)):
            if size == 0:
                raise ShapeError(f"Axis {axis} of shape {x.shape} has no element to pad with.")
            start, end = (
                _margin(x, axis, places, mode) for places in ((-before, 0), (size, size + after))
            )
            x = concat([start, x, end], axis=axis)
    return +x


def _widths(pad_width: Any, x: Tensor) -> list[tuple[int, ...]]:
    widths: list[Any] = []

    def numbered(item: Any) -> Any:
        """NumPy broadcasts the widths' numbers, since it would fix a size that varies."""
        item = item.tolist() if hasattr(item, "tolist") else item
        if isinstance(item, tuple | list | range):
            return list(map(numbered, item))
        widths.append(item)
        return len(widths) - 1

    try:
        pairs = np.broadcast_to(np.asarray(numbered(pad_width)), (x.ndim, 2))
    except ValueError:
        raise ShapeError(
            f"Widths {pad_width} do not fit shape {x.shape}.",
            hint="Give one (before, after) pair for each axis, starting with the first.",
        ) from None
    return [as_integers([widths[n] for n in pair], "A margin's width", least=0) for pair in pairs]


def _filled(x: Tensor, widths: list[tuple[int, ...]], value: Operand) -> Tensor:
    is_zero = type(value) is int and value == 0  # Every dtype has one, booleans too.
    fill = constant(0, x.dtype) if is_zero else stored_as(value, x.dtype)
    if fill.shape:
        raise ShapeError(f"constant_values must be one number, but has shape {fill.shape}.")
    sizes = list(zip(x.shape, widths, strict=True))
    ranges = tuple(counted(before, size) for size, (before, _) in sizes)
    shape = tuple(before + size + after for size, (before, after) in sizes)
    return apply(ops.pad, x, fill, ranges=ranges, shape=shape)


def _margin(x: Tensor, axis: int, places: tuple[int, int], mode: str) -> Tensor:
    with context.changed(numbers_are_constants=True):
        sources = _SOURCES[mode](arange(*places), x.shape[axis])
    return moveaxis(apply(ops.gather, moveaxis(x, axis, 0), sources), 0, axis)
