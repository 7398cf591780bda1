"""State that each thread has its own copy of, and changes for the length of a block."""

import contextlib
import threading
from typing import Any

# The owners and names of the settings that a compiled function depends on without naming them.
guarded: list[tuple[object, str]] = []


def guard(owner: object, *names: str) -> None:
    guarded.extend((owner, name) for name in names)


class ThreadState(threading.local):
    def changed(self, **fields: Any) -> contextlib.AbstractContextManager[None]:
        override = _Override()
        override._state, override._fields = self, fields
        return override


class _Override:  # A generator, or even an `__init__`, would be much slower.
    __slots__ = ("_fields", "_previous", "_state")

    _state: ThreadState
    _fields: dict[str, Any]
    _previous: dict[str, Any]

    def __enter__(self) -> None:
        state, self._previous = self._state, (previous := {})
        for name in self._fields:
            previous[name] = getattr(state, name)
        state.__dict__.update(self._fields)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._state.__dict__.update(self._previous)
