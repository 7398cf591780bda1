"""Giving spawned workers a data set's arrays through mapped files, so that they share one copy."""

import mmap
import os
import pickle
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from pullback._base.system import files
from pullback._graph.types import Array
from pullback.data._errors import DataError

_LEAST_SHARED, _CHUNK, _ALIGNMENT, _PROBES = 1024, 2**20, 64, 256

Span = tuple[int, int]  # The start and the end of a buffer in a file.


class Memory:
    """The bytes under an array. They are pickled as the file that they map, or else out of band."""

    def __init__(self, array: Array) -> None:
        self.array, self.start = array, byte_bounds(array)[0]
        self.bytes = np.asarray(array).reshape(-1, order="A").view(np.uint8)
        self.mapping = _mapping_of(array, self.bytes)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.mapping:
            return np.memmap, self.mapping
        return np.frombuffer, (pickle.PickleBuffer(self.bytes.data), np.uint8)


def _mapping_of(array: Array, content: Array) -> tuple[Any, ...] | None:
    """Return the arguments with which `np.memmap` maps the same bytes again, if it can."""
    if not isinstance(array, np.memmap) or not isinstance(array.base, mmap.mmap):
        return None
    if array.filename is None or array.mode == "c":  # The file lacks what was written in that mode.
        return None
    mode = "r" if array.mode == "r" else "r+"
    arguments: Any = (os.fspath(array.filename), np.uint8, mode, array.offset, content.shape)
    try:
        again = np.memmap(*arguments[:2], "r", *arguments[3:])
    except (OSError, ValueError):  # It was removed or cut short.
        return None
    # Another file may have taken its name. Runs of 16 bytes, so that no number is seen in part.
    starts = np.linspace(0, len(content) - 1, _PROBES, dtype=np.int64)
    probes = np.maximum(starts[:, None] - np.arange(16), 0)
    return arguments if np.array_equal(again[probes], content[probes]) else None


def reduce_array(array: Array, known: dict[int, Memory]) -> Any:
    """Return how to pickle an array as a view of its memory, which `known` keeps for others."""
    if array.dtype.hasobject or not array.size:
        return NotImplemented
    root = array
    base: Any = array
    while (base := getattr(base, "base", None)) is not None:
        root = base if isinstance(base, np.ndarray) else root
    is_in_a_file = isinstance(root, np.memmap)
    if not is_in_a_file and array.nbytes < _LEAST_SHARED:
        return NotImplemented
    is_a_block = array.flags.forc and array.nbytes < root.nbytes
    if root.dtype.hasobject or (is_a_block and not is_in_a_file):
        root = array
    if not root.flags.forc:
        return NotImplemented
    if id(root) not in known:
        known[id(root)] = Memory(root)
    offset = array.__array_interface__["data"][0] - known[id(root)].start
    layout = array.shape, array.dtype, offset, array.strides
    return _view, (type(array), known[id(root)], *layout, array.flags.writeable)


def _view(
    kind: Any, memory: Array, shape: Any, dtype: Any, offset: int, strides: Any, is_writable: bool
) -> Any:
    array = np.ndarray(shape, dtype, memory, offset, strides).view(kind)
    array.flags.writeable &= is_writable
    return array


class BufferFile:
    """A temporary file for a pickle's buffers. It is kept between epochs, and mostly only read."""

    def __init__(self) -> None:
        self._file = tempfile.NamedTemporaryFile(prefix="pullback-arrays-", buffering=0)  # noqa: SIM115
        self.path = self._file.name
        weakref.finalize(self, self._file.close)

    def update(self, buffers: list[pickle.PickleBuffer]) -> list[Span]:
        """Write whatever differs from the file, which no worker may have mapped meanwhile."""
        spans, end = [], 0
        for content in (buffer.raw() for buffer in buffers):
            start = end + -end % _ALIGNMENT
            spans.append((start, end := start + len(content)))
            for first in range(0, len(content), _CHUNK):
                self._update(start + first, bytes(content[first : first + _CHUNK]))
        return spans

    def _update(self, position: int, content: bytes) -> None:
        self._file.seek(position)
        if self._file.read(len(content)) != content:
            self._file.seek(position)
            try:
                while content:
                    content = content[self._file.write(content) :]
            except OSError as error:
                raise DataError(
                    f"Cannot write the arrays for the workers to {self.path}: {error.strerror}.",
                    hint="Set TMPDIR to a folder with room, or open the arrays with "
                    "np.load(path, mmap_mode='r'), which needs no copy.",
                ) from None


def mapped_buffers(path: str, spans: list[Span]) -> list[Any]:
    """Map a `BufferFile` copy-on-write, so that a worker's changes stay its own."""
    if not any(end for _, end in spans):
        return [bytearray() for _ in spans]
    with files.open_to_read(Path(path)) as file:
        whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    return [whole[start:end] for start, end in spans]
