"""The form of a compiled call's result, from which each replay makes a new one."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pullback._base import trees
from pullback._capture.proof import Unprovable, is_immutable


class Lazy:
    """A part of a result that a replay builds only if someone calls `get`."""

    __slots__ = ("get",)

    def __init__(self, get: Callable[[], Any]) -> None:
        self.get = get


class _Slot(NamedTuple):
    number: int


_readers = trees.Readers(lambda kind: None if kind is _Slot else trees.readers[kind])


class Template:
    """A tree with gaps. `slot_of` numbers each object that a replay supplies, and is else None."""

    def __init__(self, tree: Any, slot_of: Callable[[Any], int | None]) -> None:
        flat = trees.flatten(tree, trees.stopping_at(lambda x: slot_of(x) is not None), whole=True)
        gaps: dict[int, Any] = {}
        for n in flat.leaves():
            if (slot := slot_of(value := flat.values[n])) is not None:
                gaps[n] = _Slot(slot)
            elif type(value) is Lazy:
                gaps[n] = Template(value.get(), slot_of)
            elif not (is_immutable(value) or isinstance(value, type)):
                raise Unprovable(f"a new {type(value).__name__} in the result")
        self._flat = flat = trees.flatten(flat.unflatten(gaps), _readers, whole=True)
        self._slots = [(n, x.number) for n, x in enumerate(flat.values) if type(x) is _Slot]
        self._lazy = [(n, x) for n, x in enumerate(flat.values) if type(x) is Template]

    def filled(self, objects: Mapping[int, Any]) -> Any:
        new = {n: objects[slot] for n, slot in self._slots}
        for n, template in self._lazy:
            new[n] = Lazy(functools.partial(template.filled, objects))
        return new[0] if 0 in new else self._flat.unflatten(new)
