"""The callback that says when to take snapshots."""

from collections.abc import Sequence
from typing import Any

from pullback._base.errors import ArgumentError, ArgumentTypeError
from pullback._tensor.arguments import as_integer
from pullback.train._events import Order
from pullback.train._loop import TrainingLoop
from pullback.train._resume.store import WHOLE
from pullback.train._triggers import At, Every, Trigger, When


class Snapshots(When):
    """Takes a snapshot each time the trigger fires, and keeps the newest `keep`, or all for None.

    It replaces the default of `run_dir`, which is after each epoch and every ten minutes. One is
    also taken when `fit` ends, fails or is interrupted. Each such callback deletes only its own
    files. With `only`, such as `["model"]`, it writes just those objects, beside the snapshots that
    a run resumes from.
    """

    order = Order.SNAPSHOTS

    def __init__(
        self,
        trigger: Trigger | None = None,
        keep: int | None = 3,
        only: Sequence[str] | None = None,
    ) -> None:
        if only is not None and not (isinstance(only, list | tuple) and only):
            raise ArgumentTypeError(f'only must be a list of names like ["model"], not {only!r}.')
        super().__init__(
            Every(epochs=1, seconds=600) if trigger is None else trigger, self._request
        )
        self._keep = None if keep is None else as_integer(keep, "keep", least=1)
        self._only = None if only is None else tuple(only)

    def _request(self, run: Any) -> None:
        run._resumer.request(self)

    @property
    def _prefix(self) -> str:
        return "+".join(self._only) if self._only else WHOLE


class Series:
    """The series of a run: one for each `Snapshots` callback, and which of them are due."""

    def __init__(self, run: TrainingLoop) -> None:
        self.due: list[Snapshots] = []
        self._run, self._default = run, Snapshots()
        self._last = Snapshots(At(), keep=1)  # It has the last snapshot, if no other series can.

    def choose(self, has_folder: bool) -> None:
        """Check the callbacks, and add the default unless one of them replaces it."""
        run = self._run
        run.callbacks[:] = [each for each in run.callbacks if each is not self._default]
        if self._given() and not has_folder:
            raise ArgumentError("Snapshots need a run folder.", hint='Pass run_dir="runs/name".')
        for name in (name for each in self._given() for name in each._only or ()):
            if name not in run.objects:
                raise ArgumentError(f"The run has no object {name!r}, only {list(run.objects)}.")
        if has_folder and all(each._only for each in self._given()):
            run.callbacks.append(self._default)

    def request_whole(self) -> None:
        """One that no trigger asks for may displace a periodic one, but not a best one."""
        periodic = (x for x in self._given() if isinstance(x.trigger, Every) and not x._only)
        self.due.append(next(periodic, self._last))

    def take(self) -> list[tuple[Snapshots, dict[str, int | None]]]:
        """Return for each file to write one who asks, and how many each of its series keeps.

        The whole snapshot comes last, since it lists the others.
        """
        due, self.due = sorted(self.due, key=lambda each: not each._only), []
        groups = {x._prefix: [y for y in due if y._prefix == x._prefix] for x in due}
        return [(group[0], {self._key(x): x._keep for x in group}) for group in groups.values()]

    def by_prefix(self) -> dict[str, str]:
        """Return for each prefix its first series, unless one of them keeps all."""
        endless = {each._prefix for each in self._given() if each._keep is None}
        return {x._prefix: self._key(x) for x in self._given()[::-1] if x._prefix not in endless}

    def _given(self) -> list[Snapshots]:
        return [each for each in self._run.callbacks if isinstance(each, Snapshots)]

    def _key(self, snapshots: Snapshots) -> str:
        """It stays the same if the script edits an interval or a count, or adds another kind."""

        def kind(each: Snapshots) -> str:
            watched = getattr(each.trigger, "key", "")
            return f"{each._prefix} {type(each.trigger).__name__} {watched} {each._keep is None}"

        if snapshots is self._last:
            return "last"
        alike = [id(each) for each in self._given() if kind(each) == kind(snapshots)]
        return f"{kind(snapshots)} {alike.index(id(snapshots)) if id(snapshots) in alike else 0}"
