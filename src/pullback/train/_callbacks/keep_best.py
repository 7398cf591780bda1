from typing import Any

import numpy as np

from pullback._tensor.applying import assign, from_array
from pullback._tensor.leaves import leaves
from pullback._tensor.tensor import Tensor
from pullback.train._callbacks.arguments import part_of
from pullback.train._callbacks.watcher import Mode, Watcher
from pullback.train._callbacks.weight_average import WeightAverage
from pullback.train._events import Order


class KeepBest(Watcher):
    """Keep the weights and buffers of the epoch with the best `name`, in `weights`.

    With a run folder, they are written to `best.safetensors`. With `restore`, the model gets them
    back when a fit ends. In a plain `Run`, pass the `model`.
    """

    order = Order.READS

    def __init__(
        self,
        name: str = "valid/loss",
        mode: Mode = "min",
        min_delta: float = 0,
        *,
        restore: bool = True,
        model: Any = None,
    ) -> None:
        super().__init__(name, mode, min_delta)
        self.restore = restore
        self._model = model

    def reset(self) -> None:
        """Forget the best value and its weights."""
        super().reset()
        self.epoch: int | None = None
        self.weights: dict[str, Tensor] = {}

    def before_fit(self, run: Any) -> None:
        self._model_of(run)

    def after_epoch(self, run: Any) -> None:
        if not self._check(run) or self.waited:
            return
        model = self._model_of(run)
        for each in run.callbacks if self.name.startswith("valid/") else ():
            if isinstance(each, WeightAverage) and each.validate:
                model = each.averaged(model)  # These are the weights that earned the value.
        self.epoch = run.epoch
        self.weights = {path: +x for path, x in leaves(model).items()}
        if run.folder is not None:
            from safetensors.numpy import save

            arrays = {path: np.asarray(x) for path, x in self.weights.items()}
            run.folder.write("best.safetensors", save(arrays))

    def after_fit(self, run: Any) -> None:
        for path, tensor in leaves(self._model_of(run)).items() if self.restore else ():
            if path in self.weights:
                # A copy: sharing a value with an average would make the next step a new program.
                assign(tensor, from_array(np.asarray(self.weights[path])))

    def _model_of(self, run: Any) -> Any:
        return part_of(run, "model", self, "Pass model=.") if self._model is None else self._model
