"""The tensors of a tree."""

import copy
from collections.abc import Callable
from typing import Any

from pullback._base import trees
from pullback._base.errors import ArgumentError
from pullback._base.trees import Flat, Tree
from pullback._tensor.sparse import SparseGradient, combined, dense, whole_in
from pullback._tensor.tensor import Tensor
from pullback._tensor.weak import WeakFloat

_mapped_readers = whole_in(trees.own_readers)


def leaves(tree: Any) -> dict[str, Tensor]:
    """Return every tensor of a tree by its path, such as "blocks.0.weight".

    Buffers and frozen parameters are included. A tensor that two paths reach is listed once.
    What a module has computed in a call, and stored on itself, is left out.
    """
    if isinstance(tree, Tensor):
        return {"": tree}
    flat = trees.flatten(tree, trees.own_readers)
    return flat.by_path(tensors_in(flat))


def tensors_in(flat: Flat) -> list[int]:
    """Return the first position of each tensor."""
    values = flat.values
    return [n for n in flat.positions.values() if isinstance(values[n], Tensor)]


def aligned(
    flat: Flat, other: Any, children: Callable[[int, Any], trees.Children] | None = None
) -> list[Any]:
    """Return for each position what `other` holds at that path, or else None.

    None in `other` stands for a whole branch, as it does in a gradient. What is tied in `flat` gets
    the first part that `other` has for it. `children(position, part)` may take parts apart.
    """
    contents, given = flat.contents, {0: other}
    while True:
        found, theirs = [], dict[int, trees.Children]()
        for n, (owner, key) in enumerate(zip(flat.owners, flat.keys, strict=True)):
            part = theirs[owner].get(key) if owner in theirs else None
            found.append(part := given.get(n) if part is None else part)
            if part is not None and n in contents:
                theirs[n] = children(n, part) if children else matching_children(flat, n, part)
        late = [n for n, x in flat.repeats.items() if found[x] is None and found[n] is not None]
        if not late:
            return found
        given |= {flat.repeats[n]: found[n] for n in reversed(late)}


def matching_children(flat: Flat, position: int, part: Any) -> trees.Children:
    """Return the children of a container's counterpart, which must have tensors where that has."""
    ours, theirs = flat.contents[position], trees.own_children(part)
    if ours.keys() != theirs.keys():
        for key, child in (ours | theirs).items():
            if (key in ours) != (key in theirs) and leaves(child):
                fault = "only the first has" if key in ours else "the first lacks"
                path = trees.joined(flat.path(position), key)
                raise ArgumentError(f"The trees differ: {fault} {path!r}.")
    return theirs


def counterparts(tree: Any, other: Any) -> list[tuple[str, Tensor, Any]]:
    """Pair each tensor of `tree`, once, with what `other` holds at its path, if anything."""
    flat = trees.flatten(tree, trees.own_readers)
    parts = aligned(flat, other)
    return [
        (flat.path(n), flat.values[n], parts[n]) for n in tensors_in(flat) if parts[n] is not None
    ]


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Any) -> Tree:
    """Return a copy of `tree` with `function(tensor, *its counterparts)` in place of each tensor.

    Ties are kept. Where another tree holds None, as a gradient does for a buffer, the tensor is
    copied unchanged.
    """
    flat = trees.flatten(tree, _mapped_readers)
    matches = [aligned(flat, other) for other in others]
    new = {n: trees.shallow_copy(flat.values[n]) for n in flat.skipped}
    for n in tensors_in(flat):
        tensor, parts = flat.values[n], [each[n] for each in matches]
        if any(part is None for part in parts):
            new[n] = copy.copy(tensor)
        else:
            new[n] = in_role_of(tensor, function(tensor, *map(dense, parts)))
    tied: dict[int, Any] = {}
    for n, x in enumerate(flat.values):
        if type(x) is SparseGradient:
            if id(x) not in tied:
                parts = [each[n] for each in matches]
                is_kept = any(part is None for part in parts)
                tied[id(x)] = +x if is_kept else combined(function, x, *parts)
            new[n] = tied[id(x)]
    mapped: Tree = flat.unflatten(new)
    return mapped


def in_role_of(tensor: Tensor, value: Any) -> Any:
    """Return a value as a buffer, or as frozen, if `tensor` is."""
    if isinstance(value, Tensor) and (type(tensor) not in (Tensor, WeakFloat) or tensor._frozen):
        value = type(tensor)(value)
        value._frozen = tensor._frozen
    return value
