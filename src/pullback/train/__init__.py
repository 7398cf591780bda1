"""The training loop, its callbacks and its metrics."""

from pullback.train._events import (
    Callback,
    CancelBatch,
    CancelEpoch,
    CancelFit,
    CancelStep,
    Event,
    Order,
)
from pullback.train._learner import Learner
from pullback.train._metrics import accuracy
from pullback.train._reports import report
from pullback.train._resume.snapshots import Snapshots
from pullback.train._run import Run
from pullback.train._triggers import At, Best, Every, Once, when

__all__ = [
    "At",
    "Best",
    "Callback",
    "CancelBatch",
    "CancelEpoch",
    "CancelFit",
    "CancelStep",
    "Event",
    "Every",
    "Learner",
    "Once",
    "Order",
    "Run",
    "Snapshots",
    "accuracy",
    "report",
    "when",
]
