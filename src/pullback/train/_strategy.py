"""What a run does differently on several processes. The loop asks this, and never counts ranks."""

from typing import Any

from pullback import _cluster
from pullback.distributed import _messages
from pullback.train import _ranks
from pullback.train._step.reports import Sums


class OneProcess:
    is_writer = True  # Whether this process touches the run folder.
    can_save_after_an_error = True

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
    can_save_after_an_error = False  # The other ranks may be gone, or a step ahead.

    def __init__(self) -> None:
        self.is_writer = not _cluster.rank

    def start(self, objects: Any) -> None:
        _ranks.start_equal(objects)

    def before_validation(self, objects: Any) -> None:
        _ranks.share_buffers(objects)

    def end(self, objects: Any) -> None:
        _ranks.end_equal(objects)

    def pooled(self, sums: Sums) -> Sums:
        return _ranks.pooled(sums)

    def highest(self, purpose: str, number: int) -> int:
        return _messages.highest(purpose, number)


def chosen() -> OneProcess:
    return DataParallel() if _cluster.size > 1 else OneProcess()
