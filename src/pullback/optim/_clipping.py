"""Limiting the size of a gradient."""

from typing import TypeVar

from pullback._errors import ArgumentError, ArgumentTypeError
from pullback._tensor import trees
from pullback._tensor.creation import as_tensor, astype, zeros
from pullback._tensor.elementwise import maximum, sqrt, square
from pullback._tensor.tensor import Tensor

Tree = TypeVar("Tree")


def clip_by_norm(grads: Tree, max_norm: float | Tensor) -> Tree:
    """Scale a tree of gradients so that their joint Euclidean norm is at most `max_norm`.

    A tensor that two paths reach counts once.
    """
    if not isinstance(max_norm, Tensor) and not max_norm > 0:
        raise ArgumentError(f"max_norm must be positive, but is {max_norm}.")
    parts = list(trees.leaves(grads).values())
    if not parts and grads is not None and not trees.readers[type(grads)]:
        raise ArgumentTypeError(f"clip_by_norm takes tensors, not a {type(grads).__name__}.")
    norm = sqrt(sum((square(part).sum() for part in parts), zeros(())))
    # Dividing by one, where the norm is within the limit, changes no bit.
    excess = maximum(norm / as_tensor(max_norm), 1)
    return trees.map_leaves(lambda grad: grad / astype(excess, grad.dtype), grads)
