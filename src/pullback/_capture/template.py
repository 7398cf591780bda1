"""The form of a compiled call's result, from which each replay makes a new one."""

import collections
import functools
from collections.abc import Callable
from typing import Any

from pullback._base import trees
from pullback._capture.proof import Unprovable, is_immutable


class Lazy:
    """A part of a result that a replay builds only if someone calls `get`."""

    __slots__ = ("get",)

    def __init__(self, get: Callable[[], Any]) -> None:
        self.get = get


class Template:
    """A tree with gaps. `slot_of` numbers each object that a replay supplies, and is else None."""

    def __init__(self, tree: Any, slot_of: Callable[[Any], int | None]) -> None:
        flat = trees.flatten(tree, trees.stopping_at(lambda x: slot_of(x) is not None), whole=True)
        self._values: list[Any] = [None] * len(flat.values)
        self._slots: list[tuple[int, int]] = []
        self._lazy: list[tuple[int, Template]] = []
        for n in flat.leaves():
            if (slot := slot_of(value := flat.values[n])) is not None:
                self._slots.append((n, slot))
            elif type(value) is Lazy:
                self._lazy.append((n, Template(value.get(), slot_of)))
            elif is_immutable(value) or isinstance(value, type):
                self._values[n] = value
            else:
                raise Unprovable(f"a new {type(value).__name__} in the result")
        within: dict[int, list[int]] = {n: [] for n in flat.inner_first}
        for n, owner in enumerate(flat.owners[1:], 1):
            within[owner].append(flat.repeats.get(n, n))
        if any(x is flat.values[n] for n in flat.repeats for x, _ in flat.above(n)):
            raise Unprovable("a result that contains itself")
        self._containers = [
            (n, _builder(flat.values[n], flat.contents[n]), parts) for n, parts in within.items()
        ]

    def filled(self, supply: Callable[[int], Any]) -> Any:
        values = self._values.copy()
        for n, slot in self._slots:
            values[n] = supply(slot)
        for n, template in self._lazy:
            values[n] = Lazy(functools.partial(template.filled, supply))
        for n, build, parts in self._containers:
            values[n] = build(map(values.__getitem__, parts))
        return values[0]


def _builder(container: Any, children: trees.Children) -> Callable[[Any], Any]:
    """Return what makes such a container from its children. It holds none of this one's."""
    kind, keys = type(container), list(children)
    if not is_immutable(tuple(keys)):
        raise Unprovable("a key in the result that may change")
    if kind is list or kind is tuple:
        return kind
    if kind is dict:
        return lambda parts: dict(zip(keys, parts, strict=False))
    if isinstance(container, list | tuple | dict) and getattr(container, "__dict__", None):
        raise Unprovable(f"a {kind.__name__} in the result, with both items and attributes")
    if isinstance(container, tuple):
        return functools.partial(tuple.__new__, kind)
    if isinstance(container, list | dict) and kind is not collections.OrderedDict:
        raise Unprovable(f"a {kind.__name__} in the result")

    def like(original: Any, parts: Any) -> Any:
        copy = trees.shallow_copy(original)
        for key, part in zip(keys, parts, strict=False):
            trees.set_child(copy, key, part)
        return copy

    return functools.partial(like, like(container, [None] * len(keys)))
