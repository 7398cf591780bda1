"""What a run does differently on several processes. The loop asks this, and never counts ranks."""

import contextlib
from collections.abc import Mapping
from typing import Any

from pullback import _cluster
from pullback._graph.types import Array
from pullback._tensor.tensor import Tensor
from pullback.distributed import _messages, _shards
from pullback.distributed._whole import arrays_to_write
from pullback.train._events import Event
from pullback.train._step.sums import Sums
from pullback.train._strategy import agreement, sharding
from pullback.train._strategy.agreement import Handler


class OneProcess:
    is_alone = True
    rank, ranks = 0, 1
    is_writer = True  # Whether this process prints, and touches the run folder.
    can_save_after_an_error = True
    parts = 1  # How many ranks each run their Python on a part of a batch.
    shards_on: str | None = None  # The device, if each rank holds a part of each large tensor.

    def active(self) -> contextlib.AbstractContextManager[None]:
        """Fits and evaluations run inside this block."""
        return _shards.batch.changed(parts=self.parts)

    def splits(self, source: Any) -> bool:
        """Whether this rank gets only a part of a source's batches."""
        return self.parts > 1 and getattr(source, "_is_sharded", False)

    def taken(self, batch: Any, source: Any = None) -> Any:
        """Return a batch as a step takes it."""
        return batch

    def after_batch(self, sums: Sums) -> None:
        """Let each rank read the sums without the others."""

    def agreeing(self, callback: Any, handlers: dict[Event, Handler]) -> dict[Event, Handler]:
        """Return a callback's handlers, made to cancel on all ranks if they do on one."""
        return handlers

    def with_agreed_cancels(self, handler: Handler, purpose: str) -> Handler:
        return handler

    def to_write(self, tensors: Mapping[str, Tensor], is_due: bool) -> dict[str, Array] | None:
        """Return the arrays for a file, if this rank is the writer and finds that one `is_due`."""
        return arrays_to_write(tensors) if is_due else None

    def start(self, objects: Any) -> None:
        """Make the ranks equal before a fit."""

    def before_validation(self, objects: Any) -> None:
        """Make the ranks evaluate one model."""

    def end(self, objects: Any) -> None:
        """Make the ranks end a fit with one model."""

    def pooled(self, sums: Sums) -> Sums:
        return sums

    def highest(self, purpose: str, number: int) -> int:
        """Wait for all ranks, and return the highest of their numbers."""
        return number


class DataParallel(OneProcess):
    """Each rank holds the whole model, and works on its part of each batch."""

    is_alone = False
    can_save_after_an_error = False  # The other ranks may be gone, or a step ahead.

    def __init__(self) -> None:
        self.rank, self.ranks = _cluster.rank, _cluster.size
        self.is_writer, self.parts = not self.rank, self.ranks

    def agreeing(self, callback: Any, handlers: dict[Event, Handler]) -> dict[Event, Handler]:
        return agreement.agreeing(callback, handlers)

    def with_agreed_cancels(self, handler: Handler, purpose: str) -> Handler:
        return agreement.with_agreed_cancels(handler, purpose)

    def start(self, objects: Any) -> None:
        agreement.start_equal(objects)

    def before_validation(self, objects: Any) -> None:
        agreement.share_buffers(objects)

    def end(self, objects: Any) -> None:
        agreement.end_equal(objects)

    def pooled(self, sums: Sums) -> Sums:
        return agreement.pooled(sums)

    def highest(self, purpose: str, number: int) -> int:
        return _messages.highest(purpose, number)


class FullySharded(DataParallel):
    """Each rank runs the Python of a single process, and XLA splits the tensors and the work."""

    shards_on: str

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.parts, self.shards_on = 1, sharding.device_for(model)

    def taken(self, batch: Any, source: Any = None) -> Any:
        if source is not None and not getattr(source, "_is_sharded", False):
            sharding.require_common(batch)
        return sharding.as_rows(batch)

    def after_batch(self, sums: Sums) -> None:
        sharding.make_whole(sums.tensors)

    def to_write(self, tensors: Mapping[str, Tensor], is_due: bool) -> dict[str, Array] | None:
        is_due = bool(self.highest("the writing of weights", is_due))
        arrays = super().to_write(tensors, is_due)
        return arrays if self.is_writer else None

    def start(self, objects: Any) -> None:
        sharding.spread(objects, self.shards_on)
        super().start(objects)

    def before_validation(self, objects: Any) -> None:
        sharding.spread(objects, self.shards_on)
        super().before_validation(objects)

    def pooled(self, sums: Sums) -> Sums:
        return sums


def chosen(sharded_model: Any = None) -> OneProcess:
    if _cluster.size == 1:
        return OneProcess()
    return DataParallel() if sharded_model is None else FullySharded(sharded_model)
