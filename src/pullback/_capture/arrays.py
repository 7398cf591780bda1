"""Tensors that stand in for the NumPy arrays among a call's arguments."""

from typing import Any

import numpy as np

from pullback._base import trees
from pullback._graph.types import DTYPES
from pullback._tensor.creation import asarray
from pullback._tensor.tensor import Tensor

_SEARCHED = (np.ndarray, tuple, list, dict)


def has_arrays(*arguments: Any) -> bool:
    queue, seen = list(arguments), set()
    for value in queue:
        if isinstance(value, _SEARCHED) and id(value) not in seen:
            if isinstance(value, np.ndarray):
                return True
            seen.add(id(value))
            queue += value.values() if isinstance(value, dict) else value
    return False


class StandIns:
    """A container that holds an array is copied. What the call does to a copy is passed back."""

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}
        self._made: list[tuple[Any, Any, Any]] = []  # An original, its copy, and what that held.

    def for_arrays_in(self, value: Any, depth: int = -1) -> Any:
        if not isinstance(value, _SEARCHED):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # For now, in case it contains itself.
            self._copies[id(value)] = self._copy(value, depth)
        return self._copies[id(value)]

    def write_back(self) -> None:
        originals = {id(copy): original for original, copy, _ in self._made}
        for original, copy, before in self._made:
            if isinstance(copy, Tensor):
                if copy._node is not before:
                    original[...] = np.asarray(copy)
            elif _identities(after := trees.children(copy)) != _identities(before):
                restored = {key: originals.get(id(child), child) for key, child in after.items()}
                original.clear()
                if isinstance(original, list):
                    original.extend(restored.values())
                else:
                    original.update(restored)

    def _copy(self, value: Any, depth: int) -> Any:
        if isinstance(value, np.ndarray):
            if value.dtype not in DTYPES:
                return value
            tensor = asarray(value)
            self._made.append((value, tensor, tensor._node))
            return tensor
        items, depth = trees.children(value), trees.deeper(depth)
        done = {id(child): self.for_arrays_in(child, depth) for child in items.values()}
        if all(done[id(child)] is child for child in items.values()):
            return value
        copy = trees.transform(value, lambda leaf: leaf, done)
        self._made.append((value, copy, trees.children(copy)))
        return copy


def _identities(items: dict[Any, Any]) -> list[tuple[Any, int]]:
    return [(key, id(child)) for key, child in items.items()]
