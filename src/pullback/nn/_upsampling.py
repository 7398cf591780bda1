"""Resizing the space of `(batch, *space, channels)`, one axis after another."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback._base.errors import ArgumentError, ShapeError
from pullback._graph.sizes import larger, same, smaller, vary
from pullback._graph.traced_sizes import shortcut
from pullback._graph.types import float64
from pullback._tensor.arguments import as_integer, as_integers
from pullback._tensor.creation import as_float, as_tensor, asarray
from pullback._tensor.elementwise import where
from pullback._tensor.following import followed
from pullback._tensor.indexing import take
from pullback._tensor.shape import broadcast_to, expand_dims
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn._arguments import as_choice, as_number, require_axes, require_room
from pullback.nn._module import Module
from pullback.nn._windows import Sizes, table_functions

_MODES = ("nearest", "linear", "bilinear", "trilinear", "bicubic")
SHARPNESS = -0.75  # Of Keys's cubic kernel. PyTorch and OpenCV take this value.


class Upsample(Module):
    """Resize each spatial axis to `size`, or by `scale_factor`, rounding down.

    `mode` is "nearest", "linear" (also called "bilinear" or "trilinear") or "bicubic", at any rank.
    With `align_corners`, the centres of the end elements stay in place, and not their outer edges.

    Shrinking does not antialias.
    """

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool = False,
    ) -> None:
        if (size is None) == (scale_factor is None):
            raise ArgumentError("Upsample takes either size or scale_factor.")
        self.size = self.scale_factor = None
        if size is not None:
            self.size = tuple(as_integer(n, "size", least=1) for n in as_integers(size, "size"))
        else:
            factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor]
            self.scale_factor = tuple(as_number(x, "scale_factor", 0, 2**31) for x in factors)
        self.mode, self.align_corners = as_choice(mode, "mode", _MODES), align_corners
        if align_corners and mode == "nearest":
            raise ArgumentError('align_corners has no meaning in the mode "nearest".')

    @followed
    def __call__(self, x: Operand) -> Tensor:
        x = as_tensor(x) if self.mode == "nearest" else as_float(x)
        require_axes(self, x, 3)
        lengths, given = x.shape[1:-1], self.size or self.scale_factor or ()
        if len(given) not in (1, len(lengths)):
            raise ShapeError(
                f"{self!r} does not have one number for each spatial axis of {x.shape}."
            )
        given = given * (len(lengths) // len(given))
        counts = [
            int(n) if self.size else int(n) * length if n % 1 == 0 else math.floor(n * length)
            for n, length in zip(given, lengths, strict=True)
        ]
        if any(size < 1 for size in (*counts, *lengths)):
            raise ShapeError(f"{self!r} leaves nothing of an input of {x.shape}.")
        require_room(x, counts)
        for axis, (count, length) in enumerate(zip(counts, lengths, strict=True), 1):
            step = length / count if self.size else 1 / given[axis - 1]
            x = self._resized(x, axis, count, step)
        return x

    def _resized(self, x: Tensor, axis: int, count: int, step: float) -> Tensor:
        """`step` is the distance between two new elements, in old ones."""
        length = x.shape[axis]
        if shortcut(operator.eq, count, length):
            return x
        xp = table_functions(count, length)
        places = xp.arange(count, dtype=float64)
        if vary(count, length) and not self.size:  # At a length that stays, nothing moves.
            changes = smaller(1, larger(count - length, length - count))
            step = step if same(changes, 1) else step * changes + (1 - changes)
        if self.mode == "nearest":
            times = count // length
            if shortcut(operator.eq, count % length, 0) and (self.size or step == 1 / times):
                return _repeated(x, axis, times)
            # In float32, because PyTorch's rounding decides which element is the nearest.
            nearest = (places.astype(np.float32) * step).astype(np.int64)
            if self.size and vary(count, length):
                copies = places.astype(np.int64) * length // count
                nearest = xp.where(asarray(count % length) == 0, copies, nearest)
            return take(x, xp.minimum(nearest, length - 1), axis=axis)
        if self.align_corners:
            centres = places * (length - 1) / larger(1, count - 1)
        else:
            centres = (places + 0.5) * step - 0.5
        reach, kernel = (2, _cubic) if self.mode == "bicubic" else (1, _linear)
        taps = xp.floor(centres).astype(np.int64) + np.arange(1 - reach, 1 + reach)[:, None]
        weights = kernel(abs(taps - centres)).reshape(*taps.shape, *[1] * (x.ndim - 1 - axis))
        neighbours = take(x, xp.clip(taps, 0, length - 1), axis=axis)
        return (neighbours * asarray(weights, dtype=x.dtype)).sum(axis)


def _repeated(x: Tensor, axis: int, times: int) -> Tensor:
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    copies = broadcast_to(expand_dims(x, axis + 1), (*before, length, times, *after))
    return copies.reshape((*before, length * times, *after))


def _linear(distance: Any) -> Any:
    return 1 - distance


def _cubic(distance: Any) -> Any:
    near = (distance - 1) * ((SHARPNESS + 2) * distance**2 - distance - 1)
    far = SHARPNESS * (distance - 1) * (distance - 2) ** 2
    return (where if isinstance(distance, Tensor) else np.where)(distance <= 1, near, far)
