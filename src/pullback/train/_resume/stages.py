"""The calls of `fit` that a script has made. A snapshot lists them, up to its own."""

import dataclasses
from typing import Any, NamedTuple

from pullback.train._position import Goal, Request
from pullback.train._resume.settings import Timeline

# So many ends are kept at least, and more while they fit in the space. Half are the first ones.
_FEWEST_ENDS, _SPACE_FOR_ENDS = 8, 2**31


class FitEnd(NamedTuple):
    """Where a call left the run, and the snapshot of that if there is one."""

    snapshot: str | None
    epoch: int
    step: int


@dataclasses.dataclass
class FitCall:
    request: Request
    goal: Goal
    end: FitEnd | None = None  # None if it changed nothing.


class Stages:
    def __init__(self) -> None:
        self.calls: list[FitCall] = []
        self.was_retried = False
        self._timeline = Timeline()  # Two moments for each call: its start and its end.
        self._is_open = False  # Whether the last call is unfinished.

    def is_retry(self, request: Request) -> bool:
        self.was_retried = self._is_open and self.calls[-1].request == request
        return self.was_retried

    def open(self, request: Request, goal: Goal, settings: dict[str, Any]) -> None:
        if self._is_open:
            self.close({}, None)
        self.calls.append(FitCall(request, goal))
        self._timeline.append(settings)
        self._is_open = True

    def close(self, settings: dict[str, Any], end: FitEnd | None) -> None:
        self._timeline.append(settings)
        self.calls[-1].end, self._is_open = end, False

    def cut(self, count: int) -> None:
        """Forget all but the first calls."""
        if len(self.calls) > count:
            del self.calls[count:]
            self._timeline, self._is_open = Timeline(self._timeline.changes[: 2 * count]), False

    def describe(self, settings: dict[str, Any], end: FitEnd, size: int) -> dict[str, Any]:
        """Describe the calls for a snapshot of `size` bytes, the last one's `end` so far."""
        self.calls[-1].end = end
        kept = [call for call in self.calls if call.end and call.end.snapshot]
        half = max(_FEWEST_ENDS, _SPACE_FOR_ENDS // max(size, 1)) // 2
        for call in kept[half:-half]:
            call.end = call.end and call.end._replace(snapshot=None)
        latest = [self._timeline.change_to(settings)] if self._is_open else []
        return {
            "calls": [(call.request, call.goal) for call in self.calls],
            "ends": [call.end for call in self.calls],
            "finished": not self._is_open,
            "settings": self._timeline.changes + latest,
        }

    def kept(self) -> list[str]:
        return [call.end.snapshot for call in self.calls if call.end and call.end.snapshot]
