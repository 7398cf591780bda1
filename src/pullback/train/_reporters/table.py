"""The table of results that is printed as a run goes."""

from collections.abc import Sequence
from time import monotonic
from typing import Any

from pullback.train import _strategy
from pullback.train._events import Callback, Order
from pullback.train._reporters import text
from pullback.train._reporters.history import COUNTERS, chosen_names, require_names, warn_of_unknown


class PrintedTable(Callback):
    """Print each epoch's row of `history`, and the time it took.

    `columns` names the values to show. The default is all of them.
    """

    order = Order.READS

    def __init__(self, columns: Sequence[str] | None = None) -> None:
        self._columns = require_names(columns, "columns")
        self._printed: int | None = None

    def before_fit(self, run: Any) -> None:
        self._printed, self._first_step = len(run.history), run.step
        self._header: list[str] = []
        self._since = monotonic()

    def after_epoch(self, run: Any) -> None:
        for row in run.history[self._printed :]:
            # Columns stay once they have appeared, so that an occasional value moves nothing.
            chosen = chosen_names([row], self._columns)
            if self._columns is None:  # No cell could show it, and it has its plot.
                chosen = [name for name in chosen if not name.endswith("/confusion_matrix")]
            header = list(dict.fromkeys([*COUNTERS, *self._header, *chosen]))
            if header != self._header:
                self._header = header
                self._print([*map(text.printable, header), "time"])
            cells = [text.number(row[name]) if name in row else "" for name in header]
            self._print([*cells, text.duration(monotonic() - self._since)])
        self._printed, self._since = len(run.history), monotonic()

    def after_fit(self, run: Any) -> None:
        if self._printed is not None and run.step > self._first_step and (means := run.recent()):
            shown = {
                name: means[name] for name in chosen_names([means], self._columns) if name in means
            }
            place = f"step {run.step}, within epoch {run.epoch + 1}:"
            print_once("  ".join([place, *text.named_numbers(shown)]))
        self._printed = None
        warn_of_unknown(run.history, self._columns)

    def _print(self, cells: list[str]) -> None:
        widths = [5, 7, *(max(9, len(text.printable(name))) for name in self._header[2:]), 5]
        print_once("  ".join(map(str.rjust, cells, widths)))


def say(run: Any, message: str) -> None:
    """Print a line, unless the run is a quiet one."""
    if any(isinstance(callback, PrintedTable) for callback in run.callbacks):
        print_once(text.printable(message))


def print_once(line: str) -> None:
    """Of several processes, only the first prints."""
    if _strategy.chosen().is_writer:
        print(line, flush=True)
