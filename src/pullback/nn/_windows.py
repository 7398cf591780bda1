"""Reading the arguments that convolution and pooling layers share."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from pullback._base.errors import ArgumentError, ShapeError
from pullback._graph.ops import Window
from pullback._graph.sizes import larger, vary
from pullback._graph.types import Shape
from pullback._tensor.arguments import as_integer, as_integers
from pullback._tensor.creation import arange
from pullback._tensor.elementwise import clip, floor, minimum, where
from pullback._tensor.tensor import Tensor

Sizes: TypeAlias = int | Sequence[int]

_SPACE = {1: "length", 2: "height, width", 3: "depth, height, width"}
_ON_TENSORS = SimpleNamespace(arange=arange, clip=clip, floor=floor, minimum=minimum, where=where)


def for_each_axis(sizes: Sizes, rank: int, name: str, least: int = 1) -> Shape:
    each = as_integers(sizes, name)
    if len(each) not in (1, rank):
        raise ArgumentError(f"{name} must be one integer or {rank}, not {sizes!r}.")
    return tuple(as_integer(size, name, least) for size in each) * (rank // len(each))


def as_padding(padding: Sizes | str, rank: int) -> Shape | str:
    if not isinstance(padding, str):
        return for_each_axis(padding, rank, "padding", least=0)
    if padding not in ("same", "valid"):
        raise ArgumentError(f'padding must be "same", "valid" or integers, not {padding!r}.')
    return padding


def require_rank(x: Tensor, layer: str, rank: int) -> None:
    if x.ndim != rank + 2:
        raise ShapeError(
            f"{layer} expects (batch, {_SPACE[rank]}, channels), but the input is {x.shape}.",
            hint="For one channel, use x[..., None]; for one sample, x[None]."
            * (x.ndim == rank + 1),
        )


def table_functions(*sizes: int) -> Any:
    """Return NumPy, to make a table about some axes. If a size varies, the program must make it."""
    return _ON_TENSORS if vary(*sizes) else np


def windows_over(
    x: Tensor, layer: str, sizes: Shape, strides: Shape, dilations: Shape, padding: Shape | str
) -> tuple[Window, ...]:
    """Place a layer's window on each spatial axis of `x`.

    "same" gives one output for each stride, and puts an odd element of padding at the end.
    """
    require_rank(x, layer, len(sizes))
    windows = []
    for axis, window in enumerate(map(Window, sizes, strides, dilations)):
        length = x.shape[1 + axis]
        if isinstance(padding, str):
            reach = (length - 1) // window.stride * window.stride + window.span
            total = larger(0, reach - length) if padding == "same" else 0
        else:
            total = 2 * padding[axis]
        windows.append(window._replace(before=total // 2, after=total - total // 2))
    return tuple(windows)
