"""Values of which each rank holds a part. A program that reads one runs on all ranks together."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from pullback import _cluster
from pullback._backends.buffer import Buffer, Value
from pullback._cluster import meetings
from pullback._graph.types import Array, TensorType, is_inexact

# Every rank holds the whole of a tensor with fewer elements.
LEAST_SHARDED = 2**12

_serials = itertools.count()


class Partition(NamedTuple):
    """A tensor cut along `axis` into equal parts for `ranks`, the last ones padded with zeros."""

    type: TensorType
    axis: int
    ranks: int

    @staticmethod
    def of(type: TensorType, count: int) -> "Partition | None":
        """It follows from the type alone, so a weight, its gradient and its moments line up."""
        if not is_inexact(type.dtype) or type.size < LEAST_SHARDED:
            return None
        even = (axis for axis, length in enumerate(type.shape) if length % count == 0)
        return Partition(type, next(even, type.shape.index(max(type.shape))), count)

    @property
    def length(self) -> int:
        return -(-self.type.shape[self.axis] // self.ranks)

    @property
    def part_type(self) -> TensorType:
        return self._with_length(self.length)

    @property
    def padded_type(self) -> TensorType:
        return self._with_length(self.length * self.ranks)

    def span(self, rank: int) -> range:
        """Return the positions along the axis that a rank holds."""
        return range(self.type.shape[self.axis])[rank * self.length : (rank + 1) * self.length]

    def slices(self, span: range) -> tuple[slice, ...]:
        return (*[slice(None)] * self.axis, slice(span.start, span.stop))

    def own_part(self, whole: Value) -> Buffer:
        """Return this rank's part of a value. A lazy one stays so."""
        span, part = self.span(_cluster.rank), Buffer(self.part_type)
        part.view()[self.slices(range(len(span), self.length))] = 0
        part.view()[self.slices(range(len(span)))] = whole.peek(self.slices(span))
        return part

    def _with_length(self, length: int) -> TensorType:
        shape = self.type.shape
        return TensorType((*shape[: self.axis], length, *shape[self.axis + 1 :]), self.type.dtype)


class Sharded(Value):
    """`part` is this rank's. All ranks make these in one order, so `serial` names one on all."""

    __slots__ = ("part", "partition", "serial")
    device = "several ranks"

    def __init__(self, partition: Partition, part: Any, serial: int | None = None) -> None:
        self.type, self.partition, self.part = partition.type, partition, part
        self.serial = next(_serials) if serial is None else serial

    def twin(self) -> Value:
        return Sharded(self.partition, self.part.twin(), self.serial)

    def view(self) -> Array:
        """Gather the parts. All ranks must ask for that together."""
        own, partition = np.ascontiguousarray(self.part.view()), self.partition
        meetings.gather(f"a read of {meetings.SHARDED} tensor {self.serial}, a {self.type}")
        data = meetings.link().on_host("gather", own.reshape(-1).view(np.uint8))
        parts = data.view(own.dtype).reshape(-1, *own.shape)
        whole = np.concatenate(parts, partition.axis)
        return np.ascontiguousarray(whole[partition.slices(range(self.type.shape[partition.axis]))])


class BatchField(Buffer):
    """A field of a batch. Every rank has it, and a sharded program gives each some of its rows."""

    __slots__ = ()
