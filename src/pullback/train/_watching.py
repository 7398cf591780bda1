"""What the callbacks and the trigger that look for a column's best value share."""

from typing import Any

import numpy as np

from pullback._base.errors import ArgumentError
from pullback.train import _direction
from pullback.train._direction import Mode


class ColumnMonitor:
    """Keeps `mode` in step with the watched column, unless the user has set it."""

    mode: Mode

    def _set_mode(self, column: str, mode: Mode | None) -> None:
        self.mode = _direction.checked(mode) or _direction.implied_by(column) or "min"
        self._implied = None if mode else self.mode

    def _follow_column(self, column: str, run: Any) -> None:
        if self.mode == self._implied:
            self.mode = self._implied = _direction.mode_of(column, run.metrics)

    def _badness(self, column: str, value: Any) -> float:
        """Return a value of the column, with the sign that makes less better."""
        if np.ndim(value):
            raise ArgumentError(f"{column!r} is an array, so there is no best of it.")
        return float(value) if self.mode == "min" else -float(value)
