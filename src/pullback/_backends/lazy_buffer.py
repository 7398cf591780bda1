"""A value in host memory that is made when something first needs its elements."""

import weakref
from collections.abc import Callable
from typing import Any

from pullback._backends.buffer import Buffer
from pullback._graph.types import Array, TensorType

unread: weakref.WeakSet["LazyBuffer"] = weakref.WeakSet()


class LazyBuffer(Buffer):
    """`fill` writes the elements into an array, or raises."""

    __slots__ = ("__weakref__", "_fill")

    def __init__(self, type: TensorType, fill: Callable[[Array], None]) -> None:
        self.type, self._fill = type, fill
        unread.add(self)

    def __getattr__(self, name: str) -> Any:
        if name not in ("block", "address"):
            raise AttributeError(name)
        filled = Buffer(self.type)
        self._fill(filled.view())
        self.block, self.address, self._size = filled.block, filled.address, filled._size
        del filled._size, self._fill  # Now this one returns the memory to the pool.
        unread.discard(self)
        return getattr(self, name)
