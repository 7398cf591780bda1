"""Meetings of all ranks.

Each begins with a header of one size, in which every rank says what it has come for. Ranks that
are out of step then get an error that says so, where Gloo would hang or mix up their data.
"""

import atexit
import functools
import importlib.util
import os
import struct
import sys
import zlib
from collections import defaultdict
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from pullback import _cluster
from pullback._base.errors import MissingExtraError
from pullback._base.extras import install_command
from pullback._cluster.errors import BYSTANDER, LostRankError, RankError, require_ranks
from pullback._cluster.launchers import JOINED
from pullback._cluster.waiting import Wait
from pullback._graph.types import Array, TensorType

# The purpose, the length of the rank's data, and the data itself if it fits.
_INLINE = 888
_HEADER = struct.Struct(f"<128sQ{_INLINE}s")
BUCKET_BYTES = 32 * 2**20
SHARDED = "sharded"  # It is in the purpose of every meeting for work on sharded tensors.
_QUIET_SECONDS_AT_THE_START, _QUIET_SECONDS = 20, 120  # A longer wait is told of.
_LEAVING = "the end of its script"
_REDUCTIONS: dict[str, Any] = {"sum": np.add, "min": np.minimum, "max": np.maximum}
_EXIT_CODES: dict[type, int] = {LostRankError: BYSTANDER, KeyboardInterrupt: 130}

Buckets = list[list[int]]

_has_parted = False  # Whether a rank has come to leave, which all the others then know.


@functools.cache
def link() -> ModuleType:
    """Join the other ranks, the first time."""
    require_ranks()
    if not importlib.util.find_spec("jax"):
        raise MissingExtraError(
            "Several processes need JAX.", hint=f"Run: {install_command('xla')}"
        )
    from pullback._cluster import link

    text = (
        f"Rank {_cluster.rank} of {_cluster.size} is waiting for the other ranks to start, at "
        f"{_cluster.own.coordinator}. For a process that works alone, set PULLBACK_WORLD_SIZE=1."
    )
    with Wait(text, _QUIET_SECONDS_AT_THE_START):
        link.join(_cluster.own)
    os.environ[JOINED] = "1"
    atexit.register(_leave, os.getpid())
    return link


def gather(purpose: str, data: bytes = b"") -> list[bytes]:
    """Return every rank's data."""
    lengths, parts = _meet(purpose, data)
    if max(lengths) > _INLINE:
        rows = _in_pieces("gather", data, max(lengths))
        parts = [row.tobytes() for row in rows]
    return [part[:length] for part, length in zip(parts, lengths, strict=True)]


def broadcast(purpose: str, data: bytes) -> bytes:
    """Return rank 0's data."""
    data = b"" if _cluster.rank else data
    (length, *_), (first, *_) = _meet(purpose, data)
    return (first if length <= _INLINE else _in_pieces("sum", data, length).tobytes())[:length]


def reduce(kind: str, arrays: Sequence[Array]) -> list[Array]:
    """Return each array's sum, minimum or maximum over the ranks, with the same bits on all."""
    types = tuple(TensorType(array.shape, array.dtype) for array in arrays)
    purpose, buckets = plan(kind, types)
    flat = packed(np, arrays, buckets)
    if sum(values.nbytes for values in flat) <= _INLINE:
        parts, start = gather(purpose, b"".join(values.tobytes() for values in flat)), 0
        for number, values in enumerate(flat):
            theirs = [np.frombuffer(part, values.dtype, len(values), start) for part in parts]
            flat[number], start = functools.reduce(_REDUCTIONS[kind], theirs), start + values.nbytes
    else:
        gather(purpose)
        flat = [link().on_host(kind, values) if len(values) else values for values in flat]
    return unpacked(flat, buckets, types)


@functools.lru_cache(maxsize=256)
def plan(kind: str, types: tuple[TensorType, ...]) -> tuple[str, Buckets]:
    """Return a reduction's purpose, and the positions of the arrays that travel together."""
    buckets: defaultdict[Any, Buckets] = defaultdict(list)
    room: dict[Any, int] = {}
    for position, type in enumerate(types):
        if room.get(type.dtype, -1) < type.nbytes:
            buckets[type.dtype].append([])
            room[type.dtype] = BUCKET_BYTES
        buckets[type.dtype][-1].append(position)
        room[type.dtype] -= type.nbytes
    what = ", ".join(map(str, types))
    if len(what) > 60:
        what = f"{len(types)} tensors, with shapes of checksum {zlib.crc32(what.encode()):08x}"
    return f"the {kind} of {what}", [bucket for each in buckets.values() for bucket in each]


def packed(library: ModuleType, arrays: Sequence[Any], buckets: Buckets) -> list[Any]:
    return [library.concatenate([arrays[n].reshape(-1) for n in bucket]) for bucket in buckets]


def unpacked(flat: Sequence[Any], buckets: Buckets, types: Sequence[TensorType]) -> list[Any]:
    arrays = {}
    for values, bucket in zip(flat, buckets, strict=True):
        start = 0
        for n in bucket:
            arrays[n] = values[start : (start := start + types[n].size)].reshape(types[n].shape)
    return [arrays[n] for n in range(len(types))]


def _meet(purpose: str, data: bytes) -> tuple[list[int], list[bytes]]:
    global _has_parted
    if _has_parted:
        raise LostRankError("Another rank has ended.")
    header = np.frombuffer(_HEADER.pack(purpose.encode(), len(data), data[:_INLINE]), np.uint8)
    exchange = link().on_host
    with Wait(f"Rank {_cluster.rank} is waiting for the other ranks at {purpose}.", _QUIET_SECONDS):
        headers = list(_HEADER.iter_unpack(exchange("gather", header).tobytes()))
    purposes = [text.rstrip(b"\0").decode(errors="replace") for text, _, _ in headers]
    _has_parted = _LEAVING in purposes
    for rank, other in enumerate(purposes):
        if other != purposes[0]:
            raise (LostRankError if _has_parted else RankError)(
                f"The ranks are out of step: rank 0 is at {purposes[0]}, "
                f"but rank {rank} is at {other}.",
                hint="Whatever reads a sharded tensor, or computes with one, must run on all ranks."
                if SHARDED in purposes[0] + other
                else "All ranks must make the same loaders, callbacks and calls, in one order.",
            )
    return [length for _, length, _ in headers], [part for _, _, part in headers]


def _in_pieces(kind: str, data: bytes, length: int) -> Array:
    """Send bytes in pieces of a few sizes, since each is compiled. Gathering gives a row a rank."""
    most = 1 << (BUCKET_BYTES // _cluster.size).bit_length()
    piece = min(most, 1 << (length - 1).bit_length())
    padded = np.zeros((-(-length // piece), piece), np.uint8)
    padded.reshape(-1)[: len(data)] = np.frombuffer(data, np.uint8)
    return np.hstack([link().on_host(kind, row).reshape(-1, piece) for row in padded])


def _leave(process: int) -> None:
    """End with the others. After an error end now: JAX would wait for them, and they for us."""
    if os.getpid() != process:
        return
    error = getattr(sys, "last_value", None)
    if error is None and not _has_parted:
        try:
            gather(_LEAVING)
        except LostRankError as lost:
            error = None if _has_parted else lost
    if error is not None:
        sys.stdout.flush()
        sys.stderr.flush()
        if _has_parted:  # The rank that left is waiting there, with an exit code of its own.
            link().part()
        os._exit(_EXIT_CODES.get(type(error), 1))
