"""What the callbacks that watch one value of `history` share."""

import math
from typing import Any

from pullback._base.errors import ArgumentError, ArgumentTypeError
from pullback.train._callbacks.arguments import as_number
from pullback.train._direction import Mode
from pullback.train._events import Callback
from pullback.train._watching import ColumnMonitor


class Watcher(Callback, ColumnMonitor):
    """Checks a value after each epoch. It is a new best if it beats the old one by `min_delta`."""

    def __init__(self, name: str, mode: Mode | None, min_delta: float) -> None:
        if not isinstance(name, str):
            raise ArgumentTypeError(f'name must be a string such as "valid/loss", not {name!r}.')
        self.name = name
        self._set_mode(name, mode)
        self.min_delta = as_number(min_delta, "min_delta", may_be_low=True)
        self.watched: list[str] = []  # What `best` is the best of.
        self.reset()

    def reset(self) -> None:
        """Forget the best value, and the checks since."""
        self.best: float | None = None
        self.waited = 0

    def before_fit(self, run: Any) -> None:
        self._follow(run)

    def _result(self) -> str:
        return f"{type(self).__name__} on {self.name}"

    def _check(self, run: Any) -> bool:
        """Look at the newest row. Return whether it held the value."""
        self._follow(run)
        if self.name not in run.history[-1]:
            if not run._position.was_cut_short:
                self._require_known(run.history)
            return False
        value = run.history[-1][self.name]
        bar = (
            math.inf if self.best is None else self._badness(self.name, self.best) - self.min_delta
        )
        if self._badness(self.name, value) < bar:
            self.best, self.waited = value, 0
        else:
            self.waited += 1
        return True

    def _follow(self, run: Any) -> None:
        """Start afresh if the values so far are of something else."""
        self._follow_column(self.name, run)
        if self.watched != [self.name, self.mode]:
            self.watched = [self.name, self.mode]
            self.reset()

    def _require_known(self, history: list[dict[str, float]]) -> None:
        """A value may be missing now and then, but not always."""
        if not any(self.name in row for row in history):
            raise ArgumentError(
                f"{type(self).__name__} watches {self.name!r}, which the history does not have.",
                hint=f"It has {', '.join(history[-1])}.",
            )
