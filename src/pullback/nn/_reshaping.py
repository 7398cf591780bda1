"""Layers that only change or check a shape."""

import math
from collections.abc import Sequence
from types import EllipsisType
from typing import Any

from pullback._base.errors import ArgumentError, ArgumentTypeError, ShapeError
from pullback._tensor.arguments import as_axis, as_integer, as_shape
from pullback._tensor.creation import as_tensor
from pullback._tensor.following import followed
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn._arguments import fits
from pullback.nn._module import Module


class Flatten(Module):
    """Join the axes from `start_dim` to `end_dim` into one: by default, all but the batch."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = as_integer(start_dim, "start_dim")
        self.end_dim = as_integer(end_dim, "end_dim")

    @followed
    def __call__(self, x: Operand) -> Tensor:
        x = as_tensor(x)
        start, stop = as_axis(self.start_dim, x.shape), as_axis(self.end_dim, x.shape) + 1
        if start >= stop:
            raise ShapeError(
                f"Cannot flatten axes {self.start_dim} to {self.end_dim} of {x.shape}."
            )
        return x.reshape((*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]))


class Reshape(Module):
    """Give each sample of a batch the shape `sizes`. One of them may be -1."""

    def __init__(self, *sizes: Any) -> None:
        self.sizes = as_shape(sizes[0] if len(sizes) == 1 else sizes)
        if self.sizes.count(-1) > 1 or min(self.sizes, default=0) < -1:
            raise ArgumentError(f"Only one size may be negative, and only -1, not {self.sizes}.")

    @followed
    def __call__(self, x: Operand) -> Tensor:
        x = as_tensor(x)
        count, known = math.prod(x.shape[1:]), abs(math.prod(self.sizes))
        sizes = [count // max(1, known) if size == -1 else size for size in self.sizes]
        if not x.shape or math.prod(sizes) != count:
            raise ShapeError(
                f"Cannot reshape each sample of {x.shape} to {self.sizes}.",
                hint="Reshape's sizes leave out the batch.",
            )
        return x.reshape((x.shape[0], *sizes))

    def _settings(self) -> str:
        return ", ".join(map(str, self.sizes))


Expected = Sequence[int | EllipsisType | None]


def ensure_shape(x: Operand, shape: Expected) -> Tensor:
    """Return `x` if it has `shape`, and otherwise raise. None is any size, and `...` any axes."""
    x, shape = as_tensor(x), _checked(shape)
    sizes = list(shape)
    if ... in sizes:
        place = sizes.index(...)
        sizes[place : place + 1] = [None] * (x.ndim - len(sizes) + 1)
    if not fits(x.shape, sizes):
        raise ShapeError(f"Expected the shape {_written(shape)}, but got {x.shape}.")
    return x


class EnsureShape(Module):
    """`ensure_shape` as a layer. `shape` includes the batch."""

    def __init__(self, shape: Expected) -> None:
        self.shape = _checked(shape)

    @followed
    def __call__(self, x: Operand) -> Tensor:
        return ensure_shape(x, self.shape)

    def _settings(self) -> str:
        return _written(self.shape)


def _checked(shape: Expected) -> Expected:
    if not isinstance(shape, tuple | list):
        raise ArgumentTypeError(f"A shape is a tuple such as (None, 3), not {shape!r}.")
    sizes = [n if n is None or n is ... else as_integer(n, "A size", least=0) for n in shape]
    if sizes.count(...) > 1:
        raise ArgumentError(f"The shape {_written(sizes)} has more than one `...`.")
    return tuple(sizes)


def _written(shape: Expected) -> str:
    return str(tuple(shape)).replace("Ellipsis", "...")
