"""Private copies of a function's arguments.

A differentiated function gets tensors of its own, so that the same tensor, where the function only
captures it, is a constant. What the function does to its copies is then done to the originals.
"""

from typing import Any

from pullback._base import trees
from pullback._graph.node import Node
from pullback._runtime.context import node_of, rebind
from pullback._tensor.creation import asarray
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.closures import Redirection
from pullback._transforms.autodiff.structs import REAL, layout_of


class Mirror:
    """Floats and arrays become tensors, except in a module or with `keep_numbers`.

    There they are settings. Those in the fields of a differentiable struct never are. Buffers,
    integers and frozen tensors are shared with the originals, unless `with_state`.
    """

    def __init__(
        self, arguments: tuple[Any, ...], keep_numbers: bool = False, with_state: bool = False
    ) -> None:
        self._with_state = with_state
        self._copies: dict[int, Any] = {}
        self._tensors: list[tuple[Tensor, Tensor, Node]] = []
        self._converted: list[tuple[Tensor, Node]] = []
        self._originals: dict[int, Any] = {}
        # A tensor that is passed twice is two inputs, each with its own partial derivative.
        self.arguments: tuple[Any, ...] = tuple(
            self._private(each) if isinstance(each, Tensor) else self._copy(each, keep_numbers, 1)
            for each in arguments
        )
        self._containers = [
            (self._originals[id(copy)], copy)
            for copy in self._copies.values()
            if not isinstance(copy, Tensor)
        ]
        redirection = Redirection(self._copies)
        for _, copy in self._containers:
            for key, child in trees.children(copy).items():
                if (redirected := redirection.of(child)) is not child:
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
            return tensor.__copy__() if self._with_state else tensor
        copy = +tensor
        self._tensors.append((tensor, copy, copy._node))
        self._originals[id(copy)] = tensor
        return copy

    def _copy(self, value: Any, keep_numbers: bool, depth: int) -> Any:
        reader = trees.readers[type(value)]
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, Tensor):
            copy: Any = self._private(value)
        elif reader is None:
            if keep_numbers or not isinstance(value, REAL):
                return value
            copy = asarray(value)
            self._converted.append((copy, copy._node))
            self._originals[id(copy)] = value
            return copy
        elif isinstance(value, tuple):
            return trees.like_tuple(
                value, [self._copy(child, keep_numbers, trees.deeper(depth)) for child in value]
            )
        else:
            copy = self._copies[id(value)] = trees.shallow_copy(value)
            keep_numbers = keep_numbers or isinstance(value, trees.Struct)
            layout, depth = layout_of(type(value)), trees.deeper(depth)
            for key, child in trees.children(value).items():
                if key not in layout.constants:
                    keep = keep_numbers and key not in layout.variables
                    trees.set_child(copy, key, self._copy(layout.as_real(key, child), keep, depth))
        self._copies[id(value)], self._originals[id(copy)] = copy, value
        return copy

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
