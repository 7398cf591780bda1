"""The order of events, from a fit down to a batch. `Run` and `Learner` supply the batch's work."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from pullback._base import timeline
from pullback._base.errors import ArgumentError
from pullback._graph.types import Dtype
from pullback._runtime import pending
from pullback._runtime.context import context
from pullback._runtime.transaction import Transaction, on_failure
from pullback._tensor.tensor import Tensor
from pullback.train import _batches, _strategy
from pullback.train._dependencies import Opaque, public
from pullback.train._dispatch import Dispatcher
from pullback.train._events import Cancel, CancelBatch, CancelEpoch, CancelFit, CancelStep, Event
from pullback.train._meter import Meter
from pullback.train._position import Goal, Position, of_position
from pullback.train._reader import BatchReader

_PASSES = {
    True: ("train/", Event.BEFORE_TRAIN, Event.AFTER_TRAIN),
    False: ("valid/", Event.BEFORE_VALIDATE, Event.AFTER_VALIDATE),
}
_BATCH_CANCELS = CancelBatch, CancelStep
_AFTER_BATCH = Event.AFTER_BATCH  # An enum is slow to give a member.


class _OneProgram(pending.step):
    """Run a block's tensor work at its end. A failure undoes the block; a cancel keeps it.

    Every batch pays for this, so it names its base: `super()` would double the cost.
    """

    __slots__ = ("_precision", "_run")

    def __init__(self, run: "TrainingLoop") -> None:
        Transaction.__init__(self)
        self._run = run

    def __enter__(self) -> Transaction:
        run, state = self._run, context.__dict__
        restore, precision = run._restorer(), run._narrow_dtype()
        Transaction.__enter__(self).undos.append(restore)
        self._precision, state["precision"] = state["precision"], precision
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None or isinstance(error, (Cancel, GeneratorExit)):
                error = None
                self._run._collect_reports()
        except BaseException as failure:
            error = failure
            raise
        finally:
            context.precision = self._precision
            pending.step.__exit__(self, kind, error, traceback)


class TrainingLoop(Opaque):
    """Each scope is a generator, so that a hand-written loop can be the innermost one.

    A scope starts from the run's position, so starting, continuing and resuming are the same thing.
    """

    step: int = of_position("step")
    epoch: int = of_position("epoch")
    batch: int = of_position("batch")
    batch_count: int | None = of_position("batch_count")
    training: bool = of_position("training")
    metrics: Sequence[Any] = ()
    _saved_attributes: tuple[str, ...] = ()
    _built_in: frozenset[str] = frozenset()  # The attributes that are not a user's own.

    def __init__(self, objects: Mapping[str, Any], callbacks: Sequence[Any]) -> None:
        self.objects, self.callbacks = dict(objects), list(callbacks)
        self.goal, self._started_at = Goal(), time.monotonic()
        self._position, self._reader = Position(), BatchReader()
        self._strategy = self._chosen_strategy()
        self._dispatcher = Dispatcher(self.callbacks, self._strategy)
        self._meter = Meter([], self._strategy.pooled)

    def _chosen_strategy(self) -> _strategy.OneProcess:
        return _strategy.chosen()

    @property
    def history(self) -> list[dict[str, Any]]:
        """A row for each epoch: `epoch`, `step`, and the means of losses, metrics and reports."""
        return self._meter.history

    @history.setter
    def history(self, rows: list[dict[str, Any]]) -> None:
        self._meter.history = rows

    def recent(self) -> dict[str, Any]:
        """Read the means so far in the current pass, under their names in the history."""
        means = self._meter.recent(self.metrics)
        return {name: x for name, x in means.items() if name.startswith(_PASSES[self.training][0])}

    def _fit(self) -> Iterator[Any]:
        try:
            self._emit(Event.BEFORE_FIT)
            self._meter.reports.clear()  # It fires again on resume, so they would count twice.
            pending.barrier()  # Work left from before would make the first step a special program.
            while not self._position.has_reached(self.goal):
                self._rest()
                yield from self._epoch()
        except CancelFit:
            pass
        except Cancel as stray:
            name = type(stray).__name__
            raise ArgumentError(
                f"{name} was raised outside any {name.removeprefix('Cancel').lower()}.",
                hint="Raise it in an event of that scope, or raise CancelFit.",
            ) from stray

    def _epoch(self) -> Iterator[Any]:
        self._position.was_cut_short = True
        with contextlib.suppress(CancelEpoch):
            self._begin(Event.BEFORE_EPOCH)
            yield from self._passes()
            self._position.was_cut_short = False
        self._close_epoch()
        with contextlib.suppress(CancelEpoch):
            self._ask_triggers(Event.AFTER_EPOCH)

    def _pass(self, source: Iterable[Any], training: bool) -> Iterator[Any]:
        prefix, before, after = _PASSES[training]
        if after in self._position.fired:
            return
        self._meter.prefix = prefix
        try:
            if before not in self._position.fired:
                self._open_pass(source, training)
                self._begin(before)
                self._reader.begin_pass(source, self._position)
            self._before_batches()
            yield from self._batches(source)
            self._close_pass()
            self._position.fired += (after,)
            self._announce(after)
        finally:
            self._meter.prefix = ""

    def _batches(self, source: Iterable[Any]) -> Iterator[Any]:
        with contextlib.closing(self._reader.opened(source, self._position)) as batches:
            for batch in timeline.waiting_for("(waiting for data)", batches):
                yield from self._batch(_batches.as_tensors(batch))
                if self._position.training and self._position.has_reached(self.goal):
                    raise CancelFit
                self._rest()
        if not self.batch:
            raise ArgumentError(
                f"The {'training' if self.training else 'validation'} data gave no batches "
                f"in epoch {self.epoch + 1}.",
                hint="A generator can be read only once: pass something that can be read again."
                * isinstance(source, Iterator),
            )

    def _batch(self, batch: Any) -> Iterator[Any]:
        try:
            with _OneProgram(self):
                try:  # noqa: SIM105, because `suppress` is slow.
                    yield from self._work(batch)
                except _BATCH_CANCELS:
                    pass
                self._position.batch += 1
            self._strategy.after_batch(self._meter.sums)
            self._ask_triggers(_AFTER_BATCH)
        except _BATCH_CANCELS:
            pass
        finally:
            self._meter.samples = 1

    def _one_program(self) -> pending.step:
        return _OneProgram(self)

    def _narrow_dtype(self) -> Dtype | None:
        return context.precision

    def _restorer(self) -> Callable[[], None]:
        """Return what puts back the position, the sums and the attributes, as they are now."""
        position, objects = self._position.__dict__.copy(), self.objects.copy()
        own = [*map(self.__dict__.__getitem__, self._saved_attributes)]
        others = []
        for owner in self._stateful():
            if (attributes := getattr(owner, "__dict__", None)) is not None:
                others.append((owner, attributes.copy()))
        return functools.partial(self._put_back, position, objects, self._meter.sums, own, others)

    def _put_back(self, position: Any, objects: Any, sums: Any, own: Any, others: Any) -> None:
        vars(self._position).update(position)
        self._meter.sums = sums
        vars(self).update(zip(self._saved_attributes, own, strict=True))
        self.objects.update(objects)
        self._meter.reports.clear()
        for owner, attributes in others:
            if owner is not self._dispatcher.speaker:  # It may have noted that it raised.
                vars(owner).update({k: x for k, x in attributes.items() if k[0] != "_"})

    def _begin(self, event: Event) -> None:
        if event not in self._position.fired:
            with Transaction(is_step=False) as transaction:
                on_failure(self._restorer())
                try:
                    self._emit(event)
                except Cancel:
                    transaction.failures = ()
                    raise
            self._position.fired += (event,)
            self._collect_reports()

    def _ask_triggers(self, event: Event) -> None:
        try:
            self._dispatcher.announce(event, self)
        finally:
            if (position := self._position).training or event is Event.AFTER_EPOCH:
                position.checked_step = position.step

    def _open_pass(self, source: Iterable[Any], training: bool) -> None:
        self.training, self.batch, self.batch_count = training, 0, _batches.length_of(source)

    def _close_epoch(self) -> None:
        position = self._position
        position.fired += (Event.BEFORE_EPOCH,)  # Even if it was cancelled, its reports count.
        self._collect_reports()
        self._meter.add_row(position.epoch + 1, position.step, self.metrics)
        position.epoch, position.fired = position.epoch + 1, ()
        position.generators = position.batching = self._reader.pass_start = None

    def _receive_report(self, name: str, value: Tensor | float) -> None:
        self._meter.receive(name, value)

    def _collect_reports(self) -> None:
        if self._meter.reports:
            self._meter.collect(is_in_epoch=bool(self._position.fired))

    def _emit(self, event: Event) -> None:
        self._dispatcher.emit(event, self)

    def _announce(self, event: Event) -> None:
        self._dispatcher.announce(event, self)

    def _passes(self) -> Iterator[Any]:
        """Go through an epoch's data."""
        raise NotImplementedError

    def _work(self, batch: Any) -> Iterable[Any]:
        """Do one batch's work, beginning with `before_batch`."""
        raise NotImplementedError

    def _sources(self) -> dict[str, Any]:
        """Return the data of the passes, by name."""
        raise NotImplementedError

    def _step_attributes(self) -> dict[str, Any]:
        """Return the attributes that the step may depend on, beside the objects and the data."""
        own = {name: x for name, x in public(self).items() if name not in self._built_in}
        return own | {name: getattr(self, name) for name in (*self._saved_attributes, "metrics")}

    def _replicated(self) -> dict[str, Any]:
        """Return what must be equal on all ranks."""
        return self.objects

    def _probed(self) -> dict[str, Any]:
        """Return what `_probe` calls, by name. A loop that is written by hand has nothing."""
        return {}

    def _split(self, batch: Any = None) -> tuple[Any, Any]:
        """Return the inputs and the targets of a batch, by default the latest."""
        raise NotImplementedError

    def _probe(self, inputs: Any, targets: Any) -> tuple[Any, Any]:
        """Return a batch's outputs and loss, with no event and no update."""
        raise NotImplementedError

    def _before_batches(self) -> None:
        """Callbacks have had their turns before this pass, or before the rest of it."""

    def _close_pass(self) -> None:
        """Finish what the last batch of a pass has left."""

    def _rest(self) -> None:
        """The state is whole here, so this is where a run may be saved or stopped."""

    def _stateful(self) -> list[Any]:
        return self.callbacks
