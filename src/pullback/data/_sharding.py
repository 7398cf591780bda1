"""What a loader needs in order to share its batches out among several processes."""

import zlib
from typing import Any

import numpy as np

from pullback._cluster.errors import RankError
from pullback._graph.types import Array
from pullback._tensor.applying import from_array
from pullback._tensor.tensor import Tensor
from pullback.data._fields import fields_of, has_fields, with_fields
from pullback.data._sources import Stream
from pullback.distributed import _messages


def common_seed(seed: int, source: Any, batch_size: int, ordering: list[Array | None]) -> int:
    """Return rank 0's seed, once it is sure that all ranks cut the same batches."""
    length = "a stream" if isinstance(source, Stream) else f"{len(source)} samples"
    sums = [f"{zlib.crc32(x.tobytes()):08x}" for x in ordering if x is not None]
    order = f", with weights or lengths #{'-'.join(sums)}" * bool(sums)
    own = [seed, f"{length} in batches of {batch_size}{order}"]
    (seed, first), *others = (x.content for x in _messages.gather("a new Loader", own))
    for rank, (_, other) in enumerate(others, 1):
        if other != first:
            raise RankError(
                f"This loader has {first} on rank 0, but {other} on rank {rank}.",
                hint="Give every rank all the data. If you split it yourself, pass shard=False.",
            )
    return int(seed)


def emptied(batch: Any) -> Any:
    """Return a batch of the same form with no samples."""
    if has_fields(batch):
        return with_fields(batch, [emptied(field) for field in fields_of(batch).values()])
    if isinstance(batch, Tensor) and batch.ndim:
        return from_array(np.empty((0, *batch.shape[1:]), batch.dtype))
    return [] if isinstance(batch, list) else batch
