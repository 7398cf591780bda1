"""A value in host memory that is made when something first needs its elements."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from pullback._backends.buffer import Buffer
from pullback._graph.types import Array, TensorType

Index: TypeAlias = tuple[slice, ...]


class LazyBuffer(Buffer):
    """`fill` writes the elements into an array, or raises. `read`, if given, returns some."""

    __slots__ = ("__weakref__", "_fill", "_read")

    def __init__(
        self,
        type: TensorType,
        fill: Callable[[Array], None],
        read: Callable[[Index], Array] | None = None,
    ) -> None:
        self.type, self._fill, self._read = type, fill, read

    @staticmethod
    def zeros(type: TensorType) -> "LazyBuffer":
        zeros = np.broadcast_to(np.zeros((), type.dtype), type.shape)
        return LazyBuffer(type, lambda target: target.fill(0), zeros.__getitem__)

    def peek(self, index: Index) -> Array:
        if not hasattr(self, "_fill"):
            return super().peek(index)
        if self._read:
            return self._read(index)
        self._fill(whole := np.empty(*self.type))
        return whole[index]

    def __getattr__(self, name: str) -> Any:
        if name not in ("block", "address"):
            raise AttributeError(name)
        filled = Buffer(self.type)
        self._fill(filled.view())
        self.block, self.address, self._size = filled.block, filled.address, filled._size
        del filled._size, self._fill, self._read  # Now this one returns the memory to the pool.
        return getattr(self, name)
