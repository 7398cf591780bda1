"""Messages between the ranks' Python: JSON and named arrays. Nothing is pickled."""

import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from pullback._backends.sharded import Sharded
from pullback._base.errors import StorageError
from pullback._cluster import meetings
from pullback._graph.types import Array
from pullback._runtime import pending
from pullback._tensor.collective import catch_up
from pullback._tensor.tensor import Tensor


class Message(NamedTuple):
    content: Any
    arrays: dict[str, Array]


def gather(purpose: str, content: Any = None, arrays: Mapping[str, Any] = {}) -> list[Message]:
    """Return each rank's message. `purpose` says, for an error, where the rank is."""
    catch_up()
    return list(map(_decoded, meetings.gather(purpose, _encoded(content, arrays))))


def broadcast(purpose: str, content: Any = None, arrays: Mapping[str, Any] = {}) -> Message:
    """Return rank 0's message."""
    catch_up()
    return _decoded(meetings.broadcast(purpose, _encoded(content, arrays)))


def highest(purpose: str, vote: int) -> int:
    return int(max(message.content for message in gather(purpose, vote)))


def on_all(purpose: str, action: Callable[[], Any]) -> list[Any]:
    """Return each rank's result. If the store fails one of them, all raise."""
    try:
        own = [action(), None]
    except StorageError as error:
        gather(purpose, [None, error.args[0]])
        raise
    results = [message.content for message in gather(purpose, own)]
    for rank, (_, failure) in enumerate(results):
        if failure:
            raise StorageError(f"On rank {rank}: {failure}")
    return [result for result, _ in results]


def digests(values: Mapping[str, Any]) -> dict[str, str]:
    """Return a short text for each tensor or array, which is equal only for equal ones."""
    return {name: f"{x.dtype}{list(x.shape)} #{_digest(x)}" for name, x in values.items()}


def _digest(value: Any) -> str:
    if isinstance(value, Tensor) and isinstance(held := pending.read(value), Sharded):
        return f"sharded {held.serial}"  # There is one such tensor, and not one on each rank.
    return hashlib.sha256(np.asarray(value).tobytes()).hexdigest()[:32]


def _encoded(content: Any, values: Mapping[str, Any]) -> bytes:
    arrays = {name: np.asarray(value) for name, value in values.items()}
    types = [(name, x.dtype.name, x.shape) for name, x in arrays.items()]
    head = json.dumps([content, types]).encode()
    return b"".join([head, b"\n", *(x.tobytes() for x in arrays.values())])


def _decoded(data: bytes) -> Message:
    start = data.index(b"\n") + 1
    content, types = json.loads(data[:start])
    arrays = {}
    for name, dtype, shape in types:
        arrays[name] = np.ndarray(shape, dtype, data, start)
        start += arrays[name].nbytes
    return Message(content, arrays)
