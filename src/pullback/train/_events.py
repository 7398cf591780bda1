"""Events, the callbacks that receive them, and the exceptions that cancel their scopes."""

import difflib
import enum
from typing import Any

from pullback._errors import ArgumentError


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


class CancelStep(Exception):
    """Skip this update."""


class CancelBatch(Exception):
    """Skip the rest of this batch."""


class CancelEpoch(Exception):
    """Skip the rest of this epoch."""


class CancelFit(Exception):
    """Stop training."""


class Callback:
    """Define methods named after events, such as `after_loss(self, learner)`."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, value in vars(cls).items():
            if (
                callable(value)
                and name.startswith(("before_", "after_", "on_"))
                and name not in set(Event)
            ):
                (nearest,) = difflib.get_close_matches(name, list(Event), n=1, cutoff=0)
                raise ArgumentError(f"There is no event {name!r}.", hint=f"Did you mean {nearest}?")
