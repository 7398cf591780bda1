"""The tensors of a tree."""

import copy
from collections.abc import Callable
from typing import Any

from pullback._base import trees
from pullback._base.errors import ArgumentError
from pullback._base.trees import Flat, Tree
from pullback._tensor.tensor import Tensor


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
    flat: Flat, other: Any, children: Callable[[Any], trees.Children] = trees.children
) -> list[Any]:
    """Return for each position what `other` holds at that path, or else None.

    None in `other` stands for a whole branch, as it does in a gradient. What is tied in `flat` gets
    the first part that `other` has for it.
    """
    owners, keys, contents, given = flat.owners, flat.keys, flat.contents, {0: other}
    while True:
        found, theirs = [], dict[int, trees.Children]()
        for n, owner in enumerate(owners):
            part = theirs[owner].get(keys[n]) if owner in theirs else None
            found.append(part := given.get(n) if part is None else part)
            if part is not None and n in contents:
                theirs[n] = children(part)
                if theirs[n].keys() != contents[n].keys():
                    require_same_tensors(flat.path(n), contents[n], theirs[n])
        late = [n for n, x in flat.repeats.items() if found[x] is None and found[n] is not None]
        if not late:
            return found
        given |= {flat.repeats[n]: found[n] for n in reversed(late)}


def require_same_tensors(path: str, ours: trees.Children, theirs: trees.Children) -> None:
    for some, others, fault in (
        (ours, theirs, "only the first has"),
        (theirs, ours, "the first lacks"),
    ):
        for key, child in some.items():
            if key not in others and leaves(child):
                raise ArgumentError(f"The trees differ: {fault} {trees.joined(path, key)!r}.")


def counterparts(tree: Any, other: Any) -> list[tuple[str, Tensor, Any]]:
    """Pair each tensor of `tree`, once, with what `other` holds at its path, if anything."""
    flat = trees.flatten(tree, trees.own_readers)
    parts = aligned(flat, other, trees.own_children)
    return [
        (flat.path(n), flat.values[n], parts[n]) for n in tensors_in(flat) if parts[n] is not None
    ]


def matched(path: str, items: Any, other: Any) -> list[tuple[Any, Any, Any]]:
    ours, theirs = dict(items), trees.children(other)
    require_same_tensors(path, ours, theirs)
    return [(key, x, theirs[key]) for key, x in ours.items() if theirs.get(key) is not None]


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Any) -> Tree:
    """Return a copy of `tree` with `function(tensor, *its counterparts)` in place of each tensor.

    Ties are kept. Where another tree holds None, as a gradient does for a buffer, the tensor is
    copied unchanged.
    """
    flat = trees.flatten(tree, trees.own_readers)
    matches = [aligned(flat, other, trees.own_children) for other in others]
    new = {n: trees.shallow_copy(flat.values[n]) for n in flat.skipped}
    for n in tensors_in(flat):
        tensor, parts = flat.values[n], [each[n] for each in matches]
        if any(part is None for part in parts):
            new[n] = copy.copy(tensor)
        else:
            new[n] = in_role_of(tensor, function(tensor, *parts))
    mapped: Tree = flat.unflatten(new)
    return mapped


def in_role_of(tensor: Tensor, value: Any) -> Any:
    """Return a value as a buffer, or as frozen, if `tensor` is."""
    if isinstance(value, Tensor) and (type(tensor) is not Tensor or tensor._frozen):
        value = type(tensor)(value)
        value._frozen = tensor._frozen
    return value
