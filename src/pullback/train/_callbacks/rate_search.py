"""The learning-rate finder (Smith, 2017)."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from pullback._base.errors import ArgumentError
from pullback._tensor.arguments import as_integer
from pullback.optim._settings import groups_with_a_rate, value_of
from pullback.train._callbacks.arguments import as_number
from pullback.train._callbacks.watcher import Watcher
from pullback.train._events import Callback, CancelFit, Order
from pullback.train._reporters import plots

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from pullback.train._learner import Learner

_SMOOTHING = 0.8


@dataclasses.dataclass(frozen=True)
class RateSearch:
    """The rates that were tried, and the smoothed loss that each update started from."""

    rates: list[float]
    losses: list[float]

    @property
    def suggestion(self) -> float:
        """A tenth of the rate at which the loss was lowest."""
        return self.rates[int(np.argmin(self.losses))] / 10

    def plot(self) -> "Figure":
        """Return a matplotlib figure of the loss against the rate."""
        (axes,) = plots.panels(["smoothed loss"], "learning rate")
        axes.plot(self.rates, self.losses)
        axes.axvline(self.suggestion, color="C1", linestyle="--", label=f"{self.suggestion:.2g}")
        axes.set_xscale("log")
        lowest = min(self.losses)
        if fall := max(self.losses[: self.losses.index(lowest) + 1]) - lowest:
            axes.set_ylim(lowest - 0.1 * fall, lowest + 1.5 * fall)  # Divergence would flatten it.
        axes.legend(title="suggestion")
        return plots.figure_of(axes)

    def __repr__(self) -> str:
        return f"RateSearch(suggestion={self.suggestion:.2g})"

    def _repr_png_(self) -> bytes:
        return plots.as_png(self.plot())


def find_learning_rate(
    learner: "Learner", start: float = 1e-6, end: float = 10.0, steps: int = 100
) -> RateSearch:
    """Run a learning-rate range test, from `start` towards `end`, until the loss diverges.

    The result has the `rates`, the smoothed `losses`, a `plot()`, and a `suggestion`, which is a
    tenth of the rate with the lowest loss. The rates of groups keep their ratios to the optimizer's
    own, which is the one reported.

    Callbacks that edit the batch, the loss or the gradients take part in the test. Afterwards the
    learner and its callbacks are restored, and no file has been written.
    """
    start, steps = as_number(start, "start"), as_integer(steps, "steps", least=2)
    sweep = _Sweep(np.geomspace(start, as_number(end, "end", low=start), steps).tolist())
    # Callbacks that shape the batch, the loss or the gradient take part. Those that watch do not.
    editors = [
        each
        for each in learner.callbacks
        if getattr(each, "order", Order.EDITS) <= Order.EDITS and not isinstance(each, Watcher)
    ]
    with (
        _attributes_kept([each for each in editors if isinstance(each, Callback)]),
        learner.isolated(),
    ):
        learner.callbacks, learner.valid = [*editors, sweep], None
        learner.fit(steps=learner.step + steps)
    if not sweep.losses:
        raise ArgumentError("The search has no losses: the first was not finite, or was cancelled.")
    return RateSearch(sweep.rates[: len(sweep.losses)], sweep.losses)


@contextlib.contextmanager
def _attributes_kept(callbacks: list[Callback]) -> Iterator[None]:
    saved = [(vars(each), vars(each).copy()) for each in callbacks]
    for attributes, before in saved:
        attributes.update(copy.deepcopy({k: x for k, x in before.items() if k[0] != "_"}))
    try:
        yield
    finally:
        for attributes, before in saved:
            attributes.clear()
            attributes.update(before)


class _Sweep(Callback):
    order = Order.READS  # Last, so that its rate wins over that of any other callback.

    def __init__(self, rates: list[float]) -> None:
        self.rates = rates
        self.losses: list[float] = []
        self._window: list[Any] = []
        self._mean = 0.0

    def before_fit(self, learner: Any) -> None:
        self._first_step, optimizer = learner.step, learner.optimizer
        self._ratios: dict[str, float] = {}
        for pattern, group in groups_with_a_rate(optimizer).items():
            rate, base = (value_of("lr", x, optimizer.updates) for x in (group["lr"], optimizer.lr))
            self._ratios[pattern] = rate / base if base else 1.0

    def after_backward(self, learner: Any) -> None:
        self._window.append(learner.loss)

    def before_step(self, learner: Any) -> None:
        learner.optimizer.lr = rate = self.rates[learner.step - self._first_step]
        for pattern, ratio in self._ratios.items():
            learner.optimizer.groups[pattern]["lr"] = ratio * rate

    def after_batch(self, learner: Any) -> None:
        if learner.step - self._first_step == len(self.losses):
            return
        loss, self._window = float(np.mean([float(x) for x in self._window])), []
        if not math.isfinite(loss):
            raise CancelFit
        self._mean += (1 - _SMOOTHING) * (loss - self._mean)
        self.losses.append(self._mean / (1 - _SMOOTHING ** (len(self.losses) + 1)))
        first, lowest = self.losses[0], min(self.losses)
        if self.losses[-1] > first + 3 * max(abs(first), first - lowest):
            raise CancelFit

    after_train = after_batch  # A stream's last update comes after its last batch.
