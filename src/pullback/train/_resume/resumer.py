"""What happens around each `fit`: locking, restoring the right stage, and taking snapshots."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from pullback import _cluster
from pullback._base.errors import ArgumentTypeError, ResumeError, warn
from pullback._storage.folder import Folder
from pullback.train._loop import TrainingLoop
from pullback.train._position import Goal, Request
from pullback.train._reporters.table import print_once
from pullback.train._reports import Sums
from pullback.train._resume import state
from pullback.train._resume.restore import KEEP
from pullback.train._resume.settings import Edits, Timeline, differences
from pullback.train._resume.shared import SharedStore
from pullback.train._resume.snapshots import Snapshots
from pullback.train._resume.store import SUBFOLDER, WHOLE, Snapshot, Store

_RUN_FILES = (
    "log.jsonl",
    "curves.png",
    "statistics.png",
    "best.safetensors",
    "tensorboard",
    "resolved.toml",
    "resolved-earlier",
    SUBFOLDER,
)
_WHAT_IS_SAVED = (
    "Keep state in numbers, strings, arrays, tensors and containers of them, "
    "or start the attribute's name with an underscore."
)


class Call(NamedTuple):
    """One call of `fit`. A snapshot lists them all, up to the one in which it was taken."""

    request: Request
    goal: Goal


class Resumer:
    def __init__(
        self,
        run: TrainingLoop,
        folder: Folder | None = None,
        resume: bool = True,
        strict: bool = True,
        is_quiet: bool = True,
    ) -> None:
        self.is_trial = False
        self._run, self._resume, self._strict, self._is_quiet = run, resume, strict, is_quiet
        self._store: Store | None = None
        if folder is not None:
            self._store = SharedStore(folder, run) if _cluster.size > 1 else Store(folder)
        self._default = Snapshots()
        self._calls: list[Call] = []
        self._timeline = Timeline()  # Two moments for each call: its start and its end.
        self._is_open = False  # Whether the last call is unfinished.
        self._due: dict[str, Snapshots] = {}
        self._saved_at: Any = None
        self._known_edits: set[str] = set()

    @contextlib.contextmanager
    def opened(
        self, request: Request, resume: bool | None, strict: bool | None
    ) -> Iterator[Goal | None]:
        """Begin a call, and give its goal, or None if there is nothing to do."""
        self._choose_snapshots()
        with self._store.locked() if self._store else contextlib.nullcontext():
            if self._store and not (self._resume if resume is None else resume):
                self._store.move_aside(_RUN_FILES)
            self._resume = True
            goal = self._begin(request, self._strict if strict is None else strict)
            self._saved_at = self._run._position.key
            try:
                yield goal
            finally:
                self._due.clear()
                if self._store:
                    self._store.wait()

    def request(self, snapshots: Snapshots) -> None:
        """Have a snapshot taken at the next rest, once all callbacks have had their turn."""
        self._due["+".join(snapshots._only) if snapshots._only else WHOLE] = snapshots

    def rest(self) -> None:
        if self._store:
            self._store.poll()
            while self._due:
                self._write(self._store, *self._due.popitem())

    def rescue(self) -> None:
        """Save a run that is about to stop, if it has moved since the last snapshot."""
        if self._store:
            if self._run._position.key != self._saved_at:
                self._due[WHOLE] = self._whole()
            self.rest()
            self._store.wait()

    def finish(self) -> None:
        self._close()
        if self._store:
            self._due[WHOLE] = self._whole()
            self.rest()

    def _begin(self, request: Request, strict: bool) -> Goal | None:
        run = self._run
        is_retry = self._is_open and self._calls[-1].request == request
        if self._is_open and not is_retry:
            self._close()
        number = len(self._calls) - is_retry
        live = state.State(run) if self._store else None
        if live and live.unsaved:
            raise ArgumentTypeError(live.unsaved[0], hint=_WHAT_IS_SAVED)
        snapshot = self._store.newest() if self._store else None
        if live and snapshot and len(snapshot.content["calls"]) > number:
            has_work = self._resume_from(snapshot, live, number, request, strict)
        elif is_retry:
            has_work = True
        else:
            # If the stage before would train on when repeated, a restart must see that it is past.
            if self._calls and not run._position.has_reached(
                self._calls[-1].request.goal(run.epoch)
            ):
                self.request(self._whole())
            self._open(Call(request, request.goal(run.epoch)), live.settings if live else {})
            has_work = not run._position.has_reached(self._calls[-1].goal)
        if has_work:
            return self._calls[-1].goal
        self._close()
        print_once(
            f"Nothing to train: this fit is already finished (epoch {run.epoch}, step {run.step})."
        )
        return None

    def _resume_from(
        self, snapshot: Snapshot, live: state.State, number: int, request: Request, strict: bool
    ) -> bool:
        """Restore a snapshot from call `number` or a later one. Return whether work is left."""
        run, content = self._run, snapshot.content
        timeline, description = Timeline(content["settings"]), dict(content["state"])
        if missing := run.objects.keys() - description["objects"].keys() if strict else None:
            raise ResumeError(
                f"{snapshot.name} has no {', '.join(sorted(missing))}.",
                hint="Pass strict=False to keep what still fits, or resume=False to start again.",
            )
        asked, planned = content["calls"][number]
        is_same, is_last = Request(*asked) == request, number == len(content["calls"]) - 1
        is_continued = is_same and is_last and not content["finished"]
        goal = Goal(*planned) if is_continued else request.goal(content["epoch"])
        standing = zip(goal, (content["epoch"], content["step"]), strict=True)
        is_behind = any(end is not None and now >= end for end, now in standing)
        is_passed = not is_last and (is_same or is_behind)

        initial = timeline[2 * number]
        final = timeline[2 * number + 1] if is_passed else timeline.latest
        edits = Edits(live.settings, initial, final)
        edits.announce(snapshot.name, strict, self._known_edits)
        pins = {}
        if is_passed:
            # The script's lines between two stages must find the settings that they found before.
            pins = {path: final.get(path, KEEP) for path in differences(final, timeline.latest)}
            del description["seeds"]
        if edits.misfits:
            del description["callbacks"]  # What they hold is about another model.
        state.restore(run, description, snapshot.arrays, live.code, pins | edits.pins())
        state.forget_parameters(run, edits.misfits)
        if not snapshot.has_own_sums:
            run._meter.sums = Sums()

        del self._calls[number:]
        self._timeline = Timeline(self._timeline.changes[: 2 * number])
        self._open(Call(request, goal), edits.applied_to(initial))
        has_work = not is_passed and (is_continued or not run._position.has_reached(goal))
        if has_work and not self._is_quiet:
            print_once(f"Resuming from {snapshot.name}, at epoch {run.epoch}, step {run.step}.")
        return has_work

    def _open(self, call: Call, settings: dict[str, Any]) -> None:
        self._calls.append(call)
        self._timeline.append(settings)
        self._is_open = True

    def _close(self) -> None:
        self._timeline.append(state.State(self._run).settings if self._store else {})
        self._is_open = False

    def _write(self, store: Store, series: str, snapshots: Snapshots) -> None:
        run = self._run
        content: dict[str, Any] = {"epoch": run.epoch, "step": run.step}
        if snapshots._only:
            now = state.State(run, ["objects"], snapshots._only)
        else:
            now, self._saved_at = state.State(run), run._position.key
            latest = [self._timeline.change_to(now.settings)] if self._is_open else []
            content |= {"calls": list(self._calls), "finished": not self._is_open}
            content |= {"settings": self._timeline.changes + latest}
        for problem in now.unsaved:  # It has appeared since the start, and is not worth a run.
            warn(f"{problem} Snapshots leave it out. {_WHAT_IS_SAVED}")
        content["state"] = now.description
        store.write(series, run.step, content, now.values, snapshots._keep)

    def _choose_snapshots(self) -> None:
        callbacks = self._run.callbacks
        callbacks[:] = [each for each in callbacks if each is not self._default]
        for each in callbacks if not self.is_trial else ():
            if isinstance(each, Snapshots):
                each._check(self._run)
        if self._store and self._whole() is self._default:
            callbacks.append(self._default)

    def _whole(self) -> Snapshots:
        given = (x for x in self._run.callbacks if isinstance(x, Snapshots) and not x._only)
        return next(given, self._default)
