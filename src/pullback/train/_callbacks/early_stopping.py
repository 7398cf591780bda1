from typing import Any

from pullback._tensor.arguments import as_integer
from pullback.train._callbacks.watcher import Watcher
from pullback.train._direction import Mode
from pullback.train._events import CancelFit, Order
from pullback.train._reporters.table import say


class EarlyStopping(Watcher):
    """Stop training after `patience` epochs in which the column `name` has not improved.

    Later fits and restarts stay stopped until you call `reset()` or change a setting.

    A value is an improvement if it beats `best` by more than `min_delta`, and NaN never is. `mode`
    is "min" or "max". By default it is the metric's own `mode` attribute, or else it follows from
    the name: accuracy, F1, IoU and the like should rise, and losses and errors should fall. A name
    that says neither is an error, and so is one that says both, such as `neg_mse`.
    """

    order = Order.READS

    def __init__(
        self,
        name: str = "valid/loss",
        patience: int = 3,
        mode: Mode | None = None,
        min_delta: float = 0,
    ) -> None:
        self.patience = as_integer(patience, "patience", least=1)
        super().__init__(name, mode, min_delta)

    @property
    def stopped(self) -> bool:
        return self.stopped_with == self._settings()

    def reset(self) -> None:
        """Forget the best value, and let training go on."""
        super().reset()
        self.stopped_with: list[Any] | None = None

    def before_fit(self, run: Any) -> None:
        super().before_fit(run)
        if self.stopped:
            raise CancelFit
        self.stopped_with = None

    def after_epoch(self, run: Any) -> None:
        if self._check(run) and self.waited >= self.patience:
            self.stopped_with = self._settings()
            raise CancelFit

    def after_fit(self, run: Any) -> None:
        if self.stopped:
            say(run, f"Stopped early: {self.name} has had no new best for {self.waited} epochs.")

    def _settings(self) -> list[Any]:
        return [self.name, self.patience, self.mode, self.min_delta]
