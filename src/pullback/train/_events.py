"""Events, the callbacks that receive them, and the exceptions that cancel their scopes."""

import difflib
import enum
from typing import Any

from pullback._base.errors import ArgumentError

_ONE_SLIP = 0.92  # How alike a name and an event are when one letter is missing or added.


class Event(enum.StrEnum):
    BEFORE_FIT = enum.auto()
    BEFORE_EPOCH = enum.auto()
    BEFORE_TRAIN = enum.auto()
    BEFORE_BATCH = enum.auto()
    AFTER_FORWARD = enum.auto()
    AFTER_LOSS = enum.auto()
    AFTER_BACKWARD = enum.auto()
    BEFORE_STEP = enum.auto()
    AFTER_STEP = enum.auto()
    AFTER_BATCH = enum.auto()
    AFTER_TRAIN = enum.auto()
    BEFORE_VALIDATE = enum.auto()
    AFTER_VALIDATE = enum.auto()
    AFTER_EPOCH = enum.auto()
    AFTER_FIT = enum.auto()
    ON_ERROR = enum.auto()


class Cancel(Exception):
    """Skips the rest of a scope. That scope's `after_` event still fires."""


class CancelStep(Cancel):
    """Skip this update."""


class CancelBatch(Cancel):
    """Skip the rest of this batch."""


class CancelEpoch(Cancel):
    """Skip the rest of this epoch."""


class CancelFit(Cancel):
    """Stop training."""


class Order(enum.IntEnum):
    """When a callback runs within an event. Those with the same `order` run in the order listed."""

    REPORTS = enum.auto()
    EDITS = enum.auto()
    READS = enum.auto()
    SNAPSHOTS = enum.auto()


class Callback:
    """Define methods named after events, such as `after_loss(self, learner)`.

    Attributes go into snapshots, unless their names start with an underscore.
    """

    order: int = Order.EDITS
    _is_saved = True
    _changes_results = False  # For the built-in ones. A user's is judged by its code.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        check_event_names(cls)

    def _result(self) -> str | None:
        """Name what it makes of the epochs, if a run that has finished without it cannot."""
        return None


def check_event_names(kind: type) -> None:
    """Refuse a public method that looks like an event's handler and is none."""
    events = list(Event)
    for name in dir(kind):
        if name[0] == "_" or name in events or not callable(getattr(kind, name, None)):
            continue
        cutoff = 0 if name.startswith(("before_", "after_", "on_")) else _ONE_SLIP
        for nearest in difflib.get_close_matches(name.lower(), events, n=1, cutoff=cutoff):
            raise ArgumentError(f"There is no event {name!r}.", hint=f"Did you mean {nearest}?")
