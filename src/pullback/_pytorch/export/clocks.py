"""Clocks, of which an export would repeat one reading for ever.

Code that only times itself is harmless. So a module that can reach a clock is exported once more,
with the clocks set ahead, and must give the same graph.
"""

import datetime
import sys
import threading
import time
import types
from collections.abc import Callable
from typing import Any

from pullback._base.errors import TracingError

# Every field of a date changes.
_AHEAD = datetime.timedelta(days=1201, hours=7, minutes=19, seconds=23)
_COUNTERS = "time", "monotonic", "perf_counter", "process_time", "thread_time"
_CALENDARS = time.localtime, time.gmtime, time.ctime, time.strftime
_CLOCKS = [*_CALENDARS, *(getattr(time, x + unit) for x in _COUNTERS for unit in ("", "_ns"))]


def clock_error(names: list[str]) -> TracingError:
    return TracingError(
        f"The module's result depends on a clock ({', '.join(names):.200}), and an export would "
        "repeat one reading for ever.",
        hint="Read the clock outside the module, and pass the time as a tensor.",
    )


def set_ahead(names: set[str], is_users: Callable[[Any], bool]) -> dict[int, Any]:
    """Return a substitute for each clock, by its id, for code that uses those `names`."""
    thread = threading.get_ident()

    def substitute(clock: Any) -> Callable[..., Any]:
        def read(*args: Any) -> Any:  # PyTorch and other threads share the module `time`.
            caller = sys._getframe(1).f_globals.get("__name__")
            is_ahead = threading.get_ident() == thread and is_users(caller)
            return _later(clock, *args) if is_ahead else clock(*args)

        return read

    found: dict[int, Any] = {id(x): substitute(x) for x in _CLOCKS}
    if names & {"now", "utcnow", "today"}:
        classes = {"datetime": _LaterDatetime, "date": _LaterDate}
        found |= {id(getattr(datetime, name)): x for name, x in classes.items()}
        found[id(datetime)] = types.SimpleNamespace(**vars(datetime) | classes)
    return found


def _later(clock: Any, *args: Any) -> Any:
    if clock not in _CALENDARS:
        return clock() + int(_AHEAD.total_seconds() * (1e9 if "_ns" in clock.__name__ else 1))
    now = _LaterDatetime.now()
    if clock.__name__ == "strftime":
        return clock(args[0], *args[1:] or [now.timetuple()])
    return clock(*args or [now.timestamp()])


class _LaterDatetime(datetime.datetime):
    @classmethod
    def now(cls, tz: Any = None) -> Any:
        return super().now(tz) + _AHEAD

    @classmethod
    def utcnow(cls) -> Any:
        return cls.now(datetime.UTC).replace(tzinfo=None)

    today = now


class _LaterDate(datetime.date):
    @classmethod
    def today(cls) -> Any:
        return _LaterDatetime.now().date()
