from collections.abc import Callable
from typing import Any

import numpy as np

from pullback import random
from pullback._base.errors import ArgumentError
from pullback._graph.types import is_float
from pullback._tensor.creation import asarray, astype
from pullback._tensor.leaves import leaves, map_leaves
from pullback._tensor.tensor import Tensor
from pullback._transforms.compiled import compile
from pullback.train._callbacks.arguments import as_number, part_of
from pullback.train._events import Callback
from pullback.train._step.dependence import current


class MixUp(Callback):
    """Train on blends of two samples, and blend their losses alike (Zhang et al., 2018).

    Each batch is blended with a shuffled copy of itself, by one weight from `Beta(alpha, alpha)`.
    Only float inputs are blended. Any loss will do, since the targets stay as they are.
    """

    _changes_results = True

    def __init__(self, alpha: float = 0.4) -> None:
        self.alpha = as_number(alpha, "alpha")
        self.seed: int | None = None
        self._draw: tuple[Tensor, Tensor] | None = None
        self._blend, self._change_of_loss = compile(_blend), compile(_change_of_loss)

    def before_fit(self, run: Any) -> None:
        if part_of(run, "loss_function", self) is None:
            raise ArgumentError("MixUp needs a loss function, but this learner has loss=None.")
        if self.seed is None:  # Drawn here, so that a resume does not take it for an edit.
            self.seed = int(random.integers(2**62))

    def before_batch(self, learner: Any) -> None:
        self._draw = None
        if not learner.training:
            return
        floats = [x for x in leaves(learner.inputs).values() if _is_blended(x)]
        if not floats:
            raise ArgumentError("MixUp blends float inputs, but this batch has none.")
        # A function of the place in the run, so that there is no state to lose.
        source = np.random.default_rng([self.seed or 0, learner.epoch, learner.step, learner.batch])
        weight = source.beta(self.alpha, self.alpha)
        # A sample outweighs its partner, so that metrics against its own target mean something.
        share = asarray(float(min(weight, 1 - weight)))
        self._draw = asarray(source.permutation(len(floats[0]))), share
        learner.inputs = self._blend(learner.inputs, *self._draw)

    def after_loss(self, learner: Any) -> None:
        if self._draw is not None:
            partners, share = self._draw
            theirs = map_leaves(lambda target: _shuffled(target, partners), learner.targets)
            learner.loss = learner.loss + self._change_of_loss(
                learner.loss_function, learner.outputs, learner.targets, theirs, share
            )


def _is_blended(x: Tensor) -> bool:
    return is_float(x.dtype) and x.ndim > 0


def _blend(inputs: Any, partners: Tensor, share: Tensor) -> Any:
    return map_leaves(
        lambda x: x + astype(share, x.dtype) * (x[partners] - x) if _is_blended(x) else x, inputs
    )


def _shuffled(target: Tensor, partners: Tensor) -> Tensor:
    """Shuffled targets have the same counts, so their loss needs no backward pass of its own."""
    shuffled = target[partners]
    if dependence := current():
        dependence.add_shuffled(shuffled, target)
    return shuffled


def _change_of_loss(
    loss: Callable[..., Tensor], outputs: Any, targets: Any, theirs: Any, share: Tensor
) -> Tensor:
    """A change, not a new loss, so that what other callbacks have added keeps its weight."""
    change = loss(outputs, theirs) - loss(outputs, targets)
    return astype(share, change.dtype) * change
