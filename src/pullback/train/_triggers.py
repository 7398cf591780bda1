"""Triggers, which say when. Each is asked after every batch and after every epoch."""

import math
import numbers
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from pullback._base.errors import ArgumentError, ArgumentTypeError
from pullback._tensor.arguments import as_integer
from pullback.train._direction import Mode
from pullback.train._events import Callback, Event
from pullback.train._loop import TrainingLoop
from pullback.train._watching import ColumnMonitor

Trigger: TypeAlias = Callable[[Event, Any], bool]


class SavedTrigger:
    """The base of the built-in triggers. Their public attributes go into snapshots."""

    def __call__(self, event: Event, run: TrainingLoop) -> bool:
        raise NotImplementedError


class Every(SavedTrigger):
    """Fires every so many steps, epochs or seconds. Given several, it fires for each."""

    def __init__(
        self, *, steps: int | None = None, epochs: int | None = None, seconds: float | None = None
    ) -> None:
        if steps is None and epochs is None and seconds is None:
            raise ArgumentError("Every needs steps=, epochs= or seconds=.")
        if seconds is not None and not (isinstance(seconds, numbers.Real) and seconds > 0):
            raise ArgumentError(f"seconds must be a positive number, not {seconds!r}.")
        self.steps = None if steps is None else as_integer(steps, "steps", least=1)
        self.epochs = None if epochs is None else as_integer(epochs, "epochs", least=1)
        self.seconds = seconds
        self._fired_at = -math.inf

    def __call__(self, event: Event, run: TrainingLoop) -> bool:
        is_due = bool(
            (self.steps and any(step % self.steps == 0 for step in run._position.new_steps))
            or (self.epochs and event is Event.AFTER_EPOCH and run.epoch % self.epochs == 0)
            or (self.seconds and self._waited(run) >= self.seconds)
        )
        if is_due:
            self._fired_at = time.monotonic()
        return is_due

    def _waited(self, run: TrainingLoop) -> float:
        return time.monotonic() - max(self._fired_at, run._started_at)


class At(SavedTrigger):
    """Fires at the listed steps, and after the listed epochs."""

    def __init__(
        self, *, steps: int | Iterable[int] = (), epochs: int | Iterable[int] = ()
    ) -> None:
        self.steps, self.epochs = _points(steps, "steps"), _points(epochs, "epochs")

    def __call__(self, event: Event, run: TrainingLoop) -> bool:
        return any(step in self.steps for step in run._position.new_steps) or (
            event is Event.AFTER_EPOCH and run.epoch in self.epochs
        )


class Once(SavedTrigger):
    """Fires after the first batch that it sees, and never again, even after a restart."""

    def __init__(self) -> None:
        self.has_fired = False

    def __call__(self, event: Event, run: TrainingLoop) -> bool:
        is_due, self.has_fired = not self.has_fired, True
        return is_due


class Best(SavedTrigger, ColumnMonitor):
    """Fires after an epoch in which a column of the history is better than ever before.

    `mode` is as for `EarlyStopping`.
    """

    def __init__(self, key: str, mode: Mode | None = None) -> None:
        self.key = key
        self._set_mode(key, mode)

    def __call__(self, event: Event, run: TrainingLoop) -> bool:
        self._follow_column(self.key, run)
        if event is not Event.AFTER_EPOCH:
            return False
        *earlier, latest = [
            self._badness(self.key, row.get(self.key, math.nan)) for row in run.history
        ]
        columns = dict.fromkeys(name for row in run.history for name in row)
        if self.key not in columns and not run._position.was_cut_short:
            raise ArgumentError(f"The history has no {self.key!r}, only {', '.join(columns)}.")
        return not (math.isnan(latest) or any(value <= latest for value in earlier))


def as_trigger(trigger: Any) -> Trigger:
    """Check that a value is a trigger: a function of `(event, run)` that says whether to fire."""
    if not callable(trigger) or isinstance(trigger, type):
        raise ArgumentTypeError(
            f"Expected a trigger, but got {trigger!r}.",
            hint="Use one such as train.Every(steps=100), or a function of (event, learner).",
        )
    checked: Trigger = trigger
    return checked


def fires(trigger: Trigger, event: Event, run: TrainingLoop) -> bool:
    """Ask a trigger. With several processes, it fires on all if it does on one."""
    answer = bool(trigger(event, run))
    if run._strategy.is_alone:
        return answer
    goes_by_steps = type(trigger) in (At, Best, Every) and not getattr(trigger, "seconds", None)
    if not goes_by_steps or event is Event.AFTER_EPOCH:
        answer = bool(run._strategy.highest(f"a trigger in {event}", answer))
    if answer:
        run._meter.pooled()  # What fires often shows them.
        if isinstance(trigger, Every):
            trigger._fired_at = time.monotonic()
    return answer


def when(trigger: Trigger, action: Callable[[Any], Any]) -> Callback:
    """Return a callback that calls `action(learner)` each time the trigger fires."""
    if not callable(action):
        raise ArgumentTypeError(f"The action must be a function of the learner, not {action!r}.")
    return When(trigger, action)


class When(Callback):
    def __init__(self, trigger: Trigger, action: Callable[[Any], Any]) -> None:
        self.trigger, self._action = as_trigger(trigger), action

    def after_batch(self, run: TrainingLoop) -> None:
        if run.training and fires(self.trigger, Event.AFTER_BATCH, run):
            self._act(run)

    def after_epoch(self, run: TrainingLoop) -> None:
        if fires(self.trigger, Event.AFTER_EPOCH, run):
            self._act(run)

    def _act(self, run: TrainingLoop) -> None:
        run._strategy.with_agreed_cancels(self._action, "the action of a trigger")(run)


def _points(points: int | Iterable[int], name: str) -> list[int]:
    listed = points if isinstance(points, Iterable) else [points]
    return sorted({as_integer(point, name, least=1) for point in listed})
