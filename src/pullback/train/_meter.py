"""Adding up a run's losses, metrics and reports into the rows of its history."""

from collections.abc import Callable, Sequence
from typing import Any

from pullback._tensor.tensor import Tensor
from pullback.train._step.sums import Sums

# The sums from before the latest `cut` of an epoch stay among the others, under such names.
_EARLIER = "<earlier>"


class Meter:
    """`pool` adds up the sums of all ranks."""

    def __init__(self, history: list[dict[str, Any]], pool: Callable[[Sums], Sums]) -> None:
        self.history, self.sums = history, Sums()
        self.reports: list[tuple[str, Tensor | float]] = []  # Those not yet in the sums.
        self.prefix, self.samples = "", 1  # What a report is named and weighted by just now.
        self._pool = pool
        self._uncut = Sums()  # What the last epoch ended with, of all ranks.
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

    def pooled(self, with_rows: bool = False) -> Sums:
        """Return the sums of all ranks, which must all call it."""
        self._pooled = (
            self.sums,
            self._pool(self.sums if with_rows else self.sums._replace(rows={})),
        )
        return self._pooled[1]

    def recent(self, metrics: Sequence[Any]) -> dict[str, float]:
        """Return the means of all ranks if they were just pooled, and otherwise this rank's."""
        own, pooled = self._pooled
        return _whole(pooled if own is self.sums else self.sums)._replace(rows={}).means(metrics)

    def means(self, metrics: Sequence[Any]) -> dict[str, Any]:
        """Return those of all ranks, with the metrics that need a whole pass."""
        return _whole(self.pooled(with_rows=True)).means(metrics)

    def cut(self, has_epoch_ended: bool) -> Sums:
        """Return what training has added since the last cut, on all ranks.

        The sums start again from zero, since after a NaN or a spike no difference would tell.
        """
        if has_epoch_ended:
            latest, self._uncut = self._uncut, Sums()
            return latest.renamed(_if_latest)
        pooled = self._pooled[1] if self._pooled[0] is self.sums else self.pooled()
        own, self.sums = self.sums, _as_earlier(self.sums)
        self._pooled = (
            self.sums,
            self.sums if pooled.tensors is own.tensors else _as_earlier(pooled),
        )
        return pooled.renamed(_if_latest)

    def add_row(self, epoch: int, step: int, metrics: Sequence[Any]) -> None:
        means = self.means(metrics)
        self._uncut, self.sums = self._pooled[1]._replace(rows={}), Sums()
        self._pooled = Sums(), Sums()
        self.history.append({"epoch": epoch, "step": step, **means})


def _if_latest(name: str) -> str | None:
    return None if name.startswith((_EARLIER, "valid/")) else name


def _whole(sums: Sums) -> Sums:
    earlier = sums.renamed(lambda x: x.removeprefix(_EARLIER) if x.startswith(_EARLIER) else None)
    if not (earlier.tensors or earlier.numbers):
        return sums
    latest = sums.renamed(lambda name: None if name.startswith(_EARLIER) else name)
    return earlier.plus(latest)._replace(rows=sums.rows)


def _as_earlier(sums: Sums) -> Sums:
    whole = Sums().plus(_whole(sums).renamed(_EARLIER.__add__))
    return whole._replace(rows=sums.rows)
