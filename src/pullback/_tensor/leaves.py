"""The tensors of a tree."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from pullback._base.errors import ArgumentError
from pullback._base.trees import Items, Tree, children, deeper, joined, readers, transform, walk
from pullback._tensor.tensor import Tensor


def leaves(tree: Any) -> dict[str, Tensor]:
    """Return every tensor of a tree by its path, such as "blocks.0.weight".

    Buffers and frozen parameters are included. A tensor that two paths reach is listed once.
    """
    return walk(tree, Tensor)


def counterparts(tree: Any, other: Any) -> list[tuple[str, Tensor, Any]]:
    """Pair each tensor of `tree`, once, with what `other` holds at its path.

    None in `other` stands for a whole branch, as it does in a gradient.
    """
    return list(_pairs("", tree, other, set(), 0))


def _pairs(
    path: str, value: Any, other: Any, seen: set[int], depth: int
) -> Iterator[tuple[str, Tensor, Any]]:
    if other is None or id(value) in seen:
        return
    if isinstance(value, Tensor):
        seen.add(id(value))
        yield path, value, other
    elif reader := readers[type(value)]:
        seen.add(id(value))
        for key, child, counterpart in matched(path, reader(value), other):
            yield from _pairs(joined(path, key), child, counterpart, seen, deeper(depth))


def matched(path: str, items: Items, other: Any) -> list[tuple[Any, Any, Any]]:
    """Return each key and child for which `other` has a child too, with that child."""
    theirs, found = children(other), []
    for key, child in items:
        if key not in theirs and leaves(child):
            raise ArgumentError(f"The trees differ: only the first has {joined(path, key)!r}.")
        if (counterpart := theirs.pop(key, None)) is not None:
            found.append((key, child, counterpart))
    for key, child in theirs.items():
        if leaves(child):
            raise ArgumentError(f"The trees differ: the first lacks {joined(path, key)!r}.")
    return found


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Any) -> Tree:
    """Return a copy of `tree` with `function(tensor, *its counterparts)` in place of each tensor.

    Ties are kept. Where another tree holds None, as a gradient does for a buffer, the tensor is
    copied unchanged.
    """
    matches = [{id(x): match for _, x, match in counterparts(tree, other)} for other in others]

    def leaf(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if not all(id(value) in each for each in matches):
            return copy.copy(value)
        result = function(value, *[each[id(value)] for each in matches])
        if isinstance(result, Tensor) and (type(value) is not Tensor or value._frozen):
            result = type(value)(result)
            result._frozen = value._frozen
        return result

    mapped: Tree = transform(tree, leaf, {})
    return mapped
