"""Adding up a run's losses, metrics and reports into the rows of its history."""

from collections.abc import Callable, Sequence
from typing import Any

from pullback._tensor.tensor import Tensor
from pullback.train._step.reports import Sums


class Meter:
    """`pool` adds up the sums of all ranks."""

    def __init__(self, history: list[dict[str, Any]], pool: Callable[[Sums], Sums]) -> None:
        self.history, self.sums = history, Sums()
        self.reports: list[tuple[str, Tensor | float]] = []  # Those not yet in the sums.
        self.prefix, self.samples = "", 1  # What a report is named and weighted by just now.
        self._pool = pool
        self._pooled = Sums(), Sums()  # This rank's sums at some moment, and those of all.

    def receive(self, name: str, value: Tensor | float) -> None:
        self.reports.append((name if "/" in name else self.prefix + name, value))

    def collect(self, is_in_epoch: bool) -> None:
        """Add the reports to the sums, or after an epoch to its row."""
        reports, self.reports = self.reports, []
        if is_in_epoch:
            self.sums = self.sums.plus_reports(reports, self.samples)
        elif self.history:
            self.history[-1].update(Sums().plus_reports(reports, 1).means())

    def pooled(self) -> Sums:
        """Return the sums of all ranks, which must all call it."""
        self._pooled = self.sums, self._pool(self.sums)
        return self._pooled[1]

    def recent(self, metrics: Sequence[Any]) -> dict[str, float]:
        """Return the means of all ranks if they were just pooled, and otherwise this rank's."""
        own, pooled = self._pooled
        return (pooled if own is self.sums else self.sums).means(metrics)

    def add_row(self, epoch: int, step: int, metrics: Sequence[Any]) -> None:
        means, self.sums = self.pooled().means(metrics), Sums()
        self.history.append({"epoch": epoch, "step": step, **means})
