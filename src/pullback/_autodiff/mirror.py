"""Private copies of a function's arguments.

A differentiated function gets tensors of its own, so that the same tensor, where the function only
captures it, is a constant. What the function does to its copies is then done to the originals.
"""

import functools
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from pullback._graph.node import Node
from pullback._tensor import trees
from pullback._tensor.context import node_of, rebind
from pullback._tensor.creation import asarray
from pullback._tensor.tensor import Tensor


class Mirror:
    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self._copies: dict[int, Any] = {}
        self._tensors: list[tuple[Tensor, Tensor, Node]] = []
        self._converted: list[tuple[Tensor, Node]] = []
        self._originals: dict[int, Any] = {}
        # A tensor that is passed twice is two inputs, each with its own partial derivative.
        self.arguments = tuple(
            self._private(each) if isinstance(each, Tensor) else self._copy(each, in_module=False)
            for each in arguments
        )
        self._containers = [
            (self._originals[id(copy)], copy)
            for copy in self._copies.values()
            if not isinstance(copy, Tensor)
        ]
        self._redirected = {id(copy): copy for copy in self._copies.values()} | self._copies
        for _, copy in self._containers:
            for key, child in trees.children(copy).items():
                if (redirected := self._redirect(child)) is not child:
                    self._originals[id(redirected)] = child
                    trees.set_child(copy, key, redirected)
        self._contents = [trees.children(copy) for _, copy in self._containers]

    def as_passed(self) -> tuple[Any, ...]:
        """Return the arguments in containers that the function cannot change, except modules."""
        modules = {id(copy): copy for _, copy in self._containers if isinstance(copy, trees.Struct)}
        arguments: tuple[Any, ...] = trees.transform(self.arguments, lambda leaf: leaf, modules)
        return arguments

    def write_back(self) -> None:
        # A float that was changed in place goes back as the tensor that it has become.
        altered = {id(x) for x, node in self._converted if x._node is not node}
        self._originals = {key: x for key, x in self._originals.items() if key not in altered}
        for original, copy, node in self._tensors:
            if copy._node is not node:
                rebind(original, node_of(copy))
        for (original, copy), before in zip(self._containers, self._contents, strict=True):
            after = trees.children(copy)
            changed = [
                key
                for key, child in after.items()
                if key not in before or child is not before[key] or id(child) in altered
            ]
            if isinstance(copy, list) and (changed or len(after) != len(before)):
                original[:] = map(self._restore, copy)
                continue
            for key in changed:
                trees.set_child(original, key, self._restore(after[key]))
            for key in before.keys() - after.keys():
                (original if isinstance(original, dict) else vars(original)).pop(key, None)

    def _private(self, tensor: Tensor) -> Tensor:
        if not tensor._is_parameter:
            return tensor
        copy = +tensor
        self._tensors.append((tensor, copy, copy._node))
        self._originals[id(copy)] = tensor
        return copy

    def _copy(self, value: Any, in_module: bool) -> Any:
        """Floats and arrays become tensors, except in a module, where they are settings."""
        reader = trees.readers[type(value)]
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, Tensor):
            copy: Any = self._private(value)
        elif reader is None:
            if in_module or not isinstance(value, float | np.floating | np.ndarray):
                return value
            copy = asarray(value)
            self._converted.append((copy, copy._node))
            self._originals[id(copy)] = value
            return copy
        elif isinstance(value, tuple):
            return trees.like_tuple(value, [self._copy(child, in_module) for child in value])
        else:
            copy = self._copies[id(value)] = trees.shallow_copy(value)
            in_module = in_module or isinstance(value, trees.Struct)
            for key, child in reader(value):
                trees.set_child(copy, key, self._copy(child, in_module))
        self._copies[id(value)], self._originals[id(copy)] = copy, value
        return copy

    def _redirect(self, value: Any) -> Any:
        """Point a module's methods and closures, such as `lambda x: x * self.w`, at its copy."""
        if id(value) in self._redirected or not self._reaches_an_original(value, set()):
            return self._redirected.get(id(value), value)
        if isinstance(value, CellType):  # Made first and filled later, as a function may recurse.
            cell = self._redirected[id(value)] = CellType()
            cell.cell_contents = self._redirect(value.cell_contents)
        elif trees.readers[type(value)]:
            self._redirected[id(value)] = trees.transform(value, self._redirect, self._redirected)
        else:
            self._redirected[id(value)] = _rebuilt(value, *map(self._redirect, _parts_of(value)))
        return self._redirected[id(value)]

    def _reaches_an_original(self, value: Any, seen: set[int]) -> bool:
        if id(value) in self._copies or id(value) in seen:
            return id(value) in self._copies
        seen.add(id(value))
        return any(self._reaches_an_original(part, seen) for part in _parts_of(value))

    def _restore(self, value: Any) -> Any:
        """Return a value that the function stored, with originals in the place of copies."""
        if id(value) in self._originals:
            return self._originals[id(value)]
        if isinstance(value, tuple):
            return trees.like_tuple(value, map(self._restore, value))
        self._originals[id(value)] = value
        for key, child in trees.children(value).items():
            trees.set_child(value, key, self._restore(child))
        return value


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
