import math
from typing import Any

from pullback._errors import NotFiniteError
from pullback._graph import ops
from pullback._tensor import trees
from pullback._tensor.compilation.compiled import compile
from pullback._tensor.creation import zeros
from pullback._tensor.tensor import Tensor, apply
from pullback.train._events import Callback, Order


class StopOnNaN(Callback):
    """Raise a `FloatingPointError` at the first loss or gradient that is NaN or infinite.

    The check is part of the step's program, so that step changes nothing and the weights stay
    good. In a plain `Run` it checks the reported values after each batch instead.
    """

    order = Order.READS

    def __init__(self) -> None:
        self._check = compile(_check)
        self._checked: Tensor | None = None  # Held, since a barrier runs only what someone holds.

    def after_backward(self, learner: Any) -> None:
        self._checked = self._check(learner.loss, learner.grads)

    def after_batch(self, run: Any) -> None:
        if not hasattr(run, "grads"):
            for name, value in run.recent().items():
                if not math.isfinite(value):
                    raise NotFiniteError(f"The reported {name!r} is {value} at step {run.step}.")


def _check(loss: Tensor, grads: Any) -> Tensor:
    total = zeros(())
    for noun, tree in {"loss": loss, "gradient": grads}.items():
        # x - x is NaN unless x is finite. Each check uses the one before, so the first speaks.
        total = sum(((x - x).sum() for x in trees.leaves(tree).values()), total)
        total = apply(ops.checked_finite, total, noun=noun)
    return total
