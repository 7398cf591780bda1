"""The logs, as JSON Lines: `history`, and rows within an epoch."""

import bisect
import io
import itertools
import json
import math
from collections.abc import Iterator
from typing import Any, BinaryIO

from pullback._base import trees
from pullback._base.errors import ArgumentError
from pullback._base.redaction import redacted
from pullback.optim import Optimizer
from pullback.train._events import Event
from pullback.train._reporters.history import HistoryFile, plain
from pullback.train._step.sums import Sums
from pullback.train._triggers import Trigger, as_trigger, fires

STEPS = "steps.jsonl"
_ROWS_AT_A_TIME = 4096

Row = dict[str, Any]


class Log(HistoryFile):
    """Write `log.jsonl`, and add a row to `steps.jsonl` each time `trigger` fires after an update.

    Such a row has the `step`, the `lr` of the last update, and the means of the training values
    since the previous row. A group with its own rate has the key `lr/PATTERN`, and each of a
    `Run`'s several optimizers has `lr/NAME`. Arrays are left out, and NaN and infinity are written
    as null. TensorBoard and trackers show these rows as `train/loss`, and the means of epochs as
    `train_epoch/loss`.

    Rows are appended about once a second. An object store cannot append, so there the file is
    rewritten, less often as it grows. A file that is slow to write may skip epochs, but is brought
    up to date when a fit ends or fails. If the store is unreachable, training continues and a later
    write catches up. After 30 seconds you get a warning, and the end of a fit waits no longer than
    that.
    """

    trigger: Trigger | None = None
    # The rows are those of the file up to the first unwritten one, and then the unwritten ones.
    # So a snapshot holds only a few, and a resume can cut off those that came after it.
    last_step: int | None = None
    unwritten: list[str] | None = None
    rest: Any = ()  # The sums of earlier epochs that no row has yet.
    rates: dict[str, float] | None = None
    _epochs = 0  # How many log.jsonl has.

    def __init__(self, trigger: Any = None) -> None:
        if trigger is not None:
            self.trigger = as_trigger(trigger)

    def before_fit(self, run: Any) -> None:
        super().before_fit(run)
        if self.trigger is not None and not run._resumer.is_trial:
            if step_log(run) is not self:
                raise ArgumentError(
                    "A run has one steps.jsonl, so only one Log may have a trigger."
                )
            self.last_step = run.step if self.last_step is None else self.last_step
        self._try_to_write(run)  # Drops the rows that a killed run wrote after its last snapshot.

    def after_batch(self, run: Any) -> None:
        if self.trigger is not None and run.training and not run._resumer.is_trial:
            self._note_rates(run)
            if fires(self.trigger, Event.AFTER_BATCH, run) and self._has_moved(run):
                self._add_row(run, run._meter.cut(has_epoch_ended=False))
                for each in run.callbacks:
                    if isinstance(each, HistoryFile):
                        each._after_row(run)

    def after_epoch(self, run: Any) -> None:
        if self.trigger is not None and not run._resumer.is_trial:
            self.rest = tuple(Sums(*self.rest).plus(run._meter.cut(has_epoch_ended=True)))
            self._note_rates(run)
            if fires(self.trigger, Event.AFTER_EPOCH, run) and self._has_moved(run):
                self._add_row(run, Sums())
        super().after_epoch(run)

    def _rows_after(self, run: Any, step: int) -> Iterator[list[Row]]:
        """Yield the later rows, a few thousand at a time."""
        unwritten, written = self.unwritten or [], self._written_step(run)
        with (run.folder.fetch(STEPS) if step < written else None) or io.BytesIO() as file:
            file.seek(_offset_after(file, step))
            while lines := list(itertools.islice(file, _ROWS_AT_A_TIME)):
                whole = b",".join(line for line in lines if line.endswith(b"\n"))
                yield [row for row in json.loads(b"[%s]" % whole) if row["step"] <= written]
        start = bisect.bisect(unwritten, step, key=_step_of)
        yield json.loads(f"[{','.join(unwritten[start:])}]")

    def _result(self) -> str | None:
        return None if self.trigger is None else "a Log of steps"

    def _has_moved(self, run: Any) -> bool:
        """Steps name the rows, so a second row within a window of batches waits for its update."""
        return self.last_step is None or run.step > self.last_step

    def _note_rates(self, run: Any) -> None:
        """After a resume, the optimizer does not know the rates of its last update."""
        own = getattr(run, "optimizer", None)
        found = {"": own} if isinstance(own, Optimizer) else trees.walk(run.objects, Optimizer)
        rates = {
            "/".join(filter(None, ["lr", path * (len(found) > 1), group])): rate
            for path, optimizer in found.items()
            if (inputs := optimizer._inputs.used)
            for group, rate in inputs.rates().items()
        }
        self.rates = (self.rates or {}) | rates

    def _add_row(self, run: Any, latest: Sums) -> None:
        means = (Sums(*self.rest).plus(latest) if self.rest else latest).means(run.metrics)
        numbers = {name: x for name, x in means.items() if isinstance(x, float) and name != "step"}
        self.last_step, self.rest = run.step, ()
        if run.folder is not None:
            self.unwritten = self.unwritten or []
            self.unwritten.append(_line({"step": run.step, **(self.rates or {}), **numbers}))

    def _written_step(self, run: Any) -> int:
        if self.unwritten:
            return _step_of(self.unwritten[0]) - 1
        return int(run.step if self.last_step is None else self.last_step)

    def _write(self, run: Any) -> None:
        if self.trigger is not None or self.unwritten:
            with run.folder.fetch(STEPS) or io.BytesIO() as file:
                end = _offset_after(file, self._written_step(run))
            run.folder.write_from(STEPS, end, "".join(self.unwritten or ()).encode())
            self.unwritten = []
        if not self._is_within_an_epoch or self._epochs != len(run.history):
            run.folder.write("log.jsonl", "".join(map(_line, run.history)).encode())
            self._epochs = len(run.history)


def step_log(run: Any) -> Log | None:
    return next((x for x in run.callbacks if isinstance(x, Log) and x.trigger is not None), None)


def step_rows(run: Any, after: int) -> Iterator[list[Row]]:
    """Yield a run's rows within epochs, from a step on. What was not finite is NaN."""
    for rows in log._rows_after(run, after) if (log := step_log(run)) else ():
        yield [
            {k: math.nan if x is None else x for k, x in row.items()}
            if None in row.values()
            else row
            for row in rows
        ]


def _offset_after(file: BinaryIO, step: int) -> int:
    """Return where the rows up to a step end, by bisection. A kill may have cut the last line."""

    def line_from(offset: int) -> bytes:
        file.seek(max(offset - 1, 0))
        if offset:
            file.readline()
        return file.readline()

    def is_later(offset: int) -> bool:
        line = line_from(offset)
        return not (line.startswith(b"{") and line.endswith(b"\n")) or _step_of(line) > step

    # The first such offset is just within the last row to keep.
    offset = bisect.bisect(range(file.seek(0, io.SEEK_END)), False, key=is_later)
    line = line_from(offset)
    return file.tell() - len(line)


def _step_of(line: str | bytes) -> int:
    return int(json.loads(line)["step"])


def _line(row: Row) -> str:
    return json.dumps({name: _as_json(value) for name, value in row.items()}) + "\n"


def _as_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value := plain(value), str):
        return redacted(value)
    if isinstance(value, list | tuple):
        return [_as_json(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
