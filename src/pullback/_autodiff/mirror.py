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
from pullback._tensor.compilation.compiled import Compiled
from pullback._tensor.context import node_of, rebind
from pullback._tensor.creation import asarray
from pullback._tensor.tensor import Tensor


class Mirror:
    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self._copies: dict[int, Any] = {}
        self._tensors: list[tuple[Tensor, Tensor, Node]] = []
        self._originals: dict[int, Any] = {}
        self.arguments = tuple(self._copy(each, in_module=False) for each in arguments)
        self._containers = [
            (self._originals[id(copy)], copy)
            for copy in self._copies.values()
            if not isinstance(copy, Tensor)
        ]
        for _, copy in self._containers:
            for key, child in trees.children(copy).items():
                if (redirected := self._redirect(child)) is not child:
                    self._originals[id(redirected)] = child
                    trees.set_child(copy, key, redirected)
        self._contents = [trees.children(copy) for _, copy in self._containers]

    def write_back(self) -> None:
        for original, copy, node in self._tensors:
            if copy._node is not node:
                rebind(original, node_of(copy))
        for (original, copy), before in zip(self._containers, self._contents, strict=True):
            after = trees.children(copy)
            changed = [key for key in after if key not in before or after[key] is not before[key]]
            if isinstance(copy, list) and (changed or len(after) != len(before)):
                original[:] = map(self._restore, copy)
                continue
            for key in changed:
                trees.set_child(original, key, self._restore(after[key]))
            for key in before.keys() - after.keys():
                (original if isinstance(original, dict) else vars(original)).pop(key, None)

    def _copy(self, value: Any, in_module: bool) -> Any:
        """Floats and arrays become tensors, except in a module, where they are settings."""
        reader = trees.readers[type(value)]
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, Tensor):
            if not value._is_parameter:
                return value
            copy: Any = +value
            self._tensors.append((value, copy, copy._node))
        elif reader is None:
            if in_module or not isinstance(value, float | np.floating | np.ndarray):
                return value
            return asarray(value)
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
        """Point a module's own methods and closures, such as `lambda x: x * self.w`, at its copy."""
        if isinstance(value, MethodType) and id(value.__self__) in self._copies:
            return MethodType(value.__func__, self._copies[id(value.__self__)])
        if isinstance(value, FunctionType) and value.__closure__:
            cells = tuple(map(self._redirect_cell, value.__closure__))
            if any(new is not old for new, old in zip(cells, value.__closure__, strict=True)):
                function = FunctionType(
                    value.__code__, value.__globals__, value.__name__, value.__defaults__, cells
                )
                function.__kwdefaults__ = value.__kwdefaults__
                return function
        if isinstance(value, functools.partial):
            parts = value.func, value.args, value.keywords
            function, args, keywords = trees.transform(parts, self._redirect, dict(self._copies))
            return functools.partial(function, *args, **keywords)
        if isinstance(value, Compiled):
            return value.calling(
                trees.transform(value.function, self._redirect, dict(self._copies))
            )
        return value

    def _redirect_cell(self, cell: CellType) -> CellType:
        if cell == CellType() or id(cell.cell_contents) not in self._copies:
            return cell
        return CellType(self._copies[id(cell.cell_contents)])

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
