"""The trees that branches and loops take and give, as flat lists of tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback._base import trees
from pullback._base.errors import ArgumentError, DtypeError, ShapeError
from pullback._graph.types import Dtype, kind_of
from pullback._tensor.creation import asarray, full
from pullback._tensor.tensor import Tensor
from pullback._transforms.control.surroundings import Again

NUMBERS = (bool, int, float)
_ARRAYS = (Tensor, np.ndarray, np.generic)
_KINDS = {"b": 0, "u": 1, "i": 1, "f": 2}


def _mapped(
    tree: Any,
    function: Callable[[str, Any, bool], Any],
    path: str = "",
    is_plain: bool = True,
    ties: dict[int, Any] | None = None,
) -> Any:
    """Copy a tree, with `function(path, leaf, whether no object holds it)` for each leaf.

    A tensor that two paths reach is two values, as in the state `(zero, zero)`, except in a module.
    """
    if ties is not None and id(tree) in ties:
        return ties[id(tree)]
    reader = trees.readers[type(tree)]
    if reader is None:
        result = function(path, tree, is_plain)
        if ties is not None and isinstance(tree, Tensor):
            ties[id(tree)] = result
        return result
    is_plain &= isinstance(tree, tuple | list | dict)
    ties = {} if ties is None and isinstance(tree, trees.Struct) else ties
    result = tree if isinstance(tree, tuple) else trees.shallow_copy(tree)
    if ties is not None and not isinstance(tree, tuple):
        ties[id(tree)] = result
    children = {
        key: _mapped(child, function, f"{path}.{key}" if path else str(key), is_plain, ties)
        for key, child in trees.children(tree).items()
    }
    if isinstance(tree, tuple):
        return trees.like_tuple(tree, children.values())
    for key, child in children.items():
        trees.set_child(result, key, child)
    return result


class Flat:
    """A tree's `leaves` by path, and the `tensors` among them.

    Arrays count as tensors. So do Python numbers, except in an object, where they may be settings.
    """

    def __init__(self, tree: Any) -> None:
        self.leaves: dict[str, Any] = {}
        self.tensors: dict[str, Tensor] = {}
        self._tree = _mapped(tree, self._meet)

    def _meet(self, path: str, leaf: Any, is_plain: bool) -> Any:
        self.leaves[path] = leaf
        if isinstance(leaf, _ARRAYS) or (is_plain and isinstance(leaf, NUMBERS)):
            self.tensors[path] = asarray(leaf)
        return leaf

    def holding(self, tensors: Sequence[Tensor]) -> Any:
        """Return a copy of the tree with other values for its tensors."""
        replacements = dict(zip(self.tensors, tensors, strict=True))

        def replace(path: str, leaf: Any, _: bool) -> Any:
            if path not in replacements:
                return leaf
            like = leaf if isinstance(leaf, Tensor) else replacements[path]
            result = type(like)(replacements[path])
            result._frozen = like._frozen
            return result

        return _mapped(self._tree, replace)

    def advanced(self, tree: Any, subject: str) -> list[Tensor]:
        """Return the tensors of the next state, of which this is the first."""
        following = Flat(tree).leaves
        if following.keys() != self.leaves.keys():
            raise ArgumentError(
                f"{subject} takes a state with {self.parts}, "
                f"but returns one with {Flat(tree).parts}."
            )
        widened = {}
        for path, new in following.items():
            old = self.leaves[path]
            if path not in self.tensors and type(new) is type(old) and new == old:
                continue
            if not all(isinstance(each, _ARRAYS + NUMBERS) for each in (old, new)):
                raise ArgumentError(
                    f"{subject} changes {_named(path)} from {old!r} to a {type(new).__name__}."
                )
            first = self.tensors.get(path)
            if first is not None and isinstance(new, NUMBERS) and can_hold(first.dtype, new):
                new = full(first.shape, new, dtype=first.dtype)
            following[path] = new = asarray(new)
            if first is None or first._node.type != new._node.type:
                if not (isinstance(old, NUMBERS) and can_hold(new.dtype, old)):
                    first = asarray(old) if first is None else first
                    raise (DtypeError if first.shape == new.shape else ShapeError)(
                        f"{subject} takes {_named(path)} as {first._node.type}, "
                        f"but returns {new._node.type}.",
                        source=new._node.source,
                        hint="The state of a loop keeps its shapes and dtypes.",
                    )
                widened[path] = new._node.type
        if widened:  # A Python number takes the type that it is to have from then on.
            raise Again(
                lambda: self.tensors.update(
                    {
                        path: full(shape, self.leaves[path], dtype=dtype)
                        for path, (shape, dtype) in widened.items()
                    }
                )
            )
        return [following[path] for path in self.tensors]

    @property
    def parts(self) -> str:
        if list(self.leaves) == [""]:
            return "a single value"
        return f"the parts {list(self.leaves)}"


def can_hold(dtype: Dtype, number: float) -> bool:
    return _KINDS[kind_of(dtype)] >= _KINDS[np.dtype(type(number)).kind]


def _named(path: str) -> str:
    return f"part {path!r} of the state" if path else "the state"
