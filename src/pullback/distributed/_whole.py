"""Bringing sharded tensors together for a file, without holding them all in memory."""

import tempfile
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from pullback import _cluster
from pullback._backends.sharded import Sharded
from pullback._graph.types import Array
from pullback._runtime import pending
from pullback._storage.mapping import mapped
from pullback._tensor.tensor import Tensor
from pullback.distributed import _messages


def has_sharded(tensors: Iterable[Tensor]) -> bool:
    return any(isinstance(pending.read(x), Sharded) for x in tensors)


def write_whole(tensors: Mapping[str, Tensor], write: Callable[[dict[str, Array]], None]) -> None:
    """If any is sharded, rank 0 writes. The others wait, or they might read an older file."""
    arrays = arrays_to_write(tensors)

    def own_share() -> None:
        if arrays is not None:
            write(arrays)

    if has_sharded(tensors.values()):
        _messages.on_all("the writing of sharded weights", own_share)
    else:
        own_share()


def arrays_to_write(tensors: Mapping[str, Tensor]) -> dict[str, Array] | None:
    """Return the tensors' elements, which are valid while the tensors stay as they are.

    If any is sharded, all ranks must call this. Rank 0 gets views of a temporary file, and the
    others get None.
    """
    values = {name: pending.read(x) for name, x in tensors.items()}
    if not has_sharded(tensors.values()):
        return {name: value.view() for name, value in values.items()}
    if _cluster.rank:
        for value in values.values():
            value.view()
        return None
    with tempfile.TemporaryFile() as file:
        for value in values.values():
            file.write(np.ascontiguousarray(value.view()).reshape(-1).view(np.uint8).data)
        return dict(zip(values, mapped(file, [x.type for x in values.values()]), strict=True))
