"""Saying so when a rank has waited long for the others, since a wait looks like a hang."""

import functools
import sys
import threading
import time

_TICK_SECONDS = 1.0


class Wait:
    """If this block lasts for `seconds`, `text` is printed, once."""

    current: "Wait | None" = None

    def __init__(self, text: str, seconds: float) -> None:
        self.text, self.due = text, time.monotonic() + seconds

    def __enter__(self) -> None:
        _start_watching()
        self._outer, Wait.current = Wait.current, self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        Wait.current = self._outer


@functools.cache
def _start_watching() -> None:
    threading.Thread(target=_watch, name="pullback-waits", daemon=True).start()


def _watch() -> None:
    told = None
    while True:
        time.sleep(_TICK_SECONDS)
        if (wait := Wait.current) and wait is not told and time.monotonic() > wait.due:
            print((told := wait).text, file=sys.stderr, flush=True)
