from collections.abc import Callable
from typing import Any

import numpy as np

from pullback import random
from pullback._base.errors import ArgumentError
from pullback._graph.types import Shape, is_inexact
from pullback._tensor.creation import asarray, astype
from pullback._tensor.elementwise import where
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

    Training metrics compare with the target of the sample that has the larger share. Like `CutMix`,
    it needs a `Learner`.
    """

    _changes_results = True

    def __init__(self, alpha: float = 0.4) -> None:
        self.alpha = as_number(alpha, "alpha")
        self.seed: int | None = None
        self._draw: tuple[Tensor, Tensor] | None = None
        self._blend, self._change_of_loss = compile(_blend), compile(_change_of_loss)

    def before_fit(self, run: Any) -> None:
        if part_of(run, "loss_function", self) is None:
            name = type(self).__name__
            raise ArgumentError(f"{name} needs a loss function, but this learner has loss=None.")
        if self.seed is None:  # Drawn here, so that a resume does not take it for an edit.
            self.seed = int(random.integers(2**62))

    def before_batch(self, learner: Any) -> None:
        self._draw = None
        if not learner.training:
            return
        # A function of the place in the run, so that there is no state to lose.
        source = np.random.default_rng([self.seed or 0, learner.epoch, learner.step, learner.batch])
        weight = source.beta(self.alpha, self.alpha)
        # A sample outweighs its partner, so that metrics against its own target mean something.
        self._mix(learner, float(min(weight, 1 - weight)), source)

    def _mix(self, learner: Any, share: float, source: np.random.Generator) -> None:
        floats = [x for x in leaves(learner.inputs).values() if _is_blended(x)]
        if not floats:
            raise ArgumentError("MixUp blends float inputs, but this batch has none.")
        self._draw = asarray(source.permutation(len(floats[0]))), asarray(share)
        learner.inputs = self._blend(learner.inputs, *self._draw)

    def _partners_target(self, target: Tensor, partners: Tensor) -> Tensor:
        return _shuffled(target, partners)

    def after_loss(self, learner: Any) -> None:
        if self._draw is not None:
            partners, share = self._draw
            theirs = map_leaves(lambda x: self._partners_target(x, partners), learner.targets)
            learner.loss = learner.loss + self._change_of_loss(
                learner.loss_function, learner.outputs, learner.targets, theirs, share
            )


class CutMix(MixUp):
    """Paste a box from another image into each, and blend their losses by area (Yun et al., 2019).

    Images are `(batch, height, width, channels)`. Each batch has one box, whose share of the area
    comes from `Beta(alpha, alpha)`. Targets with the images' height and width are pasted too.
    """

    def __init__(self, alpha: float = 1.0) -> None:
        super().__init__(alpha)
        self._paste = compile(_paste)
        self._frame: Shape = ()

    def _mix(self, learner: Any, share: float, source: np.random.Generator) -> None:
        images = [x for x in leaves(learner.inputs).values() if x.ndim == 4]
        if not images:
            raise ArgumentError(
                "CutMix needs images of (batch, height, width, channels), but this batch has none."
            )
        self._frame = count, *size = images[0].shape[:3]
        sides = np.round(np.sqrt(share) * np.array(size)).astype(np.int64)
        corner = source.integers(size) - sides // 2
        box = np.zeros(size, bool)
        box[tuple(map(slice, np.maximum(corner, 0), corner + sides))] = True
        partners = asarray(source.permutation(count))
        learner.inputs, learner.targets = self._paste(
            (learner.inputs, learner.targets), partners, asarray(box)
        )
        if any(x.shape[:3] != self._frame for x in leaves(learner.targets).values()):
            self._draw = partners, asarray(float(box.mean()))

    def _partners_target(self, target: Tensor, partners: Tensor) -> Tensor:
        return target if target.shape[:3] == self._frame else _shuffled(target, partners)


def _paste(batch: Any, partners: Tensor, box: Tensor) -> Any:
    def pasted(x: Tensor) -> Tensor:
        if x.shape[:3] != partners.shape + box.shape:
            return x
        return where(box.reshape(box.shape + (1,) * (x.ndim - 3)), x[partners], x)

    return map_leaves(pasted, batch)


def _is_blended(x: Tensor) -> bool:
    return is_inexact(x.dtype) and x.ndim > 0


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
