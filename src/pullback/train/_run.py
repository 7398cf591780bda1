"""A run: callbacks, reports, snapshots and resume around a loop that is written by hand."""

import contextlib
import copy
import functools
import os
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

from pullback._base.errors import ArgumentError, ArgumentTypeError
from pullback._runtime.context import context
from pullback._storage.folder import Folder
from pullback.distributed._shards import own_samples
from pullback.train import _batches
from pullback.train._dispatch import Dispatcher
from pullback.train._events import Cancel, Event
from pullback.train._loop import TrainingLoop
from pullback.train._position import Request
from pullback.train._reporters import default_reporters
from pullback.train._resume.resumer import FolderResumer, Resumer
from pullback.train._resume.state import Rollback, RunState
from pullback.train._resume.values import spill
from pullback.train._signals import Signals
from pullback.train._step.reports import listener


class Run(TrainingLoop):
    """Gives a hand-written loop callbacks, triggers, reports, snapshots and resume.

    `step` counts batches, and callbacks receive the events of the fit, the epoch, the training pass
    and the batch. Progress goes to standard output, as one updating line in a terminal or a
    notebook, and as a plain line every 30 seconds in a pipe.

    **Changes between starts.** A folder is resumed only by the experiment that made it. Different
    data, different code in the model or the loss, different parameters, and another class of layer
    or optimizer are always errors. Edited initial values are ignored in favour of the snapshot's,
    and replacing NaN or infinities in the data is allowed. Other edits depend on whether the run
    has anything left to train:

    - An edited setting, such as `lr`, a dropout rate or a callback's argument, applies with a
      warning. So does a new `batch_size`, and the epoch still gives each sample once. An edited
      schedule, or an edited float in a callback's code, applies too. In a finished run, all are
      errors.
    - If callbacks were added or removed, the others are matched by class and then by order. In a
      finished run this is an error if the callback affects batches, rates or the validated weights.
    - A new metric, watcher such as `KeepBest`, `Statistics` or step `Log` applies from then on. In
      a finished run it is an error. To compute a new metric, call `fit(epochs=0)` and `evaluate()`.
    - Another random seed gives a warning, and the snapshot's random state is used, so seeding from
      the clock does no harm. A goal below what has been done ends the run. In a finished run, both
      are errors.

    **How an experiment is recognised.** A snapshot holds a fingerprint of the data, and the outputs
    and loss of one fixed batch, which a resume computes again. Both tolerate rounding and neither
    affects the run. Arrays and tables are represented by their length and up to 1 MiB of evenly
    spaced rows from each field. A data set or a list of batches is represented by its length, the
    rows that a split chose, and 16 items. A stream is not read: the arrays, long lists and files
    that it holds represent it, and its fixed batch is synthetic. Only the data is compared in a
    hand-written loop, on another number of ranks, and where the loss is not repeatable or the model
    refers to a queue, an iterator or an open file.

    **Remote folders.** A store needs only put, get, list and delete, and credentials come from its
    usual places or from fsspec's configuration. Snapshots pass through a temporary file. The end of
    a fit waits two minutes for an unreachable store, and then raises an error that says where the
    snapshot is. The folder is locked by a lease that is renewed every 4 seconds. Another host takes
    over after 20 seconds without a renewal, and a process that has lost its lease stops. Two hosts
    that start at the same moment are reliably told apart only if the store has conditional writes.

    Args:
        objects: Everything to be saved, by name: models, optimizers and other trees.
        run_dir: A path or an fsspec URL for the logs and snapshots.
        callbacks: `Callback` objects, and functions of `(event, run)`.
        resume: With False, an old run is moved to `earlier-1/`, or the next free number. A restart
            by a launcher still resumes the new run. A folder whose `snapshots/` was deleted is
            treated in the same way.
        strict: With False, the errors above become warnings. Whatever fits is restored, and the
            rest starts afresh, along with its optimizer state and the callbacks.
    """

    def __init__(
        self,
        objects: Mapping[str, Any],
        run_dir: str | os.PathLike[str] | None = None,
        *,
        callbacks: Sequence[Any] = (),
        progress: bool = True,
        resume: bool = True,
        strict: bool = True,
    ) -> None:
        if not isinstance(objects, Mapping) or not all(isinstance(key, str) for key in objects):
            raise ArgumentTypeError(
                'Name the objects of a run, as in Run({"model": model, "optimizer": optimizer}).'
            )
        if not isinstance(callbacks, list | tuple):
            raise ArgumentTypeError(f"callbacks must be a list, not {callbacks!r}.")
        folder = None if run_dir is None else Folder(run_dir)
        self.error: BaseException | None = None
        super().__init__(objects, callbacks)
        is_shown = progress and self._strategy.is_writer
        self._reporters = default_reporters(folder is not None, is_shown, callbacks)
        self.callbacks += self._reporters
        self._resumer = (
            FolderResumer(self, folder, resume, strict, is_quiet=not progress)
            if folder
            else Resumer(self)
        )
        self.folder = folder if self._strategy.is_writer else None
        self._signals = Signals()
        self._source: Iterable[Any] = ()
        self._open_loop: weakref.ref[Generator[Any, None, None]] | None = None
        self._is_fitting = False
        self._built_in = frozenset(vars(self))

    def batches(
        self,
        loader: Iterable[Any],
        epochs: int | None = None,
        *,
        steps: int | None = None,
        more_epochs: int | None = None,
    ) -> Iterator[Any]:
        """Yield batches until `epochs` epochs or `steps` batches are done, or for `more_epochs`.

        The body of the loop runs as one program. After a `break` or an exception in the body,
        tensors keep their changes and `after_fit` fires, but the batch counts as not done and no
        snapshot is saved. To stop with a snapshot, raise `CancelFit` from a callback.
        """
        request = Request(epochs, steps, more_epochs).checked()
        earlier = self._open_loop and self._open_loop()
        if earlier and not earlier.gi_running:  # type: ignore[attr-defined]
            earlier.close()
        self._source = _batches.checked_source(loader, "The loader")
        self._open_loop = weakref.ref(loop := self._session(request))
        return loop

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """Inside this block, train without writing any file, and then undo the training.

        The model, optimizer, position, history and random state are restored. The attributes of
        callbacks are not, so they can hold what the trial found.
        """
        rollback = Rollback(self, ["objects", "learner", "progress"], tensors=False)
        spill(rollback.state.values)
        self._position, self._meter = copy.copy(self._position), copy.copy(self._meter)
        self._meter.reports, self._reader = [], copy.copy(self._reader)
        self.callbacks = self._own_callbacks()
        self.folder, self._is_fitting, self._signals = None, False, Signals()
        self._resumer, self._dispatcher = (
            Resumer(self, is_trial=True),
            Dispatcher(self.callbacks, self._strategy),
        )
        try:
            yield
        finally:
            rollback.restore()

    def _session(
        self, request: Request, resume: bool | None = None, strict: bool | None = None
    ) -> Generator[Any, None, None]:
        """One call of `fit` or `batches`."""
        if self._is_fitting:
            raise ArgumentError(
                "This run is already training.", hint="For a trial, use `with learner.isolated():`."
            )
        with self._resumer.opened(request, resume, strict) as goal:
            if goal is None:
                return
            self.goal, self._started_at, self._is_fitting = goal, time.monotonic(), True
            try:
                with self._signals.deferred(), self._active():
                    yield from self._fit_and_save()
            finally:
                self._is_fitting = False

    def _fit_and_save(self) -> Iterator[Any]:
        try:
            yield from self._fit()
            self._strategy.end(self._replicated())
            self._meter.pooled()
            with contextlib.suppress(Cancel):
                self._announce(Event.AFTER_FIT)
        except GeneratorExit:  # The loop was left somewhere in its body, so the state is not whole.
            with contextlib.suppress(Cancel):
                self._announce(Event.AFTER_FIT)
            raise
        except BaseException as error:
            self._fail(error)
            raise
        self._resumer.finish()

    def _fail(self, error: BaseException) -> None:
        """Save what can be saved and tell the callbacks, without hiding the error."""
        is_whole = self._strategy.can_save_after_an_error and not self._signals.was_forced
        undone = None if self._dispatcher.has_announced_an_error else error
        steps: list[Callable[[], None]] = [lambda: self._resumer.rescue(undone)] * is_whole
        steps.append(functools.partial(self._announce, Event.ON_ERROR))
        self.error = error
        for step in steps:
            try:
                step()
            except Cancel:
                pass
            except Exception as another:
                error.add_note(f"While stopping, this happened too: {another!r}")
        self.error, self._dispatcher.has_announced_an_error = None, False

    @contextlib.contextmanager
    def _active(self) -> Iterator[None]:
        with (
            listener.changed(receive=self._receive_report),
            # One line compiles training, validation and a window's ends, each for two batch sizes.
            context.changed(always_compile=True, compilations={}, too_many_programs=16),
        ):
            yield

    def _rest(self) -> None:
        if not self._is_fitting:
            return
        self._resumer.rest()
        if number := self._strategy.highest("the end of a batch", self._signals.waiting or 0):
            self._resumer.rescue()
            # A rank that left earlier would end rank 0.
            self._signals.waiting = self._strategy.highest("the last snapshot", number)
            self._signals.deliver()

    def _before_batches(self) -> None:
        if self._is_fitting:
            self._resumer.before_batches()

    def _passes(self) -> Iterator[Any]:
        return self._pass(self._source, training=True)

    def _work(self, batch: Any) -> Iterable[Any]:
        self._meter.samples = (
            (_batches.samples_in(batch) or 1) if self._reader.stand_in is None else 0
        )
        with own_samples(self._meter.samples):
            self._emit(Event.BEFORE_BATCH)
            yield batch
        self.step += 1

    def _sources(self) -> dict[str, Any]:
        return {"train": self._source}

    def _settings(self) -> dict[str, Any]:
        return RunState(self, ["objects", "learner", "loaders", "callbacks"]).settings

    def _own_callbacks(self) -> list[Any]:
        return [x for x in self.callbacks if not any(x is each for each in self._reporters)]
