"""Computed values, and those among them that are in host memory.

A buffer is written once. Its memory returns to a pool when the last reference goes, so a steady
training loop asks the system for nothing and takes no page faults.
"""

from __future__ import annotations

import ctypes
import math
import threading
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from pullback._base import machine
from pullback._graph.types import Array, TensorType

ALIGNMENT = 64


# Held from the moment that tensors are given a device's empty values until they are filled.
launching = threading.RLock()


class Block(NamedTuple):
    """Memory that starts on a cache line, so that no vector straddles two."""

    memory: Array
    address: int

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
        self.total = self.idle = 0
        # It is emptied when it holds this much more than is in use.
        self.slack = 64 * 2**20

    @property
    def in_use(self) -> int:
        return self.total - self.idle


_pool = _Pool()


class Value:
    """The elements of one tensor, on some device. They never change, so their copies are kept."""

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

    def twin(self) -> Value:
        """Return the same elements in a way that does not keep a step from overwriting them."""
        return self


class Buffer(Value):
    """A value in host memory, in row-major order."""

    __slots__ = ("_size", "block")

    def __init__(self, type: TensorType, size: int = 0) -> None:
        """`size` is the type's count of bytes, if the caller has it at hand."""
        size = size or math.prod(type.shape) * type.dtype.itemsize
        try:
            self.block = _pool.blocks[size].pop()
            _pool.idle -= size
        except IndexError:
            self.block = Block.allocate(size)
            _pool.total += size
        self.type, self._size = type, size

    @staticmethod
    def copy_of(array: Array) -> Buffer:
        buffer = Buffer(TensorType(array.shape, array.dtype))
        buffer.view()[...] = array
        return buffer

    def view(self) -> Array:
        return np.ndarray(self.type.shape, self.type.dtype, self.block.memory)

    def __del__(self, pool: _Pool = _pool) -> None:  # Globals may go before the last buffers do.
        try:
            size = self._size
        except AttributeError:  # The allocation failed.
            return
        pool.blocks[size].append(self.block)
        pool.idle = idle = pool.idle + size
        if idle > pool.slack and idle > pool.in_use + pool.slack:
            pool.blocks.clear()
            pool.total, pool.idle = pool.in_use, 0
