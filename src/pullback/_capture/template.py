"""The form of a compiled call's result, from which each replay makes a new one."""

from collections.abc import Sequence
from typing import Any

from pullback._base import trees


class Reference:
    """Stands for one of a call's tensors, or one of its survey's values."""

    def __init__(self, position: int, is_tensor: bool) -> None:
        self.position, self.is_tensor = position, is_tensor
        self.kind: type | None = None  # The class of a new tensor, if it is a subclass.

    def __repr__(self) -> str:
        return f"{'tensor' if self.is_tensor else 'value'} {self.position}"


class Template:
    """A tree with references among its leaves. It is walked once, and its parts noted by id."""

    def __init__(self, tree: Any) -> None:
        self.tree = tree
        self._references: dict[int, Reference] = {}
        self._mutable: dict[int, Any] = {}
        self._tuples: dict[int, tuple[Any, ...]] = {}  # Each comes after those within it.
        self._links: list[tuple[int, Any, int]] = []  # A mutable owner, a key and a child.
        self._note(tree)

    def filled(self, tensors: Sequence[Any], values: Sequence[Any]) -> Any:
        made = {
            identity: (tensors if reference.is_tensor else values)[reference.position]
            for identity, reference in self._references.items()
        }
        for identity, reference in self._references.items():
            if reference.kind:
                made[identity].__class__ = reference.kind
        for identity, container in self._mutable.items():
            made[identity] = trees.shallow_copy(container)
        for identity, items in self._tuples.items():
            made[identity] = trees.like_tuple(items, [made.get(id(x), x) for x in items])
        for owner, key, child in self._links:
            trees.set_child(made[owner], key, made[child])
        return made.get(id(self.tree), self.tree)

    def _note(self, value: Any) -> bool:
        """Return whether each result has another object in this one's place."""
        if isinstance(value, Reference):
            self._references[id(value)] = value
        elif trees.readers[type(value)] is None:
            return False
        elif isinstance(value, tuple):
            for child in value:
                self._note(child)
            self._tuples[id(value)] = value
        elif id(value) not in self._mutable:
            self._mutable[id(value)] = value
            for key, child in trees.children(value).items():
                if self._note(child):
                    self._links.append((id(value), key, id(child)))
        return True
