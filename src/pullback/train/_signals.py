"""Putting off Ctrl-C, SIGTERM and their like until the run is between two steps."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from pullback._base.system import signals
from pullback._runtime.transaction import Patient


class Signals:
    def __init__(self) -> None:
        self.waiting: int | None = None
        self.was_forced = False  # A second signal does not wait, so the state may be torn.
        self._previous: dict[int, Any] = {}
        self._process = os.getpid()
        self._handler = Patient(self._receive)  # So that no step has to install one.

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        self.waiting, self.was_forced, self._previous = None, False, {}
        self._process = os.getpid()
        if threading.current_thread() is threading.main_thread():
            for number in signals.STOPS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._handler)
        try:
            with signals.closing_as_a_signal() if self._previous else contextlib.nullcontext():
                yield
        finally:
            for taken, handler in self._previous.items():
                if signal.getsignal(taken) is self._handler:
                    signal.signal(taken, handler)
        self.deliver()

    def deliver(self) -> None:
        """Do what the waiting signal would have done, but by an exception instead of a kill."""
        number, self.waiting = self.waiting, None
        if number is None:
            return
        if not callable(handler := self._previous.get(number)):
            raise SystemExit(128 + number)
        handler(number, None)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # A forked worker, which has no step to finish.
            signal.signal(number, self._previous[number])
            signal.raise_signal(number)
            return
        # A scheduler may repeat SIGTERM; only a person at the keyboard means "now".
        is_urgent, self.waiting = self.waiting is not None and number == signal.SIGINT, number
        if is_urgent:
            self.was_forced = True
            self.deliver()
