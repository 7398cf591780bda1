"""Arrays that are views of a file, and passes over them that keep little of it in memory."""

import mmap
import os
import weakref
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from pullback._base.errors import StorageError
from pullback._base.system.files import release_pages

_PIECE = 2**20


class MappedFile(mmap.mmap):
    """A file's bytes, read-only. They follow a write in place, which `require_unchanged` finds."""

    def __new__(cls, file: IO[bytes], name: str) -> "MappedFile":
        return super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_READ)

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._name, self._descriptor = name, os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._first = self._stamp()

    def require_unchanged(self) -> None:
        if self._stamp() != self._first:
            raise StorageError(
                f"{self._name} was overwritten before all of its weights had been read.",
                hint="With several ranks, large weights are read when they are first used. "
                "Write to another path, or remove the file before you write it again.",
            )

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


def pieces(*arrays: NDArray[Any]) -> Iterator[tuple[NDArray[Any], ...]]:
    """Yield matching parts of arrays of one shape, in the order of the first one's memory.

    The pages of a mapped file are handed back after each part.
    """
    first, files = arrays[0], [x for x in map(_file_of, arrays) if x is not None]
    keys: list[Any] = [...]
    if first.nbytes > _PIECE:
        axis = int(np.argmax(np.abs(first.strides) * (np.array(first.shape) > 1)))
        step = max(1, _PIECE * first.shape[axis] // first.nbytes)
        starts = range(0, first.shape[axis], step)
        keys = [(*[slice(None)] * axis, slice(start, start + step)) for start in starts]
    for key in keys:
        yield tuple(array[key] for array in arrays)
        for file in files:
            release_pages(file)


def mapped(file: IO[bytes], types: Iterable[tuple[Any, Any]]) -> Iterator[NDArray[Any]]:
    """Yield views of the arrays that follow each other in a file, by their shapes and dtypes."""
    file.flush()
    memory, start = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), 0
    for shape, dtype in types:
        array = np.ndarray(shape, dtype, memory, start)
        start += array.nbytes
        yield array


def copy_into(target: NDArray[Any], source: NDArray[Any]) -> None:
    if isinstance(file := _file_of(source), MappedFile):
        file.require_unchanged()
    for part, place in pieces(source, target):
        place[...] = part


def are_identical(first: NDArray[Any], second: NDArray[Any]) -> bool:
    is_alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    return is_alike and all(a.tobytes() == b.tobytes() for a, b in pieces(first, second))


def _file_of(array: Any) -> mmap.mmap | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, mmap.mmap) else None
