"""The rows of both logs as one series by step, for TensorBoard and trackers."""

import dataclasses
import heapq
import itertools
from collections.abc import Iterator
from typing import Any

from pullback.train._reporters.history import numbers_of
from pullback.train._reporters.log import step_log, step_rows

Scalars = tuple[int, dict[str, float]]  # A step and its values. Only an epoch's have "epoch".


@dataclasses.dataclass
class ReadPosition:
    """The last epoch, and the last row within an epoch, that a reader has had."""

    epoch: int = 0
    step: int = 0

    def unread(self, run: Any) -> Iterator[Scalars]:
        rows = itertools.chain.from_iterable(step_rows(run, self.step))
        steps = ((row.pop("step"), row) for row in rows)
        has_steps = step_log(run) is not None
        epochs = [_of_an_epoch(row, has_steps) for row in run.history[self.epoch :]]
        return heapq.merge(steps, epochs, key=lambda each: each[0])

    def advance(self, step: int, values: dict[str, float]) -> None:
        if "epoch" in values:
            self.epoch = int(values["epoch"])
        else:
            self.step = step


def _of_an_epoch(row: dict[str, Any], has_steps: bool) -> Scalars:
    """Means over an epoch and over a few steps would not make one curve, so they get two names."""
    values = numbers_of(row)
    if has_steps:
        values = {
            name.replace("train/", "train_epoch/", name.startswith("train/")): x
            for name, x in values.items()
        }
    return int(values.pop("step")), values
