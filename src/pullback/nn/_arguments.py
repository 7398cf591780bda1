"""Checks of the settings and inputs that many layers share."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from pullback._base.errors import ArgumentError, ArgumentTypeError, ShapeError
from pullback._base.system import machine
from pullback._graph.sizes import hint_of
from pullback._tensor.arguments import as_integer
from pullback._tensor.tensor import Tensor


def as_number(value: Any, name: str, least: float = -math.inf, most: float = math.inf) -> float:
    if not isinstance(value, Real):
        raise ArgumentTypeError(f"{name} must be a number, not {value!r}.")
    if not least <= (number := float(value)) <= most:
        limits = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ArgumentError(f"{name} must be {limits}, not {value}.")
    return number


def as_choice(value: Any, name: str, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(
            f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}."
        )
    return value


def as_size(size: int | None, name: str) -> int | None:
    return None if size is None else as_integer(size, name, least=1)


def require_batch_first(batch_first: bool) -> None:
    """The argument is there so that PyTorch's calls work, and the later ones keep their places."""
    if not batch_first:
        raise ArgumentError(
            "Sequences are always (batch, time, features), so batch_first cannot be False.",
            hint="Use pb.moveaxis(x, 0, 1) on a time-first input.",
        )


def fits(shape: Sequence[int], pattern: Sequence[object]) -> bool:
    """Whether a shape matches a pattern, in which None is any size."""
    pairs = zip(shape, pattern, strict=False)
    return len(shape) == len(pattern) and all(wanted in (None, size) for size, wanted in pairs)


def require_room(x: Tensor, space: Sequence[int]) -> None:
    """Refuse a result too large for memory, before tables as long as its axes are made."""
    shape = tuple(map(hint_of, (x.shape[0], *space, x.shape[-1])))
    machine.require_memory(
        math.prod(filter(None, shape)) * x.dtype.itemsize, f"A tensor of {shape}"
    )


def require_channels(layer: object, x: Tensor, channels: int | None) -> None:
    if channels is None and x.shape[-1] == 0:
        raise ShapeError(
            f"{type(layer).__name__} cannot be sized by {x.shape}: it has no channels."
        )
    if channels not in (None, x.shape[-1]):
        raise ShapeError(
            f"{type(layer).__name__} expects {channels} channels on the last axis, but the input "
            f"is {x.shape}.",
            hint="Images are channels-last here: use pb.moveaxis(x, 1, -1)."
            * (x.shape[1] == channels),
        )


def require_axes(layer: object, x: Tensor, least: int) -> None:
    """Require a batch axis, a channel axis, and `least - 2` or more between them."""
    if x.ndim < least:
        layout = "(batch, ..., channels)" if least < 3 else "(batch, *space, channels)"
        raise ShapeError(f"{type(layer).__name__} expects {layout}, but the input is {x.shape}.")
