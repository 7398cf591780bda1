import copy
import math
from typing import Any

from pullback._base.errors import NotFiniteError
from pullback._graph import ops
from pullback._runtime.context import context
from pullback._tensor import generator
from pullback._tensor.applying import apply, assign
from pullback._tensor.creation import zeros
from pullback._tensor.leaves import leaves
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.nans import Finder
from pullback._transforms.compiled import compile
from pullback.train._events import Callback, Order


class StopOnNaN(Callback):
    """Raise a `FloatingPointError` at the first loss or gradient that is NaN or infinite.

    The check is part of the compiled step, so that step changes nothing and the weights stay
    intact. The batch is then repeated eagerly with the same random numbers, and the error names the
    op whose NaN or infinity reached the loss or the gradient. Callbacks receive `after_forward`,
    `after_loss` and `after_backward` again, since one of them may be the cause, and what they
    change in the learner is undone.

    In a hand-written loop, it checks the reported values after each batch, by which time the
    weights have already changed.
    """

    order = Order.READS

    def __init__(self) -> None:
        self._check = compile(_check)
        self._checked: Tensor | None = None  # Held, since a barrier runs only what someone holds.
        self._draws: Tensor | None = None  # The random state, during a batch that is checked.
        self._finder: Finder | None = None

    def before_batch(self, run: Any) -> None:
        if run.training and hasattr(run, "grads"):
            self._draws = copy.copy(generator.current.generator.draws)

    def after_backward(self, learner: Any) -> None:
        grads = learner.grads, learner.loss_grads
        if self._finder is None:
            self._checked = self._check(learner.loss, grads)
            return
        self._finder.check(x._node for x in leaves([learner.loss, grads]).values())
        raise NotFiniteError("The replay of this batch found no op that made it.")

    def after_batch(self, run: Any) -> None:
        self._draws = None
        if not hasattr(run, "grads"):
            for name, value in run.recent().items():
                if not math.isfinite(value):
                    raise NotFiniteError(f"The reported {name!r} is {value} at step {run.step}.")

    def on_error(self, run: Any) -> None:
        draws, self._draws = self._draws, None
        if isinstance(run.error, NotFiniteError) and draws is not None and not context.inspector:
            run.error.hint = self._replay(run, draws)

    def _replay(self, learner: Any, draws: Tensor) -> str:
        """Do the batch again up to `after_backward`, which raises, so that all of it is undone."""
        self._finder = Finder(raises_at_once=False)
        try:
            with learner._one_program(), self._finder.watching():
                assign(generator.current.generator.draws, draws)
                learner._stepper.train(learner)
        except NotFiniteError as cause:
            return str(cause)
        finally:
            self._finder = None
        raise AssertionError("The replay went past the backward pass.")


def _check(loss: Tensor, grads: Any) -> Tensor:
    total = zeros(())
    for noun, tree in {"loss": loss, "gradient": grads}.items():
        # x - x is NaN unless x is finite. Each check uses the one before, so the first speaks.
        total = sum(((x - x).sum() for x in leaves(tree).values()), total)
        total = apply(ops.checked_finite, total, noun=noun)
    return total
