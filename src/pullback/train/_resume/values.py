"""A snapshot's tensors, each read from its file when something first needs its elements."""

import contextlib
import functools
import tempfile
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from pullback._backends.buffer import Value
from pullback._backends.lazy_buffer import LazyBuffer
from pullback._backends.sharded import Sharded
from pullback._base.errors import PullbackError
from pullback._graph.types import Array, TensorType
from pullback._runtime import pending
from pullback._storage.container import Format
from pullback._storage.folder import Folder
from pullback._storage.reading import StoredFile
from pullback._tensor.tensor import Tensor

# More than this is not held while training goes on, since each step would then need new memory.
MOST_HELD = 2**27

_SPILLED = Format("trial", version=1)
unread: weakref.WeakSet[LazyBuffer] = weakref.WeakSet()  # What may still need its file.


def size_of(values: Mapping[str, Any]) -> int:
    return sum(x.size * x.dtype.itemsize for x in values.values())


def small_names(values: Mapping[str, Any]) -> list[str]:
    """Name what any resume needs at once: NumPy's arrays and the random state."""
    return [k for k, x in values.items() if not isinstance(x, Tensor) or "progress.random" in k]


def lazy(file: StoredFile, name: str) -> LazyBuffer:
    entry = file.entries[name]
    value = LazyBuffer(
        TensorType(entry.shape, entry.dtype), functools.partial(file.read_into, name)
    )
    unread.add(value)
    return value


def values_of(file: StoredFile, names: list[str]) -> dict[str, Any]:
    """Those in `names` are read now."""
    later = {name: lazy(file, name) for name in file.entries if name not in names}
    return later | {name: file.peek(name) for name in names}


def withheld(values: Mapping[str, Any], error: Callable[[], Exception]) -> dict[str, Any]:
    """Return values whose tensors raise an error if they are read."""

    def refuse(target: Array) -> None:
        raise error()

    def type_of(value: Any) -> TensorType:
        return value.type if isinstance(value, Value) else TensorType(value.shape, value.dtype)

    return {name: LazyBuffer(type_of(x), refuse) for name, x in values.items()}


def read_all() -> None:
    """Read what is still held of any snapshot, before its file can go. An error comes at a use."""
    for buffer in list(unread):
        with contextlib.suppress(PullbackError):
            buffer.view()
        unread.discard(buffer)


def as_arrays(values: Mapping[str, Any]) -> tuple[dict[str, Array], list[Any]]:
    """Return views of the values, and what must be held for as long as those are used."""
    pending.barrier()
    buffers = {name: pending.read(x) for name, x in values.items() if isinstance(x, Tensor)}
    return {**values, **{name: x.view() for name, x in buffers.items()}}, list(buffers.values())


def spill(values: dict[str, Any]) -> None:
    """Move values to a temporary file, if they are too large to hold."""
    tensors = {
        name: x
        for name, x in values.items()
        if isinstance(x, Tensor) and not isinstance(x._node.value, Sharded)
    }
    if size_of(tensors) <= MOST_HELD:
        return
    arrays, _held = as_arrays(tensors)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = Folder(scratch)
        folder.write_with("values", lambda path: _SPILLED.write(path, None, arrays))
        values |= values_of(StoredFile(folder, "values", _SPILLED), [])
