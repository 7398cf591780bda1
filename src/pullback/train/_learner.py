"""The learner: a training loop whose every part a callback may change."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from pullback._base.errors import ArgumentError, ArgumentTypeError, warn
from pullback._base.tracebacks import with_short_tracebacks
from pullback._capture.template import Lazy
from pullback._graph.types import Dtype
from pullback._tensor.arguments import as_integer
from pullback._tensor.precision import narrowed_by
from pullback._tensor.tensor import Tensor
from pullback.data._matching import matched
from pullback.data._order import in_source_order
from pullback.distributed._shards import own_samples
from pullback.optim import Optimizer
from pullback.train import _batches, _modes, _strategy
from pullback.train._dispatch import Dispatcher
from pullback.train._events import CancelBatch, CancelEpoch, CancelFit, CancelStep, Event
from pullback.train._meter import Meter
from pullback.train._metrics.whole_pass import as_metric
from pullback.train._outputs import JoinedOutputs
from pullback.train._position import Position, Request
from pullback.train._reader import BatchReader
from pullback.train._run import Run
from pullback.train._step import hints
from pullback.train._step.accumulation import Window
from pullback.train._step.calls import accepts, call_model, owner_of, with_targets
from pullback.train._step.measuring import checked_metrics, name_of
from pullback.train._stepper import Stepper
from pullback.train._top_losses import TopLosses, TopLossSearch

_TORCH_MODULE = "torch.nn.modules.module.Module"
_BEFORE_BATCH = Event.BEFORE_BATCH  # An enum is slow to give a member.


def _object(name: str) -> Any:
    return property(
        lambda run: run.objects[name], lambda run, value: run.objects.__setitem__(name, value)
    )


class Learner(Run):
    """Trains a model. Each batch, with whatever callbacks add to it, is one compiled program.

    Validation, `evaluate` and `predict` put the model in evaluation mode and then restore each
    module's mode, so a part that you put in `eval()` stays so while the rest trains. A model that
    is in evaluation mode as a whole is switched to training mode. Epoch `n` always uses the
    loader's epoch `n`, whatever else has iterated over the loader.

    Validation and prediction data are matched to the training data by name, as `pullback.data`
    describes. `run_dir`, `callbacks`, `progress`, `resume` and `strict` are explained under `Run`.

    Args:
        loss: A function of `(outputs, targets)`. With None, the model returns the loss, and
            receives the targets too if it takes them. If the loss is a module, the optimizer
            trains its parameters too. Groups match them as "loss_function.*", and callbacks find
            their gradient in `loss_grads`.
        train: A `Loader` or any other iterable of batches, as is `valid`. The last item of a tuple
            holds the targets, and the other items are the model's arguments.
        metrics: Functions of `(outputs, targets)` that return a batch's mean, or metric objects.
        accumulate: The number of batches for each update. An epoch's last update may have fewer.
        precision: With "bfloat16", the model's matrix multiplications, convolutions and attention
            round their operands and results to bfloat16, forward and backward, and accumulate in
            float32. Outer products and all other work stay in float32. A callback may change it.
        shard: Give each rank only its share of the weights, gradients and optimizer state. See
            `pullback.distributed`.
        targets: The key of the targets in a dict batch. The other items go to the model by name.
        batch_axis: The axis of a batch that holds its samples: 0, or 1 if it is time-major. By
            default the loader and the model show which.
    """

    model: Any = _object("model")
    optimizer: Optimizer = _object("optimizer")
    _saved_attributes = ("loss_function", "accumulate", "precision")

    def __init__(
        self,
        model: Any,
        optimizer: Optimizer,
        loss: Callable[..., Tensor] | None = None,
        train: Iterable[Any] | None = None,
        valid: Iterable[Any] | None = None,
        metrics: Sequence[Any] = (),
        callbacks: Sequence[Any] = (),
        run_dir: str | os.PathLike[str] | None = None,
        *,
        accumulate: int = 1,
        precision: str = "float32",
        shard: bool = False,
        targets: str = "label",
        batch_axis: int | None = None,
        progress: bool = True,
        resume: bool = True,
        strict: bool = True,
    ) -> None:
        if not callable(model) or isinstance(model, type):
            raise ArgumentTypeError(f"The model must be an instance to call, not {model!r}.")
        if any(f"{x.__module__}.{x.__name__}" == _TORCH_MODULE for x in type(model).__mro__):
            raise ArgumentTypeError(
                f"The model is a PyTorch module, a {type(model).__name__}.",
                hint="Convert it first: model = pb.from_torch(module, example), where example is "
                "a tuple or a dict of one batch's inputs.",
            )
        if not hasattr(optimizer, "update") or isinstance(optimizer, type):
            raise ArgumentTypeError(f"Expected an optimizer like optim.Adam(), not {optimizer!r}.")
        if loss is not None and not callable(loss):
            raise ArgumentTypeError(f"loss must be a function of (outputs, targets), not {loss!r}.")
        if not isinstance(shard, bool):
            raise ArgumentTypeError(f"shard must be True or False, not {shard!r}.")
        if batch_axis not in (None, 0, 1):
            raise ArgumentError(f"batch_axis must be 0, 1 or None, not {batch_axis!r}.")
        objects, self._shards = {"model": model, "optimizer": optimizer}, shard
        super().__init__(
            objects, run_dir, callbacks=callbacks, progress=progress, resume=resume, strict=strict
        )
        self.loss_function, self.metrics = loss, metrics
        self.train = None if train is None else _batches.checked_source(train, "train")
        self.valid = None if valid is None else _batches.checked_source(valid, "valid")
        self.accumulate = as_integer(accumulate, "accumulate", least=1)
        self.precision = precision
        self.inputs: Any = None
        self.targets: Any = None
        self.outputs: Any = None
        self.loss: Any = None
        self._grads: Any = None
        self.loss_grads: Any = None
        self._targets_key, self._batch_axis = targets, batch_axis
        self._outputs: JoinedOutputs | None = None  # Set while predicting.
        self._stepper = Stepper()
        self._built_in = frozenset(vars(self))

    @property
    def grads(self) -> Any:
        """The batch's gradient, in the shape of the model."""
        if type(self._grads) is Lazy:
            self._grads = self._grads()
        return self._grads

    @grads.setter
    def grads(self, grads: Any) -> None:
        self._grads = grads

    @property
    def metrics(self) -> list[Any]:
        metrics: list[Any] = self.__dict__["metrics"]
        return metrics

    @metrics.setter
    def metrics(self, metrics: Sequence[Any]) -> None:
        is_list = isinstance(metrics, list | tuple)
        vars(self)["metrics"] = checked_metrics([*map(as_metric, metrics)] if is_list else metrics)

    @property
    def precision(self) -> str:
        return str(vars(self)["precision"])

    @precision.setter
    def precision(self, name: str) -> None:
        narrowed_by(name)
        vars(self)["precision"] = str(name)

    @with_short_tracebacks
    def fit(
        self,
        epochs: int | None = None,
        *,
        steps: int | None = None,
        more_epochs: int | None = None,
        resume: bool | None = None,
        strict: bool | None = None,
    ) -> None:
        """Train until `epochs` epochs or `steps` updates are done, or for `more_epochs` more.

        `epochs` and `steps` include the work of earlier calls, and if both are given, the first to
        be reached ends the fit. Reaching `steps` within an epoch pauses it, with no validation and
        no row in the history. A fit whose goal is already reached trains nothing, and prints a line
        to say so. `resume` and `strict` override the learner's own.

        With a run folder, `fit` restores the latest snapshot if that comes from the same call of
        `fit` or a later one. A call that had finished leaves the model and the history as it left
        them before. For this, the final snapshot of each fit is kept in addition to those that
        `Snapshots` keeps: at least the first four and the last four, and more while they fit in 2
        GiB. Their weights are loaded only if something reads them, which is an error if the
        snapshot is gone.

        An interrupted `fit(more_epochs=2)` keeps its goal when it is called again. So does a
        finished one, if the script was later killed or failed. Only if the script had ended does
        its last such call add two more epochs. A fit that was ended by `CancelFit` continues,
        unless the callback remembers to stop, as `EarlyStopping` does.

        `fit(epochs=0)` only restores the run, and needs none of its settings or callbacks. Without
        it, `evaluate` and `predict` raise an error on a folder that holds a trained run, unless you
        have loaded weights or the original script evaluated at the same point.
        """
        if self.train is None:
            raise ArgumentError("There is no data to train on.", hint="Pass train= to the Learner.")
        matched(self.valid, self.train)  # Fails now, and not after an epoch.
        if self.training:  # An epoch may be under way, and the mode changed in between.
            _modes.start_training(self.model)
        elif self._position.modes:
            _modes.evaluate(self.model)
        with self._strategy.active():
            for _ in self._session(Request(epochs, steps, more_epochs).checked(), resume, strict):
                pass

    @with_short_tracebacks
    def evaluate(self, loader: Iterable[Any] | None = None) -> dict[str, Any]:
        """Return the mean loss, metrics and reports over a loader, by default `valid`.

        The result is a dict such as `{"loss": ..., "accuracy": ...}`. Like `predict`, this fires
        the validation events for every callback but the one that calls it.
        """
        loader = matched(self.valid if loader is None else loader, self.train)
        means = self._pass_apart(loader, None)
        return {name.removeprefix("valid/"): mean for name, mean in means.items()}

    @with_short_tracebacks
    def predict(self, loader: Iterable[Any]) -> Any:
        """Return the outputs for every sample, in the source's order. Batches need no labels."""
        loader = in_source_order(matched(loader, self.train, self._targets_key))
        self._pass_apart(loader, outputs := JoinedOutputs())
        return outputs.joined(is_sharded=self._strategy.splits(loader))

    @with_short_tracebacks
    def top_losses(self, loader: Iterable[Any] | None = None, k: int = 10) -> TopLosses:
        """Return the `k` samples of a loader, by default `valid`, that have the highest losses.

        The loss is called on each sample as a batch of one, and NaN counts as the highest. Each
        item has its `position` in the unshuffled data, its `loss`, and its `inputs`, `outputs` and
        `targets` as NumPy arrays. The list prints as a table, and its `plot(classes)` shows images.
        """
        search = TopLossSearch(as_integer(k, "k", least=1))
        loader = in_source_order(matched(self.valid if loader is None else loader, self.train))
        self._pass_apart(loader, None, search)
        return search.found(is_sharded=self._strategy.splits(loader))

    def _chosen_strategy(self) -> _strategy.OneProcess:
        return _strategy.chosen(self.model if self._shards else None)

    @contextlib.contextmanager
    def _active(self) -> Iterator[None]:
        self.metrics[:] = map(as_metric, self.metrics)  # Some may have been appended.
        # Of a model, only the code counts: one of its many sizes may well equal a batch's.
        loss = type(self.model) if self.loss_function is None else self.loss_function
        known = hints.Hints.of([loss, self.metrics], self._batch_axis)
        with super()._active(), hints.learner.changed(hints=known):
            yield

    def _batches(self, source: Iterable[Any]) -> Iterator[Any]:
        hints.learner.hints.begin_pass(source, self)
        return super()._batches(source)

    def _narrow_dtype(self) -> Dtype | None:
        return narrowed_by(self.__dict__["precision"])

    def isolated(self) -> Any:
        if not self._is_fitting:  # The last batch's would stay in memory beside the trial's.
            self.grads = self.loss_grads = None
        return super().isolated()

    def _passes(self) -> Iterator[Any]:
        assert self.train is not None
        yield from self._pass(self.train, training=True)
        if self.valid is not None:
            yield from self._pass(matched(self.valid, self.train), training=False)
            self._restore_modes()

    def _work(self, batch: Any) -> Iterable[Any]:
        # A rank with no sample goes through the same motions, on a stand-in that weighs nothing.
        is_own = (stand_in := self._reader.stand_in) is None
        self._unpack(self._strategy.taken(batch, self._reader.source) if is_own else stand_in)
        if self._dispatcher.handlers(_BEFORE_BATCH, self):
            with own_samples(is_own):
                self._emit(_BEFORE_BATCH)
        self._meter.samples = (_batches.samples_in((self.inputs, self.targets)) or 1) * is_own
        try:
            if self._position.training:
                self._stepper.train(self)
            elif self._outputs is None:
                self._stepper.validate(self)
            else:
                self._stepper.predict(self)
                self._outputs.add(self.outputs, is_own)
        except CancelFit:
            self.batch += 1  # What it has done is kept, so a later fit must not do it again.
            raise
        return ()

    def _receive_report(self, name: str, value: Tensor | float) -> None:
        own = ("loss", *map(name_of, self.metrics))
        if self._meter.prefix and name.removeprefix(self._meter.prefix) in own:
            warn(f"The report {name!r} is left out: the learner's own column has that name.")
        else:
            super()._receive_report(name, value)

    def _unpack(self, batch: Any) -> None:
        has_targets, position = True, self._position
        if self._outputs is not None and isinstance(batch, tuple | list):
            known = position.input_count
            has_targets = len(batch) > known if known else accepts(self.model, (*batch[:-1],))
        self.inputs, self.targets = _batches.split(batch, self._targets_key, has_targets)
        self.outputs = self.loss = self._grads = self.loss_grads = None
        if position.training:
            position.input_count = len(self.inputs) if isinstance(self.inputs, tuple) else 1

    def _open_pass(self, source: Iterable[Any], training: bool) -> None:
        super()._open_pass(source, training)
        if training:
            _modes.start_training(self.model)
        else:
            self._position.modes = self._position.modes or _modes.of(self.model)
            _modes.evaluate(self.model)
            self._strategy.before_validation(self._replicated())

    def _restore_modes(self) -> None:
        _modes.restore(self.model, self._position.modes or {})
        self._position.modes = None

    def _close_pass(self) -> None:
        if self.training and self._position.window.batches:  # A stream ends without notice.
            with self._one_program(), contextlib.suppress(CancelBatch, CancelStep):
                self._stepper.close_window(self)

    def _close_epoch(self) -> None:
        self._restore_modes()
        self._position.window = Window()
        super()._close_epoch()

    def _pass_apart(
        self, loader: Any, outputs: JoinedOutputs | None, search: TopLossSearch | None = None
    ) -> dict[str, Any]:
        """Validate beside the run, which may be in the middle of anything, and leave it so."""
        source, attributes = _batches.checked_source(loader, "The loader"), vars(self).copy()
        self._resumer.before_evaluating()
        # A callback that evaluates does not hear of it, or it might evaluate again without end.
        self.callbacks = [x for x in self._own_callbacks() if x is not self._dispatcher.speaker]
        if search:
            self.callbacks, self.metrics = [*self.callbacks, search], []
        self._dispatcher, self._reader = Dispatcher(self.callbacks, self._strategy), BatchReader()
        self._position = Position(
            self.step, self.epoch, checked_step=self.step, input_count=self._position.input_count
        )
        self._meter = Meter(self.history, self._strategy.pooled)
        self._outputs, self._is_fitting = outputs, False
        try:
            with (
                self._strategy.active(),
                self._active(),
                contextlib.suppress(CancelEpoch, CancelFit),
            ):
                for _ in self._pass(source, training=False):
                    pass
            return self._meter.means(self.metrics)
        finally:
            self._restore_modes()
            vars(self).update(attributes)

    def _replicated(self) -> dict[str, Any]:
        return {**self.objects, "loss_function": owner_of(self.loss_function)}

    def _probed(self) -> dict[str, Any]:
        return {"model": self.model, "loss_function": self.loss_function}

    def _split(self, batch: Any = None) -> tuple[Any, Any]:
        if batch is None:
            return self.inputs, self.targets
        return _batches.split(self._strategy.taken(_batches.as_tensors(batch)), self._targets_key)

    def _probe(self, inputs: Any, targets: Any) -> tuple[Any, Any]:
        attributes = vars(self).copy()  # A model or a loss may read the batch from the learner.
        self.inputs, self.targets, self.outputs, self.loss = inputs, targets, None, None
        try:
            if self.loss_function is None:
                inputs = with_targets(self.model, inputs, targets, self._targets_key)
                return None, call_model(self.model, inputs)
            self.outputs = call_model(self.model, inputs)
            return self.outputs, self.loss_function(self.outputs, targets)
        finally:
            vars(self).update(attributes)

    def _sources(self) -> dict[str, Any]:
        return {"train": self.train, "valid": self.valid}

    def _stateful(self) -> list[Any]:
        return [*self.callbacks, self.objects["optimizer"]]
