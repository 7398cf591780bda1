from typing import Any

import numpy as np

from pullback._backends.sharding import copy_of
from pullback._base.errors import warn
from pullback._base.source import here
from pullback._runtime import pending
from pullback._tensor.applying import assign, holding
from pullback._tensor.leaves import leaves
from pullback._tensor.tensor import Tensor
from pullback.nn._weight_files import WEIGHTS
from pullback.nn._weights import BEST_FILE
from pullback.train._callbacks.arguments import part_of
from pullback.train._callbacks.early_stopping import EarlyStopping
from pullback.train._callbacks.watcher import Watcher
from pullback.train._callbacks.weight_average import WeightAverage
from pullback.train._direction import Mode
from pullback.train._events import Order


class KeepBest(Watcher):
    """Keep the weights and buffers of the epoch with the best value of `name`, in `weights`.

    With a run folder, they are also written to `best.safetensors`. With `restore`, the model gets
    them back whenever a fit ends. If a `WeightAverage` was validated, the averaged weights are the
    ones kept. `mode` and `min_delta` are as for `EarlyStopping`. In a hand-written loop, pass the
    `model`.

    A later fit continues from the latest weights and not from the best, so that pausing changes
    nothing. It starts from the model as it is only if you have changed a weight or called
    `reset()`, or if `EarlyStopping` ended the last fit.
    """

    order = Order.READS
    latest: dict[str, Tensor] | None = None  # Between fits, the weights that the best replaced.

    def __init__(
        self,
        name: str = "valid/loss",
        mode: Mode | None = None,
        min_delta: float = 0,
        *,
        restore: bool = True,
        model: Any = None,
    ) -> None:
        super().__init__(name, mode, min_delta)
        self.restore = restore
        self._model, self._is_written = model, False

    def reset(self) -> None:
        """Forget the best value and its weights."""
        super().reset()
        self.epoch: int | None = None
        self.weights: dict[str, Tensor] = {}
        self.latest = None

    def before_fit(self, run: Any) -> None:
        tensors = leaves(self._model_of(run))
        super().before_fit(run)
        if any(
            path not in tensors or tensors[path].shape != x.shape
            for path, x in self.weights.items()
        ):
            self.reset()  # They are another model's.
        latest, self.latest = self.latest, None
        # Weights that the script has changed since are what it wants to train.
        if latest and all(_are_equal(tensors[path], x) for path, x in self.weights.items()):
            _put(latest, tensors)

    def after_epoch(self, run: Any) -> None:
        if not self._check(run) or self.waited:
            self._write(run)
            return
        model = self._model_of(run)
        for each in run.callbacks if self.name.startswith("valid/") else ():
            if isinstance(each, WeightAverage) and each.validate:
                model = each.averaged(model)  # These are the weights that earned the value.
        self.epoch = run.epoch
        self.weights = {path: +x for path, x in leaves(model).items()}
        self._is_written = False
        self._write(run)

    def after_fit(self, run: Any) -> None:
        if failure := self._write(run):
            warn(f"best.safetensors is out of date: {failure}. KeepBest.weights has the best ones.")
        if not self.restore:
            return
        tensors = leaves(self._model_of(run))
        if not any(isinstance(each, EarlyStopping) and each.stopped for each in run.callbacks):
            kept = {path: +x for path, x in tensors.items() if path in self.weights}
            self.latest = {
                path: x for path, x in kept.items() if not _are_equal(x, self.weights[path])
            }
        _put(self.weights, tensors)

    def _write(self, run: Any) -> OSError | None:
        """A write that fails is made up for after a later epoch, or at the end."""
        is_due = run.folder is not None and bool(self.weights) and not self._is_written
        if arrays := run._strategy.to_write(self.weights, is_due):
            content = {"layout": "pullback", "unsized": {}}
            try:
                run.folder.write_with(BEST_FILE, lambda path: WEIGHTS.write(path, content, arrays))
            except OSError as error:
                return error
            self._is_written = True
        return None

    def _model_of(self, run: Any) -> Any:
        return part_of(run, "model", self, "Pass model=.") if self._model is None else self._model


def _put(values: dict[str, Tensor], tensors: dict[str, Tensor]) -> None:
    for path, tensor in tensors.items():
        if path in values:
            # A copy: sharing a value with an average would make the next step a new program.
            assign(tensor, holding(copy_of(pending.read(values[path])), here(), None))


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return np.asarray(first).tobytes() == np.asarray(second).tobytes()
