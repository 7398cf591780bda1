"""What the reporters of `history` share."""

import math
from collections.abc import Mapping, Sequence
from time import monotonic, sleep
from typing import Any

from pullback._base.errors import ArgumentTypeError, warn
from pullback.train._events import Callback, Order

COUNTERS = ("epoch", "step")

# A write that takes longer than this is followed by a pause of so many times the excess.
_FREE_SECONDS, _PAUSE_FACTOR = 0.05, 50
# For how many seconds a store may fail before that is worth a warning, or no longer a wait.
_PATIENCE = 30.0
# Rows within an epoch are written at most so often, and at least so if each is written only once.
_SHORTEST_LAG, LONGEST_LAG = 1.0, 30.0


def require_names(names: Sequence[str] | None, what: str) -> list[str] | None:
    if names is None:
        return None
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ArgumentTypeError(f"{what} must be a list of names, not {names!r}.")
    return list(names)


def chosen_names(rows: Sequence[Mapping[str, Any]], wanted: list[str] | None) -> list[str]:
    """Return the `wanted` names, or else all that the rows have, without the counters."""
    names = [name for row in rows for name in row] if wanted is None else wanted
    return [name for name in dict.fromkeys(names) if name not in COUNTERS]


def plain(value: Any) -> Any:
    """A callback may put a tensor or a NumPy number in a row."""
    return value.tolist() if hasattr(value, "tolist") else value


def numbers_of(row: Mapping[str, Any]) -> dict[str, float]:
    """Leave out what cannot be drawn, such as a callback's note."""
    return {name: x for name, value in row.items() if isinstance(x := plain(value), int | float)}


def warn_of_unknown(history: Sequence[Mapping[str, Any]], wanted: list[str] | None) -> None:
    """Call it when a fit ends, since a value may first appear in any epoch."""
    known = chosen_names(history, None)
    for name in chosen_names([], wanted):
        if history and name not in known:
            warn(f"The history has no {name!r} to show, only {', '.join(known)}.")


class HistoryFile(Callback):
    """Output that follows the logs. Each write brings it up to date, whatever came before.

    So after a resume no row is lost or doubled, and a write that fails is made up for by the next.
    If writing is slow beside an epoch, some epochs are skipped, but never the end of a fit.
    """

    order = Order.READS
    _needs_folder = True
    _due = _due_within = 0.0
    _longest_pause = math.inf
    _is_within_an_epoch = False
    _failing_since: float | None = None
    _has_warned = False

    def before_fit(self, run: Any) -> None:
        self._due, self._failing_since = 0.0, None
        self._due_within = monotonic() + _SHORTEST_LAG

    def after_epoch(self, run: Any) -> None:
        self._write_if_due(run)

    def _after_row(self, run: Any) -> None:
        """The log has a new row within an epoch."""
        if (now := monotonic()) >= self._due_within:
            self._due_within, self._is_within_an_epoch = now + _SHORTEST_LAG, True
            try:
                self._write_if_due(run)
            finally:
                self._is_within_an_epoch = False

    def _write_if_due(self, run: Any) -> None:
        if (start := monotonic()) < self._due:
            return
        if (failure := self._try_to_write(run)) and not self._is_patient() and not self._has_warned:
            self._has_warned = True
            warn(f"{failure}. Training goes on, and all rows are written when that works again.")
        # A store that times out is asked seldom too, but not so seldom that its return is missed.
        took = monotonic() - start
        longest = 10 * _PATIENCE if failure else took + self._longest_pause
        self._due = start + min(_PAUSE_FACTOR * (took - _FREE_SECONDS), longest)

    def after_fit(self, run: Any) -> None:
        pause = 0.05
        while (failure := self._try_to_write(run)) and self._is_patient():
            sleep(pause := min(2 * pause, 2.0))
        if failure:
            warn(f"{failure}. Its rows are in `history`, and are written if the run trains on.")

    def on_error(self, run: Any) -> None:
        self._try_to_write(run)

    def _is_on(self, run: Any) -> bool:
        return run.folder is not None

    def _is_patient(self) -> bool:
        return self._failing_since is None or monotonic() < self._failing_since + _PATIENCE

    def _try_to_write(self, run: Any) -> str | None:
        """Return what went wrong, if anything did."""
        try:
            if self._is_on(run):
                self._write(run)
        except OSError as error:
            self._failing_since = self._failing_since or monotonic()
            return str(error).partition("\n")[0].rstrip(".")
        self._failing_since, self._has_warned = None, False
        return None

    def _write(self, run: Any) -> None:
        raise NotImplementedError
