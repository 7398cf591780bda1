"""The values that an importer's rules pass to each other: the layout pass, and folding."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pullback._graph.types import Array, Dtype, Shape
from pullback._runtime.context import context
from pullback._tensor.applying import from_array
from pullback._tensor.creation import constant
from pullback._tensor.shape import moveaxis, reshape
from pullback._tensor.tensor import Tensor

# A larger constant stays a formula, which the compiler can fuse into its readers.
_MOST_FOLDED = 2**16


class ChannelsLast(NamedTuple):
    """A `(batch, channels, *space)` value, held with its channels last as our windows want it."""

    tensor: Tensor

    @property
    def shape(self) -> Shape:
        batch, *space, channels = self.tensor.shape
        return (batch, channels, *space)

    @property
    def dtype(self) -> Dtype:
        return self.tensor.dtype


# An array is known while tracing: a constant, a shape, or something computed from those.
Value: TypeAlias = Tensor | ChannelsLast | Array
VALUES = (Tensor, ChannelsLast, np.ndarray)


def tensor_of(value: Value) -> Tensor:
    if isinstance(value, ChannelsLast):
        return moveaxis(value.tensor, -1, 1)
    if isinstance(value, Tensor):
        return value
    return (
        constant(value.item(), value.dtype, value.shape) if value.size == 1 else from_array(value)
    )


def image_of(value: Value) -> Tensor:
    return value.tensor if isinstance(value, ChannelsLast) else moveaxis(tensor_of(value), 1, -1)


def is_known(value: object) -> bool:
    return not isinstance(value, Tensor | ChannelsLast)


def folded(compute: Callable[[], list[Any]]) -> list[Any]:
    """Compute with NumPy, out of sight of any trace. If the results are large, return none."""
    with context.changed(trace=None, tapes=(), pending=[], waiting=0, eager=False):
        results = compute()
        if any(not is_known(x) and math.prod(x.shape) > _MOST_FOLDED for x in results):
            return []
        context.eager = True
        return [x if is_known(x) else np.asarray(tensor_of(x)) for x in results]


def with_channels_last(operands: Sequence[Any]) -> list[Any]:
    """If an operand is an image, bring the others to its layout, so that none has to be copied."""
    rank = max((len(x.shape) for x in operands if isinstance(x, VALUES)), default=0)
    if not any(isinstance(x, ChannelsLast) and len(x.shape) == rank for x in operands):
        return []

    def moved(x: Value) -> Value:
        if 0 < len(x.shape) < rank:
            x = reshape(tensor_of(x), (1,) * (rank - len(x.shape)) + x.shape)
        return image_of(x) if x.shape else x

    return [moved(x) if isinstance(x, VALUES) else x for x in operands]
