"""Optimizers."""

from pullback.optim._adam import Adam
from pullback.optim._clipping import clip_by_norm
from pullback.optim._optimizer import Optimizer
from pullback.optim._sgd import SGD

__all__ = ["SGD", "Adam", "Optimizer", "clip_by_norm"]
