"""Computed values, and those among them that are in host memory.

A buffer changes only when a step overwrites one that nobody else holds. Its memory returns to a
pool when the last reference goes, so a steady training loop takes no page faults.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import threading
from collections import defaultdict
from typing import Any

import numpy as np

from pullback._base.system import machine, processes
from pullback._graph.types import Array, TensorType, int64

ALIGNMENT = 64
_INTEGER = TensorType((), int64)


# Held while the links between nodes are walked or cut, and while a step fills its new values.
launching = threading.RLock()
processes.hold_over_forks(launching)


class Block:
    """Memory that starts on a cache line, so that no vector straddles two."""

    __slots__ = ("address", "memory", "view", "view_type", "word")
    view: Array

    def __init__(self, memory: Array, address: int) -> None:
        self.memory, self.address = memory, address
        # One int64 is much quicker to reach like this than through NumPy.
        self.word: Any = memory.data.cast("q") if len(memory) == 8 else None
        self.view_type: TensorType | None = None

    @staticmethod
    def allocate(size: int) -> Block:
        machine.require_memory(size + _pool.in_use, "This step, with the tensors that exist,")
        memory = np.empty(size + ALIGNMENT, np.uint8)
        address = ctypes.addressof(ctypes.c_byte.from_buffer(memory.data))  # `.ctypes` is slower.
        skip = -address % ALIGNMENT
        return Block(memory[skip : skip + size], address + skip)


class _Pool:
    """Idle blocks by their size. Buffers take and give them in line, as a step makes hundreds."""

    def __init__(self) -> None:
        self.blocks: defaultdict[int, list[Block]] = defaultdict(list)
        self.total = self.idle = self.peak = 0  # The peak is of what is in use.
        # It is emptied when it holds this much more than is in use.
        self.slack = 64 * 2**20

    @property
    def in_use(self) -> int:
        return self.total - self.idle

    def make_room(self, size: int) -> None:
        """Free idle blocks of other sizes, so that much idle memory never adds to the peak.

        Below the peak they are kept, or a step would free what it needs a moment later.
        """
        self.peak = max(self.peak, self.in_use + size)
        size = min(size, self.total + size - self.peak - self.slack)
        for other, blocks in list(self.blocks.items()) if size > 0 else ():
            with contextlib.suppress(IndexError):
                while size > 0:
                    blocks.pop()
                    self.total, self.idle, size = (
                        self.total - other,
                        self.idle - other,
                        size - other,
                    )


_pool = _Pool()


class Value:
    """The elements of one tensor, on some device. Their copies on others are kept with them."""

    __slots__ = ("_copies", "type")
    _copies: dict[str, Value]
    type: TensorType
    device = "cpu"

    @property
    def copies(self) -> dict[str, Value]:
        if not hasattr(self, "_copies"):
            self._copies = {}
        return self._copies

    def is_first_use(self) -> bool:
        """Note that another device uses this value, and say whether none has before."""
        if is_first := not hasattr(self, "_copies"):
            self._copies = {}
        return is_first

    def view(self) -> Array:
        """Return the elements on the host. They are valid only while this value is held."""
        raise NotImplementedError

    def peek(self, index: tuple[slice, ...]) -> Array:
        """Return some elements on the host. A lazy value does not keep what it reads for that."""
        return self.view()[index]

    def integer(self) -> int:
        """Return the one element of a value of integers."""
        return int(self.view())

    def twin(self) -> Value:
        """Return the same elements in a way that does not keep a step from overwriting them."""
        return self


class Buffer(Value):
    """A value in host memory, in row-major order."""

    __slots__ = ("_size", "address", "block")

    def __init__(self, type: TensorType, size: int = 0) -> None:
        """`size` is the type's count of bytes, if the caller has it at hand."""
        size = size or math.prod(type.shape) * type.dtype.itemsize
        try:
            self.block = block = _pool.blocks[size].pop()
            _pool.idle -= size
        except IndexError:
            _pool.make_room(size)
            self.block = block = Block.allocate(size)
            _pool.total += size
        self.type, self._size, self.address = type, size, block.address

    @classmethod
    def copy_of(cls, array: Array) -> Buffer:
        buffer = cls(TensorType(array.shape, array.dtype))
        buffer.view()[...] = array
        return buffer

    @staticmethod
    def of_integer(number: int) -> Buffer:
        buffer = Buffer(_INTEGER, 8)
        buffer.block.word[0] = number
        return buffer

    def view(self) -> Array:
        return np.ndarray(self.type.shape, self.type.dtype, self.block.memory)

    def own_view(self) -> Array:
        """Return a view that is kept with the memory, for the next batch. Hand it to nobody."""
        if (block := self.block).view_type is not self.type:
            block.view, block.view_type = self.view(), self.type
        return block.view

    def integer(self) -> int:
        word = self.block.word
        return word[0] if word and self.type.dtype.kind == "i" else int(self.view())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the attributes would have this one's address, and would end up in the pool."""
        return Buffer.copy_of, (self.view(),)

    def __del__(self, pool: _Pool = _pool) -> None:  # Globals may go before the last buffers do.
        try:
            size = self._size
        except AttributeError:  # The allocation failed.
            return
        pool.blocks[size].append(self.block)
        pool.idle = idle = pool.idle + size
        if idle > pool.slack and idle > pool.in_use + pool.slack:
            pool.blocks.clear()
            pool.total = pool.peak = pool.in_use
            pool.idle = 0
