"""Pointing functions at the copy of a tree that holds them.

A module may hold `lambda x: x * self.weight`. In a copy of it, that must use the copy's weight.
"""

import functools
from types import CellType, FunctionType, MethodType
from typing import Any

from pullback._base import trees


class Redirection:
    """`copies` maps the ids of originals to their copies."""

    def __init__(self, copies: dict[int, Any]) -> None:
        self._copies = copies
        self._done = {id(copy): copy for copy in copies.values()} | copies

    def of(self, value: Any) -> Any:
        """Return `value`, or one like it that reaches the copies where it reaches originals."""
        if id(value) in self._done or not self._reaches_an_original(value):
            return self._done.get(id(value), value)
        if isinstance(value, CellType):  # Made first and filled later, as a function may recurse.
            cell = self._done[id(value)] = CellType()
            cell.cell_contents = self.of(value.cell_contents)
        elif trees.readers[type(value)]:
            self._done[id(value)] = value
            parts = {key: self.of(x) for key, x in trees.children(value).items()}
            self._done[id(value)] = trees.with_children(value, parts)
        else:
            self._done[id(value)] = _rebuilt(value, *map(self.of, _parts_of(value)))
        return self._done[id(value)]

    def _reaches_an_original(self, value: Any) -> bool:
        stack, seen = [value], set()
        while stack:
            if id(value := stack.pop()) in self._copies:
                return True
            if id(value) not in seen:
                seen.add(id(value))
                stack += _parts_of(value)
        return False


def _parts_of(value: Any) -> list[Any]:
    """Return the values through which a callable, or something that it holds, reaches others."""
    if isinstance(value, FunctionType):
        return [value.__defaults__, value.__kwdefaults__, value.__closure__]
    if isinstance(value, CellType):
        return [] if value == CellType() else [value.cell_contents]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    return list(trees.children(value).values())


def _rebuilt(value: Any, *parts: Any) -> Any:
    if isinstance(value, MethodType):
        return MethodType(*parts)
    if isinstance(value, functools.partial):
        return functools.partial(parts[0], *parts[1], **parts[2])
    function = FunctionType(value.__code__, value.__globals__, closure=parts[2])
    function.__defaults__, function.__kwdefaults__ = parts[:2]
    vars(function).update(vars(value))
    return function
