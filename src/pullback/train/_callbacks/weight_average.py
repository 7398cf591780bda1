import zlib
from typing import Any, TypeVar

import numpy as np

from pullback._graph.types import float64
from pullback._runtime import pending
from pullback._tensor.applying import assign, from_array
from pullback._tensor.creation import asarray, astype, widened
from pullback._tensor.leaves import leaves, map_leaves
from pullback._tensor.tensor import Tensor
from pullback._transforms.compiled import compile
from pullback.train._callbacks.arguments import as_number
from pullback.train._events import Callback

Tree = TypeVar("Tree")


class WeightAverage(Callback):
    """Keep an exponential moving average (EMA) of the weights, and validate with it.

    The weights of `k` updates ago have the weight `decay ** k`, and the sum is normalised, so no
    warm-up is needed. Buffers are not averaged. In a hand-written loop, call `update` yourself.

    With `validate`, validation, `evaluate` and `predict` use the average, while `learner.model`
    keeps the trained weights. Weights that you load after a fit, or that `KeepBest` restores, are
    used as they are.
    """

    _changes_results = True

    checksums: dict[str, int] | None = None  # Between fits, those of the trained weights.

    def __init__(self, decay: float = 0.999, *, validate: bool = True) -> None:
        self.decay = as_number(decay, "decay", high=1, may_be_low=True)
        self.validate = validate
        self.averages: dict[str, Tensor] = {}
        self.updates = from_array(np.array(0.0))  # A tensor, so that a failed step undoes it too.
        self._advance = compile(_advance)
        self._stale: set[Tensor] = set()
        self._step_before: int | None = None
        self._set_aside: list[tuple[Tensor, Tensor, Tensor]] = []

    def update(self, model: Any) -> None:
        """Add the current weights to the average."""
        with pending.own_step():
            self._advance(self._pairs(model), self.updates, asarray(self.decay, dtype=float64))

    def averaged(self, model: Tree) -> Tree:
        """Return a copy of `model` that has the averaged weights."""
        chosen = {id(x): self.averages.get(path, x) for path, x in leaves(model).items()}
        return map_leaves(lambda x: astype(chosen[id(x)], x.dtype), model)

    def before_fit(self, learner: Any) -> None:
        self.checksums, self._stale = None, set()

    def after_fit(self, learner: Any) -> None:
        self._put_back(learner)
        self.checksums = self._checksums(learner)

    def before_validate(self, learner: Any) -> None:
        """The average says nothing about a weight that has been loaded or restored since."""
        old, weights = self.checksums or {}, leaves(learner.model)
        new = self._checksums(learner) if old else {}
        self._stale = {weights[path] for path, x in new.items() if x != old.get(path)}

    def before_step(self, learner: Any) -> None:
        self._pairs(learner.model)  # New averages start from weights that no failure can spoil.
        self._step_before = learner.step

    def after_step(self, learner: Any) -> None:
        before, self._step_before = self._step_before, None
        if before is not None and learner.step > before:  # Otherwise the step was cancelled.
            self.update(learner.model)

    def before_batch(self, learner: Any) -> None:
        # Only for the forward pass, so that a failure undoes it and no snapshot ever meets it.
        self._put_back(learner)
        if self.validate and self.averages and not learner.training:
            for average, weight in self._pairs(learner.model):
                if weight not in self._stale:
                    own = +weight
                    self._set_aside.append((weight, own, +assign(weight, average)))

    def _put_back(self, learner: Any) -> None:
        for weight, own, average in self._set_aside:
            if weight._node is average._node:
                assign(weight, own)
        self._set_aside = []

    # The later events are for a batch that is cancelled before its forward pass.
    after_forward = after_batch = after_epoch = _put_back

    def _checksums(self, learner: Any) -> dict[str, int]:
        weights = leaves(getattr(learner, "model", None)) if self.validate else {}
        return {
            path: zlib.crc32(np.asarray(x).tobytes())
            for path, x in weights.items()
            if path in self.averages
        }

    def _pairs(self, model: Any) -> list[tuple[Tensor, Tensor]]:
        weights = leaves(model)
        for path, weight in weights.items():
            if path not in self.averages and weight._is_parameter:
                self.averages[path] = +weight
            if path in self.averages:  # In half precision, a small share of a change is nothing.
                self.averages[path] = widened(self.averages[path])
        return [(self.averages[path], x) for path, x in weights.items() if path in self.averages]


def _advance(pairs: list[tuple[Tensor, Tensor]], updates: Tensor, decay: Tensor) -> None:
    updates += 1
    rate = (1 - decay) / (1 - decay**updates)
    for average, weight in pairs:
        average += astype(rate, average.dtype) * (astype(weight, average.dtype) - average)
