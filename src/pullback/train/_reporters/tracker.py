"""The base of the reporters that send a run's rows to an experiment tracker."""

import dataclasses
import itertools
import json
import secrets
import weakref
from typing import Any

from pullback.train._reporters.history import LONGEST_LAG, HistoryFile
from pullback.train._reporters.scalars import ReadPosition, Scalars
from pullback.train._reporters.settings import plain_settings

_ROWS_AT_A_TIME, _MOST_SETTINGS = 200, 200


class Tracker(HistoryFile):
    """Sends the rows of the logs to an experiment tracker. A subclass defines `log`, and `start`
    and `finish` if it needs them.

    Only the first rank calls them. The run folder notes which rows have been sent, so a resumed run
    goes on with the next. If a method raises an `OSError`, training goes on and the call is made
    again later. Attributes do not go into snapshots.

    `start` receives up to 200 settings, without secrets. `log` is called once for each row, in the
    order of the steps. `finish` is told whether an error or a signal ended the fit. Only a kill in
    the middle of sending can repeat rows, at most 200 of them and with the same values.
    """

    _needs_folder = False
    _is_saved = False
    _longest_pause = LONGEST_LAG
    _run: Any = None  # A weak reference to the run that `_id` and `_cursor` belong to.
    _is_started = False
    _has_failed: bool | None = None  # None until the fit ends.

    def start(self, run_id: str, settings: dict[str, Any]) -> None:
        """Open the tracker's run as a fit starts. `run_id` is the same at each fit and resume."""

    def log(self, values: dict[str, float], step: int) -> None:
        """Record one row. An epoch's has "epoch" among its values."""
        raise NotImplementedError(f"{type(self).__name__} must define log(self, values, step).")

    def finish(self, failed: bool) -> None:
        """Close the tracker's run as a fit ends."""

    def before_fit(self, run: Any) -> None:
        super().before_fit(run)
        if self._is_on(run):
            self._is_started, self._has_failed = False, None
            self._settings = dict([*plain_settings(run._settings()).items()][:_MOST_SETTINGS])
            self._try_to_write(run)

    def after_fit(self, run: Any) -> None:
        self._has_failed = False
        super().after_fit(run)

    def on_error(self, run: Any) -> None:
        self._has_failed = True
        if self._is_started:
            super().on_error(run)

    def _is_on(self, run: Any) -> bool:
        return bool(run._strategy.is_writer and not run._resumer.is_trial)

    def _write(self, run: Any) -> None:
        if not self._is_started:
            self._load(run)
            self.start(self._id, self._settings)
            self._is_started = True
        unread = self._cursor.unread(run)
        while rows := list(itertools.islice(unread, _ROWS_AT_A_TIME)):
            try:
                self._send(rows)
            finally:
                self._save(run)
        if self._has_failed is not None:
            self.finish(self._has_failed)
            self._is_started = False

    def _send(self, rows: list[Scalars]) -> None:
        for step, values in rows:
            self.log(dict(values), step)
            self._cursor.advance(step, values)

    def _load(self, run: Any) -> None:
        if run.folder is not None and (saved := run.folder.read(self._file(run))):
            self._id, *place = json.loads(saved).values()
            self._cursor = ReadPosition(*place)
        elif run.folder is not None or not self._run or self._run() is not run:
            self._id, self._cursor = secrets.token_hex(16), ReadPosition()
            self._save(run)  # Before the tracker hears of it, so that a kill leaves no second run.
        self._run = weakref.ref(run)

    def _save(self, run: Any) -> None:
        if run.folder is not None:
            saved = {"id": self._id, **dataclasses.asdict(self._cursor)}
            run.folder.write(self._file(run), json.dumps(saved).encode())

    def _file(self, run: Any) -> str:
        name = type(self).__name__
        number = [id(x) for x in run.callbacks if type(x).__name__ == name].index(id(self))
        return f"trackers/{name}{f'-{number + 1}' * bool(number)}.json"
