from typing import Any

from pullback._base.errors import ArgumentError
from pullback._tensor.arguments import as_integer
from pullback.optim import Optimizer
from pullback.optim._settings import groups_with_a_rate
from pullback.train._callbacks.arguments import as_number, part_of
from pullback.train._callbacks.watcher import Watcher
from pullback.train._direction import Mode


class ReduceOnPlateau(Watcher):
    """Multiply the learning rate by `factor` after every `patience` epochs without improvement.

    PyTorch's version waits one epoch longer. The rate of each group is lowered too, and none goes
    below `min_lr`. The rate must be a number, not a schedule. `mode` and `min_delta` are as for
    `EarlyStopping`. In a hand-written loop, pass the `optimizer`.
    """

    _changes_results = True

    def __init__(
        self,
        name: str = "valid/loss",
        patience: int = 10,
        mode: Mode | None = None,
        min_delta: float = 0,
        *,
        factor: float = 0.1,
        min_lr: float = 0,
        optimizer: Optimizer | None = None,
    ) -> None:
        super().__init__(name, mode, min_delta)
        self.patience = as_integer(patience, "patience", least=1)
        self.factor = as_number(factor, "factor", high=1)
        self.min_lr = as_number(min_lr, "min_lr", may_be_low=True)
        self._optimizer = optimizer

    def before_fit(self, run: Any) -> None:
        self._optimizer_of(run)
        super().before_fit(run)

    def after_epoch(self, run: Any) -> None:
        if self._check(run) and self.waited >= self.patience:
            optimizer, self.waited = self._optimizer_of(run), 0
            optimizer.lr = self._reduced(float(optimizer.lr))
            for group in groups_with_a_rate(optimizer).values():
                group["lr"] = self._reduced(float(group["lr"]))

    def _reduced(self, rate: float) -> float:
        return min(rate, max(rate * self.factor, self.min_lr))

    def _optimizer_of(self, run: Any) -> Any:
        optimizer = self._optimizer or part_of(run, "optimizer", self, "Pass optimizer=.")
        rates = [optimizer.lr, *(group["lr"] for group in groups_with_a_rate(optimizer).values())]
        if any(map(callable, rates)):
            raise ArgumentError(
                "ReduceOnPlateau sets the learning rate, but here it follows a schedule.",
                hint="Give the optimizer a number, or leave out the callback.",
            )
        return optimizer
