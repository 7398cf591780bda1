"""Limiting the size of a gradient."""

from numbers import Real
from typing import Any, TypeVar

from pullback._base import trees
from pullback._base.errors import ArgumentError, ArgumentTypeError
from pullback._graph.types import double_dtype
from pullback._tensor.creation import astype
from pullback._tensor.elementwise import clip, minimum
from pullback._tensor.leaves import leaves, map_leaves
from pullback._tensor.packing import packed, unpacked
from pullback._tensor.tensor import Tensor
from pullback.optim._norms import norm

Tree = TypeVar("Tree")


def clip_by_norm(grads: Tree, max_norm: float | Tensor) -> Tree:
    """Scale a tree of gradients so that their joint Euclidean norm is at most `max_norm`.

    A tensor that two paths reach counts once.
    """
    # Within the limit the factor is one, which changes no bit.
    factor = minimum(max_norm / norm(_checked("norm", grads, max_norm)), 1)
    return map_leaves(
        lambda grad: astype(astype(grad, double_dtype(grad.dtype)) * factor, grad.dtype), grads
    )


def clip_by_value(grads: Tree, max_value: float | Tensor) -> Tree:
    """Limit each element of a tree of gradients to the range from `-max_value` to `max_value`.

    The two parts of a complex element are limited separately.
    """
    _checked("value", grads, max_value)

    def clipped(grad: Tensor) -> Tensor:
        limited = unpacked(clip(packed(grad), -max_value, max_value), grad.dtype)
        return astype(limited, grad.dtype, copy=False)

    return map_leaves(clipped, grads)


def _checked(measure: str, grads: Any, limit: float | Tensor) -> list[Tensor]:
    if not isinstance(limit, Real | Tensor):
        raise ArgumentTypeError(f"max_{measure} must be a number, not {limit!r}.")
    if not isinstance(limit, Tensor) and not limit > 0:
        raise ArgumentError(f"max_{measure} must be positive, but is {limit}.")
    parts = list(leaves(grads).values())
    if not parts and grads is not None and not trees.readers[type(grads)]:
        raise ArgumentTypeError(f"clip_by_{measure} takes tensors, not a {type(grads).__name__}.")
    return parts
