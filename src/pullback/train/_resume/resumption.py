"""One call of `fit` meeting a folder that has got that far: restoring it, or refusing to."""

from collections.abc import Mapping
from typing import Any

from pullback._base.errors import ResumeError, warn
from pullback.train._loop import TrainingLoop
from pullback.train._position import Goal, Position, Request
from pullback.train._resume import state, values
from pullback.train._resume.changes import Changes
from pullback.train._resume.identity import RunIdentity
from pullback.train._resume.restore import KEEP
from pullback.train._resume.settings import Edits, Timeline, differences, listed
from pullback.train._resume.stages import FitEnd
from pullback.train._resume.store import Header, Snapshot, Store
from pullback.train._step.sums import Sums

_LOST = "{} became `{}` during the run, and a snapshot cannot hold that."
_SET_IT_AGAIN = (
    "Set it again in `before_fit`, or make it in the script and have the callback use it."
)
_NOT_PROBED = ("callbacks.", "learner.train", "learner.valid", "loaders.", "optimizer.")


class Resumption:
    """`number` counts the script's calls before this one. `header` is the newest snapshot's."""

    def __init__(
        self, run: TrainingLoop, store: Store, header: Header, number: int, request: Request
    ) -> None:
        self._run, self._store, self._header, self._number = run, store, header, number
        content = header.content
        asked, planned = content["calls"][number]
        is_same, is_last = Request(*asked) == request, number == len(content["calls"]) - 1
        self._is_continued = is_same and is_last and not content["finished"]
        is_repeated = self._is_continued or (is_same and is_last and header.was_stopped)
        self.goal = Goal(*planned) if is_repeated else request.goal(content["epoch"])
        self._only_loads = 0 in request  # A goal of zero asks for whatever is newest.
        standing = zip(self.goal, (content["epoch"], content["step"]), strict=True)
        is_overshot = any(end and now > end for end, now in standing)
        self._is_passed = not is_last and (is_same or is_overshot)
        self._asks_for_less = is_last and is_overshot and not is_same
        self.end: FitEnd | None = FitEnd(header.name, content["epoch"], content["step"])
        if self._is_passed and "ends" in content:  # Version 1 has none, and gives the newest.
            self.end = content["ends"][number] and FitEnd(*content["ends"][number])
            if not is_same:
                self.end = FitEnd(None, *(self.end or (None, run.epoch, run.step))[1:])
        self.has_work = False
        self.settings: dict[str, Any] = {}  # As if the script had always had its edits.
        self.lost: state.Lost = {}
        self.unapplied: list[str] = []

    def restore(
        self,
        live: state.RunState,
        identity: RunIdentity,
        changes: Changes,
        strict: bool,
        known: set[str],
    ) -> None:
        """Leave the run as the call left it, or has got it so far. A refusal changes nothing."""
        run, newest, url = self._run, self._header.content, self._store.url_of(self._header.name)
        self.settings = live.settings
        if self.end is None:
            return
        own = self._store.open(self.end.snapshot) if self.end.snapshot else None
        snapshot = own or self._withheld(strict)
        description = dict(snapshot.content["state"])
        if missing := run.objects.keys() - description["objects"].keys() if strict else None:
            raise ResumeError(
                f"{url} has no {', '.join(sorted(missing))}.",
                hint="Pass strict=False to keep what still fits, or resume=False to start again.",
            )
        saved = snapshot.content.get("identity") if own else None
        if saved and identity.data_differences(newest["identity"]):
            refuse(identity.data_differences(saved), self._store.folder.url, strict)

        timeline = Timeline(newest["settings"])
        latest = Timeline(snapshot.content["settings"]).latest
        initial = timeline[2 * self._number]
        final = timeline[2 * self._number + 1] if self._is_passed else latest
        edits = [Edits(live.settings, initial, final)]
        if len(snapshot.content["calls"]) == self._number + 1:
            edits.append(Edits(*changes.settings(description.get("changes", {}))))
        elif self._is_passed:
            del description["seeds"]
        edits[0].require_fit(url, strict)
        if edits[0].misfits:
            del description["callbacks"]  # What they hold is about another model.
        # The script's lines between two stages must find the settings that they found before.
        pins = {path: final.get(path, KEEP) for path in differences(final, latest)}
        pins |= {path: KEEP for each in edits for path in each.paths}
        self.settings = edits[0].applied_to(initial)

        rollback = state.Rollback(run, state.PARTS, tensors=True)
        try:
            self.lost = state.restore(run, description, snapshot.values, live.code, pins, changes)
            self._settle(snapshot, own is not None, edits[0].misfits)
            if saved and not edits[0].misfits:
                self._check(snapshot.content, identity, changes, edits, bool(pins), strict)
            for each in edits:
                each.announce(url, known)
        except BaseException:
            rollback.restore()
            raise
        for path, (name, _) in self.lost.items() if not (self.has_work or self._is_passed) else ():
            warn(f"{_LOST.format(path, name)} {_SET_IT_AGAIN}")

    def _withheld(self, strict: bool) -> Snapshot:
        """Stand in for an end that is not kept: the newest snapshot, which must not be read."""
        snapshot, url = self._store.open(self._header.name), self._store.folder.url
        if snapshot is None:
            raise ResumeError(f"{self._store.url_of(self._header.name)} can no longer be read.")
        text = (
            f"This reads a tensor as fit number {self._number + 1} left it, but {url} has gone "
            "further, and has no snapshot of that point."
        )
        hint = (
            "Pass strict=False to read the newest values instead, or resume=False to train again."
        )
        tensors = {k: x for k, x in snapshot.values.items() if k not in snapshot.content["arrays"]}
        refusing = values.withheld(tensors, lambda: ResumeError(text, hint=hint)) if strict else {}
        return snapshot._replace(values={**snapshot.values, **refusing})

    def _settle(self, snapshot: Snapshot, is_own: bool, misfits: list[str]) -> None:
        run = self._run
        state.forget_parameters(run, misfits)
        if not snapshot.has_own_sums:
            run._meter.sums = Sums()
        if not self._is_continued:
            run._reader.unfinished = None
        if self.end and not is_own:
            run._position = Position(self.end.step, self.end.epoch)
            del run.history[self.end.epoch :]
        is_reached = run._position.has_reached(self.goal)
        self.has_work = not self._is_passed and (self._is_continued or not is_reached)

    def _check(
        self,
        content: Mapping[str, Any],
        identity: RunIdentity,
        changes: Changes,
        edits: list[Edits],
        has_pins: bool,
        strict: bool,
    ) -> None:
        """Refuse other code, and edits that a finished run has no step left to apply."""
        run, saved, is_finished = self._run, content["identity"], self._header.content["finished"]
        edited = [text for each in edits for text in each.decisive(changes.callbacks)]
        edited += identity.edited_schedules(saved) + identity.edited_callbacks(saved)
        edited += identity.added_results(saved)
        # Later calls are not compared: a callback of a fit that is passed over may have seeded.
        seeds = [] if self._number else identity.edited_seeds(saved)
        if seeds and not is_finished:  # A script may seed from the clock, and must still resume.
            warn(f"{listed(seeds)}, but the run goes on with the random state of its snapshot.")
        edited += seeds if is_finished else []
        if is_finished and self._asks_for_less:
            edited.append(f"it has trained past this goal, to epoch {run.epoch}, step {run.step}")
        is_result = is_finished and not self.has_work
        found = edited if is_result and not self._only_loads else []
        self.unapplied = edited

        # A call that is passed over reads no weights, but the first does if the run has ended.
        if not self._is_passed or (is_finished and not self._number and not has_pins):
            goal, run.goal = run.goal, Goal(*content["calls"][-1][1])
            text, run.goal = identity.code_difference(saved), goal
            if text and not self.lost:
                constants = identity.edited_constants(saved)
                values = (path for each in edits for path in each.plain)
                is_explained = constants or any(not x.startswith(_NOT_PROBED) for x in values)
                if not is_explained or is_result:
                    found = [*found, *constants, text]
                elif constants:
                    warn(f"The script was edited, and the new values apply: {listed(constants)}.")
                    self.unapplied += constants
        refuse(found, self._store.folder.url, strict)


def refuse(differences: list[str], url: str, strict: bool) -> None:
    text = f"{url} holds another experiment: {listed(differences)}."
    if differences and strict:
        raise ResumeError(
            text,
            hint="Give this one another run_dir, pass resume=False to move the old run aside, or "
            "pass strict=False to go on from the old run all the same.",
        )
    if differences:
        warn(f"{text} With strict=False, this one goes on from it.")


def require_found(
    lost: state.Lost, code: Mapping[str, Any], changes: Changes, strict: bool
) -> None:
    """Check that callbacks have made again what a snapshot named but could not hold."""
    callbacks = {f"callbacks.{name}": x for name, x in changes.callbacks_now().items()}
    for path, (name, before) in lost.items():
        if {**code, **callbacks}.get(path, before) is before:
            if strict:
                raise ResumeError(_LOST.format(path, name), hint=_SET_IT_AGAIN)
            warn(f"{_LOST.format(path, name)} {_SET_IT_AGAIN}")
