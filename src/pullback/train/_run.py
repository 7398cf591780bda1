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

    `objects` names all that is to be saved: models, optimizers and other trees. `run_dir` is a
    path or an fsspec URL. With `resume=False` an old run there is moved aside, and with
    `strict=False` another experiment goes on from the saved values that fit it.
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
        """Yield batches until epoch `epochs` or step `steps`, from where the run stands.

        The body of the loop runs as one program. After a `break` or an exception there, the batch
        counts as not done, and no snapshot is taken of it.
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
        """Train inside this block for a trial. Nothing is written, and afterwards all is as before.

        The exception is the attributes of callbacks, which may hold what the trial found.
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
