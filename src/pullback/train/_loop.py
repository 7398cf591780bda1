"""The order of events, from a fit down to a batch. `Run` and `Learner` supply the batch's work."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from pullback import _cluster
from pullback._base import timeline
from pullback._base.errors import ArgumentError
from pullback._runtime import pending
from pullback._runtime.overwriting import LateInterrupt
from pullback._tensor.tensor import Tensor
from pullback.nn._running import noting_replacements
from pullback.train import _batches, _ranks
from pullback.train._dispatch import Dispatcher
from pullback.train._events import Cancel, CancelBatch, CancelEpoch, CancelFit, CancelStep, Event
from pullback.train._place import Goal, Place, placed
from pullback.train._reports import Sums
from pullback.train._resume import generators

_PASSES = {
    True: ("train/", Event.BEFORE_TRAIN, Event.AFTER_TRAIN),
    False: ("valid/", Event.BEFORE_VALIDATE, Event.AFTER_VALIDATE),
}


class Loop:
    """Each scope is a generator, so that a hand-written loop can be the innermost one.

    A scope starts from the run's place, so starting, continuing and resuming are the same thing.
    """

    step: int = placed("step")
    epoch: int = placed("epoch")
    batch: int = placed("batch")
    batch_count: int | None = placed("batch_count")
    training: bool = placed("training")
    metrics: Sequence[Any] = ()
    _saved_attributes: tuple[str, ...] = ()

    def __init__(self, objects: Mapping[str, Any], callbacks: Sequence[Any]) -> None:
        self.objects, self.callbacks = dict(objects), list(callbacks)
        self.history: list[dict[str, Any]] = []
        self.goal = Goal()
        self._place, self._reader = Place(), _batches.Reader()
        self._dispatcher = Dispatcher(self.callbacks)
        self._reports: list[tuple[str, Tensor | float]] = []
        self._prefix, self._samples = "", 1  # What a report is named and weighted by just now.
        self._was_cut_short = False
        self._pooled = Sums(), Sums()  # This rank's sums at some moment, and those of all.

    def recent(self) -> dict[str, float]:
        """Read the means so far in the current pass, under their names in the history."""
        own, pooled = self._pooled
        means = (pooled if own is self._place.sums else self._place.sums).means(self.metrics)
        return {name: x for name, x in means.items() if name.startswith(_PASSES[self.training][0])}

    def _pool_sums(self) -> Sums:
        """Return the sums of all ranks, which must all call it."""
        own = self._place.sums
        self._pooled = own, _ranks.pooled(own) if _cluster.size > 1 else own
        return self._pooled[1]

    def _fit(self) -> Iterator[Any]:
        try:
            self._emit(Event.BEFORE_FIT)
            self._reports.clear()  # It fires again on resume, so they would count twice.
            pending.barrier()  # Work left from before would make the first step a special program.
            while not self._place.has_reached(self.goal):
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
        self._was_cut_short = True
        with contextlib.suppress(CancelEpoch):
            self._begin(Event.BEFORE_EPOCH)
            yield from self._passes()
            self._was_cut_short = False
        self._close_epoch()
        with contextlib.suppress(CancelEpoch):
            self._ask_triggers(Event.AFTER_EPOCH)

    def _pass(self, source: Iterable[Any], training: bool) -> Iterator[Any]:
        prefix, before, after = _PASSES[training]
        if after in self._place.fired:
            return
        self._prefix = prefix
        try:
            if before not in self._place.fired:
                self._open_pass(source, training)
                self._begin(before)
                self._place.generators = generators.capture()
            self.batch_count = _batches.length_of(source)  # A pause may have changed it.
            yield from self._batches(source)
            self._close_pass()
            self._place.fired += (after,)
            self._announce(after)
        finally:
            self._prefix = ""

    def _batches(self, source: Iterable[Any]) -> Iterator[Any]:
        with self._reader.opened(source, self.epoch, self.batch, self._place.generators) as batches:
            for batch in timeline.waiting_for("(waiting for data)", batches):
                yield from self._batch(_batches.as_tensors(batch))
                if self.training and self._place.has_reached(self.goal):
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
            with self._one_program():
                with contextlib.suppress(CancelBatch, CancelStep):
                    yield from self._work(batch)
                self._place.batch += 1
            with contextlib.suppress(CancelBatch, CancelStep):
                self._ask_triggers(Event.AFTER_BATCH)
        finally:
            self._samples = 1

    @contextlib.contextmanager
    def _one_program(self) -> Iterator[None]:
        """Run a block's tensor work at its end. A failure undoes the block; a cancel keeps it."""
        stop: BaseException | None = None
        with self._undone_on_failure(), pending.step():
            try:
                yield
            except (Cancel, GeneratorExit) as raised:
                stop = raised
            self._collect_reports()
        if stop:
            raise stop

    @contextlib.contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        """Do for the place, and for attributes that are replaced, what a step does for tensors."""
        place, objects = vars(self._place).copy(), self.objects.copy()
        own = {name: getattr(self, name) for name in self._saved_attributes}
        saved = [(x, vars(x).copy()) for x in self._stateful() if hasattr(x, "__dict__")]
        replaced: list[tuple[Any, str, Any]] = []
        try:
            with noting_replacements(replaced):
                yield
        except (Cancel, LateInterrupt):
            raise
        except BaseException:
            vars(self._place).update(place)
            vars(self).update(own)
            self.objects.update(objects)
            for module, name, old in reversed(replaced):
                vars(module)[name] = old
            self._reports.clear()
            for owner, attributes in saved:
                if owner is not self._dispatcher.speaker:  # It may have noted that it raised.
                    vars(owner).update({k: x for k, x in attributes.items() if k[0] != "_"})
            raise

    def _begin(self, event: Event) -> None:
        if event not in self._place.fired:
            with self._undone_on_failure():
                self._emit(event)
            self._place.fired += (event,)
            self._collect_reports()

    def _ask_triggers(self, event: Event) -> None:
        try:
            self._announce(event)
        finally:
            if self.training or event is Event.AFTER_EPOCH:
                self._place.checked_step = self.step

    @property
    def _new_steps(self) -> range:
        return range(self._place.checked_step + 1, self.step + 1)

    def _open_pass(self, source: Iterable[Any], training: bool) -> None:
        self.training, self.batch, self.batch_count = training, 0, _batches.length_of(source)

    def _close_epoch(self) -> None:
        self._place.fired += (Event.BEFORE_EPOCH,)  # Even if it was cancelled, its reports count.
        self._collect_reports()
        means = self._pool_sums().means(self.metrics)
        self._place.sums, self._place.fired, self._place.generators = Sums(), (), None
        self.epoch += 1
        self.history.append({"epoch": self.epoch, "step": self.step, **means})

    def _receive_report(self, name: str, value: Tensor | float) -> None:
        self._reports.append((name if "/" in name else self._prefix + name, value))

    def _collect_reports(self) -> None:
        if not self._reports:
            return
        reports, self._reports = self._reports, []
        if self._place.fired:
            self._place.sums = self._place.sums.plus_reports(reports, self._samples)
        elif self.history:  # The epoch is over, and its row is made.
            self.history[-1].update(Sums().plus_reports(reports, 1).means())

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

    def _close_pass(self) -> None:
        """Finish what the last batch of a pass has left."""

    def _rest(self) -> None:
        """The state is whole here, so this is where a run may be saved or stopped."""

    def _stateful(self) -> list[Any]:
        return self.callbacks
