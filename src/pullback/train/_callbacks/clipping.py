from typing import Any

from pullback._tensor.creation import asarray
from pullback._transforms.compiled import compile
from pullback.optim import clip_by_norm
from pullback.train._callbacks.arguments import as_number, part_of
from pullback.train._events import Callback


class ClipGradients(Callback):
    """Before each update, scale the gradients down to a joint norm of at most `max_norm`.

    In a hand-written loop, call `optim.clip_by_norm` instead.
    """

    _changes_results = True

    def __init__(self, max_norm: float) -> None:
        self.max_norm = as_number(max_norm, "max_norm")
        self._clip = compile(clip_by_norm)

    def before_fit(self, run: Any) -> None:
        part_of(run, "model", self, "In your own loop, call optim.clip_by_norm.")

    def before_step(self, learner: Any) -> None:
        grads, limit = (learner.grads, learner.loss_grads), asarray(float(self.max_norm))
        learner.grads, learner.loss_grads = self._clip(grads, limit)
