"""The learner: a training loop whose every part a callback may change."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from pullback._autodiff.derivatives import as_objective, differentiate
from pullback._errors import ArgumentError
from pullback._graph.types import float64
from pullback._tensor import pending
from pullback._tensor.compilation.compiled import compile
from pullback._tensor.context import context
from pullback._tensor.creation import asarray, astype, ones_like
from pullback._tensor.tensor import Tensor
from pullback.optim import Optimizer
from pullback.train._events import CancelBatch, CancelEpoch, CancelFit, CancelStep, Event

_CANCELS = {"fit": CancelFit, "epoch": CancelEpoch, "batch": CancelBatch, "step": CancelStep}


class Learner:
    """Trains a model. Each batch, with whatever callbacks add to it, is one compiled program."""

    def __init__(
        self,
        model: Any,
        optimizer: Optimizer,
        loss: Callable[..., Tensor],
        train: Iterable[Any],
        valid: Iterable[Any] | None = None,
        metrics: Sequence[Callable[..., Tensor]] = (),
        callbacks: Sequence[Any] = (),
        progress: bool = True,
    ) -> None:
        self.model, self.optimizer, self.loss_function = model, optimizer, loss
        self.train, self.valid = train, valid
        self.metrics, self.callbacks = list(metrics), list(callbacks)
        self.step = self.epoch = 0
        self.training = False
        self.history: list[dict[str, float]] = []
        self.inputs: Any = None
        self.targets: Any = None
        self.outputs: Any = None
        self.loss: Any = None
        self.grads: Any = None
        self._call_model, self._call_loss = compile(_model), compile(_loss)

    def fit(self, epochs: int) -> None:
        """Train until `epochs` epochs are finished."""
        with context.changed(always_compile=True, compilations={}), self._scope("fit"):
            while self.epoch < epochs:
                with self._scope("epoch"):
                    with self._scope("train"):
                        row = self._pass(self.train, "train/", training=True)
                    if self.valid is not None:
                        with self._scope("validate"):
                            row |= self._pass(self.valid, "valid/", training=False)
                    self.epoch += 1
                    self.history.append({"epoch": self.epoch, "step": self.step, **row})

    def _pass(self, batches: Iterable[Any], prefix: str, training: bool) -> dict[str, float]:
        self.training = training
        self.model.train(training)
        names = ["loss", *(metric.__name__ for metric in self.metrics)]
        sums, count = [asarray(0.0, dtype=float64) for _ in names], 0
        for *inputs, self.targets in batches:
            self.inputs = inputs[0] if len(inputs) == 1 else tuple(inputs)
            with pending.step(), self._scope("batch"):
                self._train_batch() if training else self._forward()
                values = [metric(self.outputs, self.targets) for metric in self.metrics]
                for total, value in zip(sums, [self.loss, *values], strict=True):
                    total += astype(value, float64) * len(self.targets)
                count += len(self.targets)
        if not count:
            raise ArgumentError("The loader gave no batches.")
        return {
            prefix + name: float(total) / count for name, total in zip(names, sums, strict=True)
        }

    def _train_batch(self) -> None:
        loss, pullback = differentiate(self._forward, self.model)
        self.grads = pullback(ones_like(loss))
        self._emit(Event.AFTER_BACKWARD)
        with self._scope("step"):
            self.optimizer.update(self.model, self.grads)
            self.step += 1

    def _forward(self) -> Tensor:
        inputs = self.inputs if isinstance(self.inputs, tuple) else (self.inputs,)
        self.outputs = self._call_model(self.model, inputs)
        self._emit(Event.AFTER_FORWARD)
        self.loss = self._call_loss(self.loss_function, self.outputs, self.targets)
        self._emit(Event.AFTER_LOSS)
        return as_objective(self.loss)

    @contextlib.contextmanager
    def _scope(self, name: str) -> Iterator[None]:
        with contextlib.suppress(*filter(None, [_CANCELS.get(name)])):
            self._emit(Event(f"before_{name}"))
            yield
        self._emit(Event(f"after_{name}"))

    def _emit(self, event: Event) -> None:
        for callback in self.callbacks:
            handler = (
                functools.partial(callback, event)
                if callable(callback)
                else getattr(callback, event, None)
            )
            if handler:
                handler(self)


def _model(model: Any, inputs: tuple[Any, ...]) -> Any:
    return model(*inputs)


def _loss(loss_function: Callable[..., Tensor], outputs: Any, targets: Any) -> Tensor:
    return loss_function(outputs, targets)
