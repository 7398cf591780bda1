"""What happens around each `fit`: locking, restoring the right stage, and taking snapshots."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from pullback._base.errors import ArgumentTypeError
from pullback._runtime import pending
from pullback._storage.folder import Folder
from pullback.train._loop import TrainingLoop
from pullback.train._position import Goal, Request
from pullback.train._reporters.table import print_once
from pullback.train._resume import endings, values
from pullback.train._resume.changes import Changes
from pullback.train._resume.containers import Originals
from pullback.train._resume.identity import RunIdentity
from pullback.train._resume.resumption import Resumption, refuse, require_found
from pullback.train._resume.retention import Retention
from pullback.train._resume.sharded import store_for
from pullback.train._resume.snapshots import Series, Snapshots
from pullback.train._resume.stages import FitEnd, Stages
from pullback.train._resume.state import Lost, RunState
from pullback.train._resume.store import WHOLE, Header
from pullback.train._resume.torn import TornStateCheck
from pullback.train._resume.untrained import Untrained

_WHAT_IS_SAVED = (
    "Keep state in numbers, strings, arrays, tensors, and containers or plain objects of them. If "
    "this is no state, make it in `before_fit` or start the attribute's name with an underscore."
)


class Resumer:
    """For a run with no folder, it only keeps the goal of an interrupted fit."""

    def __init__(self, run: TrainingLoop, is_trial: bool = False) -> None:
        self._run, self.is_trial = run, is_trial
        self._stages, self._series = Stages(), Series(run)

    @contextlib.contextmanager
    def opened(
        self, request: Request, resume: bool | None, strict: bool | None
    ) -> Iterator[Goal | None]:
        """Begin a call, and give its goal, or None if there is nothing to do."""
        if not self.is_trial:
            self._series.choose(has_folder=False)
        if not self._stages.is_retry(request):
            self._stages.open(request, request.goal(self._run.epoch), {})
        yield self._goal_unless(self._has_no_work())

    def request(self, snapshots: Snapshots) -> None:
        """Have a snapshot taken at the next rest, once all callbacks have had their turn."""

    def before_batches(self) -> None:
        """Check that callbacks have made again what a snapshot could not hold."""

    def before_evaluating(self) -> None:
        """Check that the weights are the ones that the script means."""

    def rest(self) -> None:
        """Take the snapshots that are due."""

    def rescue(self, undone: BaseException | None = None) -> None:
        """Save a run that is about to stop, perhaps for an error whose batch was `undone`."""

    def finish(self) -> None:
        self._stages.close({}, None)

    def _has_no_work(self) -> bool:
        stages = self._stages
        return not stages.was_retried and self._run._position.has_reached(stages.calls[-1].goal)

    def _goal_unless(self, is_done: bool) -> Goal | None:
        run = self._run
        if not is_done:
            run._strategy.start(run._replicated())
            return self._stages.calls[-1].goal
        self._close()
        print_once(
            f"Nothing to train: this fit is already finished (epoch {run.epoch}, step {run.step})."
        )
        return None

    def _close(self) -> None:
        self._stages.close({}, None)


@dataclasses.dataclass
class _Fit:
    """What is known of the present call."""

    identity: RunIdentity
    changes: Changes
    strict: bool
    saved: FitEnd | None = None  # Its latest snapshot. Without one, it has nothing to restore.
    saved_at: Any = None
    lost: Lost = dataclasses.field(default_factory=dict)
    remade: set[str] | None = None  # What cannot be saved, but is there before the first batch.
    watch: TornStateCheck | None = None  # Since the last snapshot.
    was_finished: bool = False
    unapplied: list[str] = dataclasses.field(default_factory=list)  # Edits that need a step.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # When it was interrupted.


class FolderResumer(Resumer):
    def __init__(
        self, run: TrainingLoop, folder: Folder, resume: bool, strict: bool, is_quiet: bool
    ) -> None:
        super().__init__(run)
        self._resume, self._strict, self._is_quiet = resume, strict, is_quiet
        self._store = store_for(folder, run)
        self._retention, self._untrained = Retention(), Untrained(run)
        self._fit: _Fit | None = None
        self._changed: dict[Any, Any] = {}  # What earlier calls have changed.
        self._originals: Originals = {}
        self._lost: Lost = {}
        self._known_edits: set[str] = set()

    @contextlib.contextmanager
    def opened(
        self, request: Request, resume: bool | None, strict: bool | None
    ) -> Iterator[Goal | None]:
        self._series.choose(has_folder=True)
        with self._store.locked():
            has_work = self._begin(request, resume, self._strict if strict is None else strict)
            try:
                yield self._goal_unless(not has_work)
            finally:
                self._series.due.clear()
                if self._fit:
                    self._fit.settings = RunState(self._run, changes=self._fit.changes).settings
                self._store.wait()

    def request(self, snapshots: Snapshots) -> None:
        self._series.due.append(snapshots)

    def before_batches(self) -> None:
        if (fit := self._fit) and fit.remade is None:
            fit.changes.note_start()
            now = RunState(self._run, changes=fit.changes)
            made = fit.identity.made_by_a_call()
            lost = {path: each for path, each in fit.lost.items() if path not in made}
            require_found(lost, now.code, fit.changes, fit.strict)
            fit.lost, fit.remade = {}, made | now.unsaved.keys()
            fit.watch = TornStateCheck(self._run, fit.identity.scratch)
            self._untrained.note_start()

    def before_evaluating(self) -> None:
        if not self._stages.calls:
            header = self._store.newest(verify=False) if self._resume else None
            self._untrained.check(header and header.content, self._store.folder.url, self._strict)

    def rest(self, is_last: bool = False) -> None:
        if self._store.is_busy:
            self._store.poll()
        if self._series.due and (fit := self._fit) and not fit.lost:
            for snapshots, keeps in self._series.take():
                self._write(fit, snapshots, keeps, is_last)

    def rescue(self, undone: BaseException | None = None) -> None:
        if (fit := self._fit) and self._run._position.key != fit.saved_at:
            if undone and fit.watch and (suspect := fit.watch.suspect()):
                undone.add_note(
                    f"No snapshot was taken, since the failed batch may have changed {suspect}. "
                    "A restart goes on from the one before."
                )
                self._series.due.clear()
            else:
                self._series.request_whole()
        self.rest(is_last=True)
        self._store.wait()

    def finish(self) -> None:
        fit = self._fit
        assert fit
        if fit.was_finished and self._run._position.key == fit.saved_at:  # A callback stopped it.
            self._close()
            return refuse(fit.unapplied, self._store.folder.url, fit.strict)
        self._stages.close(RunState(self._run, changes=fit.changes).settings, fit.saved)
        try:
            self._series.request_whole()
            self.rest(is_last=True)
        finally:
            self._leave(fit)

    def _begin(self, request: Request, resume: bool | None, strict: bool) -> bool:
        """Open the call, and return whether it has work."""
        run, stages, store = self._run, self._stages, self._store
        is_retry, unfinished = stages.is_retry(request), self._fit
        if unfinished and not is_retry:
            self._close(unfinished.settings)
        live = RunState(run)
        _require_savable(live.unsaved, "is a {}, which cannot be saved")
        store.prepare(self._resume if resume is None else resume)
        self._resume = True
        fit = self._fit_for(live, strict, unfinished if is_retry else None)
        number, header = len(stages.calls) - is_retry, store.newest()
        names = store.names()
        if header:
            self._retention = Retention.of(header.content, names, self._series.by_prefix())
            self._untrained.adopt(header.content)
        if header and len(header.content["calls"]) > number:
            has_work = self._resume_from(header, live, number, request, fit)
        else:
            if not is_retry:
                # A restart must see that the stage before is past, if it would train on.
                earlier = stages.calls and stages.calls[-1].request.goal(run.epoch)
                if earlier and not run._position.has_reached(earlier):
                    self._series.request_whole()
                stages.open(request, request.goal(run.epoch), live.settings)
            has_work = not self._has_no_work()
        self._fit = fit
        if not is_retry or header:
            fit.saved_at = run._position.key
        if has_work or header:
            store.remove(self._retention.leftovers(names))
        if header and header.was_stopped and not has_work and run._strategy.is_writer:
            endings.mark(store.folder, header.name)
        if has_work:
            endings.note_training(store.folder)
            live.values.clear()  # Held, they would keep the first step from writing in place.
            values.read_all()
        return has_work

    def _fit_for(self, live: RunState, strict: bool, retried: _Fit | None) -> _Fit:
        if retried:
            sources = self._run._sources()
            if all(sources[name] is each for name, each in retried.identity.sources.items()):
                return dataclasses.replace(retried, strict=strict, remade=None)
            self._changed = retried.changes.so_far()
        identity = RunIdentity(self._run)
        changes = Changes(
            self._run, live.serializer, identity.scratch, self._changed, self._originals
        )
        return _Fit(identity, changes, strict, lost=self._lost)

    def _resume_from(
        self, header: Header, live: RunState, number: int, request: Request, fit: _Fit
    ) -> bool:
        run, url = self._run, self._store.url_of(header.name)
        resumption = Resumption(run, self._store, header, number, request)
        resumption.restore(live, fit.identity, fit.changes, fit.strict, self._known_edits)
        self._stages.cut(number)
        self._stages.open(request, resumption.goal, resumption.settings)
        fit.saved, fit.lost, fit.unapplied = resumption.end, resumption.lost, resumption.unapplied
        fit.was_finished = header.content["finished"]
        if resumption.has_work and not self._is_quiet:
            print_once(f"Resuming from {url}, at epoch {run.epoch}, step {run.step}.")
        return resumption.has_work

    def _close(self, settings: dict[str, Any] | None = None) -> None:
        fit = self._fit
        assert fit
        run = self._run
        end = fit.saved if run._position.key == fit.saved_at else FitEnd(None, run.epoch, run.step)
        self._stages.close(settings or RunState(run, changes=fit.changes).settings, end)
        self._leave(fit)

    def _leave(self, fit: _Fit) -> None:
        self._changed, self._lost, self._fit = fit.changes.so_far(), fit.lost, None

    def _write(
        self, fit: _Fit, snapshots: Snapshots, keeps: dict[str, int | None], is_last: bool
    ) -> None:
        run, retention = self._run, self._retention
        pending.barrier()
        name = retention.next_name(snapshots._prefix, run.step)
        content: dict[str, Any] = {"epoch": run.epoch, "step": run.step}
        if snapshots._prefix != WHOLE:
            now, stale = RunState(run, ["objects"], snapshots._only), retention.add(name, keeps)
            self._store.write(name, content | {"state": now.description}, now.values, stale)
            return
        now = RunState(run, changes=fit.changes)
        fit.saved, fit.saved_at = FitEnd(name, run.epoch, run.step), run._position.key
        content |= self._stages.describe(now.settings, fit.saved, values.size_of(now.values))
        is_relative = self._stages.calls[-1].request.more_epochs
        if content["finished"] and is_relative and run._strategy.is_writer:
            endings.mark(self._store.folder, name)
        stale = retention.add(name, keeps, self._stages.kept())
        content |= {
            "state": now.description,
            "arrays": values.small_names(now.values),
            "identity": fit.identity.describe(
                is_last and bool(now.description["changes"]["entries"])
            ),
            "untrained": self._untrained.describe(),
            "retention": dataclasses.asdict(retention),
            "job": self._store.job,
        }
        self._store.write(name, content, now.values, stale)
        fit.watch = TornStateCheck(run, fit.identity.scratch)
        # The snapshot stands, and a resume will miss these too.
        if fit.remade is not None:
            unsaved = {path: x for path, x in now.unsaved.items() if path not in fit.remade}
            fit.remade |= unsaved.keys()
            _require_savable(unsaved, "has changed during the run, but a {} cannot be saved")


def _require_savable(unsaved: dict[str, str], wording: str) -> None:
    for path, kind in unsaved.items():
        raise ArgumentTypeError(f"{path} {wording.format(kind)}.", hint=_WHAT_IS_SAVED)
