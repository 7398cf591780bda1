"""The line that shows where a run is, how fast it goes, and how long it has left."""

from time import monotonic
from typing import Any

from pullback.train._events import Callback, Order
from pullback.train._reporters import text
from pullback.train._reporters.displays import Display, Line, open_display

_EPOCHS_TIMED = 3


class Progress(Callback):
    order = Order.READS

    def __init__(self) -> None:
        self._display: Display | None = None

    def before_fit(self, run: Any) -> None:
        self._close()
        self._display = open_display()
        self._due = monotonic() + self._display.interval
        # Clocks start after a first batch, which also pays for compiling.
        self._epoch_starts: list[tuple[float, int, int, int]] = []
        self._pass_start = (0.0, 0)
        self._pass: tuple[int, bool] | None = None
        self._training_batches = 0
        self._epoch_length: int | None = None
        self._deadline: float | None = None

    def after_batch(self, run: Any) -> None:
        if self._display is None:
            return
        now, position = monotonic(), run._position
        if self._pass != (position.epoch, position.training):
            self._pass, self._pass_start = (run.epoch, run.training), (now, run.batch)
            if run.training:
                self._epoch_starts = [*self._epoch_starts, (now, run.epoch, run.batch, run.step)]
                del self._epoch_starts[:-_EPOCHS_TIMED]
                # A stream is probably as long as it was in the last epoch.
                self._epoch_length = run.batch_count or self._training_batches or None
        if position.training:
            self._training_batches = position.batch
        if now >= self._due:
            self._due = now + self._display.interval
            self._display.show(self._line(run, now))

    def after_fit(self, run: Any) -> None:
        self._close()

    on_error = after_fit

    def _close(self) -> None:
        if self._display is not None:
            self._display.close()
            self._display = None

    def _line(self, run: Any, now: float) -> Line:
        title = f"epoch {_out_of(run.epoch + 1, run.goal.epochs)}"
        if run.goal.steps is not None:
            title += f" step {_out_of(run.step, run.goal.steps)}"
        title += " train" if run.training else " valid"
        details = [_out_of(run.batch, run.batch_count)]
        started, first = self._pass_start
        pace = (now - started) / (run.batch - first) if run.batch > first else 0.0
        if run.training:
            self._deadline = self._estimate_end(run, now)
        if self._deadline is not None:
            this_pass = 0 if run.training else pace * ((run.batch_count or 0) - run.batch)
            details.append(f"{text.duration(max(self._deadline - now, this_pass, 0))} left")
        if pace:
            details.append(_rate(pace))
        recent = {name.rpartition("/")[2]: value for name, value in run.recent().items()}
        fraction = min(1.0, run.batch / run.batch_count) if run.batch_count else None
        return Line(title, fraction, details + text.named_numbers(recent))

    def _estimate_end(self, run: Any, now: float) -> float | None:
        """Go on at the latest epochs' speed, validation included, to the nearer of the goals."""
        started, epoch, batch, step = self._epoch_starts[0]
        courses: list[tuple[float, float, int | None]] = [(step, run.step, run.goal.steps)]
        if length := self._epoch_length:
            position = run.epoch + min(1, run.batch / length)
            courses.append((epoch + batch / length, position, run.goal.epochs))
        ends = [
            now + (now - started) * (goal - position) / (position - origin)
            for origin, position, goal in courses
            if goal is not None and position > origin
        ]
        return min(ends, default=None)


def _out_of(count: int, total: int | None) -> str:
    return str(count) if total is None else f"{count:>{len(str(total))}}/{total}"


def _rate(pace: float) -> str:
    if pace > 1:
        return f"{pace:.1f} s/batch"
    return f"{1 / pace:.{1 if pace > 0.1 else 0}f} batch/s"
