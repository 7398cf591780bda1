"""The training loop, its callbacks and its metrics."""

from pullback.train._events import Callback, CancelBatch, CancelEpoch, CancelFit, CancelStep, Event
from pullback.train._learner import Learner
from pullback.train._metrics import accuracy

__all__ = [
    "Callback",
    "CancelBatch",
    "CancelEpoch",
    "CancelFit",
    "CancelStep",
    "Event",
    "Learner",
    "accuracy",
]
