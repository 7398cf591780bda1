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
        return _Override(self, fields)


class _Override:  # A generator would take three times as long.
    __slots__ = ("_fields", "_previous", "_state")

    _previous: dict[str, Any]

    def __init__(self, state: ThreadState, fields: dict[str, Any]) -> None:
        self._state, self._fields = state, fields

    def __enter__(self) -> None:
        state, self._previous = self._state, (previous := {})
        for name in self._fields:
            previous[name] = getattr(state, name)
        state.__dict__.update(self._fields)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._state.__dict__.update(self._previous)
