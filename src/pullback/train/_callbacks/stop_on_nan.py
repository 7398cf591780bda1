import math
from typing import Any

from pullback._errors import NotFiniteError
from pullback._graph.checks import FINITE
from pullback._graph.types import int64
from pullback._tensor import trees
from pullback._tensor.compilation.compiled import compile
from pullback._tensor.creation import astype, zeros
from pullback._tensor.indexing import checked
from pullback._tensor.tensor import Tensor
from pullback.train._events import Callback, Order


class StopOnNaN(Callback):
    """Raise a `FloatingPointError` at the first loss or gradient that is NaN or infinite.

    The check is part of the step's program, so that step changes nothing and the weights stay
    good. In a plain `Run` it checks the reported values after each batch instead.
    """

    order = Order.READS

    def __init__(self) -> None:
        self._check = compile(_check)
        self._checks: list[Tensor] = []  # Held, since a barrier runs only what someone holds.

    def after_backward(self, learner: Any) -> None:
        self._checks = self._check(learner.loss, learner.grads)

    def after_batch(self, run: Any) -> None:
        if not hasattr(run, "grads"):
            for name, value in run.recent().items():
                if not math.isfinite(value):
                    raise NotFiniteError(f"The reported {name!r} is {value} at step {run.step}.")


def _check(loss: Tensor, grads: Any) -> list[Tensor]:
    checks: list[Tensor] = []
    for what, tree in {"loss": loss, "gradient": grads}.items():
        # x - x is NaN unless x is finite. Each check uses the one before, so the first speaks.
        parts = [(x - x).sum() for x in trees.leaves(tree).values()]
        failed = astype(sum(parts, zeros(())) != 0, int64)
        checks.append(checked(sum(checks, failed), 1, FINITE + what))
    return checks
