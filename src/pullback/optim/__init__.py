"""Optimizers, schedules for their settings, and clipping.

A schedule holds its last value when it ends. Each takes `start`, the update at which it begins,
which is useful for a later stage of training. The built-in schedules are plain data, so a snapshot
stores them and warns if the script's have changed.
"""

import typing as _typing

from pullback._base import habits as _habits
from pullback.optim._adam import Adam, Adamax, AdamW, RAdam
from pullback.optim._adaptive import Adadelta, Adagrad, RMSprop
from pullback.optim._clipping import clip_by_norm, clip_by_value
from pullback.optim._minimize import minimize
from pullback.optim._muon import Muon
from pullback.optim._optimizer import Optimizer
from pullback.optim._schedules import (
    chain,
    cosine,
    exponential,
    linear,
    one_cycle,
    step_decay,
    warm_up,
)
from pullback.optim._sgd import LARS, SGD

__all__ = [
    "LARS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Muon",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "chain",
    "clip_by_norm",
    "clip_by_value",
    "cosine",
    "exponential",
    "linear",
    "minimize",
    "one_cycle",
    "step_decay",
    "warm_up",
]

if not _typing.TYPE_CHECKING:  # A type checker would take any misspelt name as defined.
    __getattr__ = _habits.module_getattr(__name__, __all__)
