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
    """Saves a snapshot each time the trigger fires, and keeps the latest `keep`, or all for None.

    It replaces the default, which is to save after each epoch and every ten minutes. With `only`,
    such as `["model"]`, it writes just those objects, in addition to the snapshots that a run
    resumes from. Each such callback deletes only its own files, and a file that two of them want
    stays until neither does.

    A snapshot is also saved when `fit` ends, fails or is interrupted. A signal waits for the end of
    the batch, and then raises `KeyboardInterrupt` or `SystemExit(143)`, or calls your own handler.
    A background thread writes the file while training continues. Above 128 MiB, training waits
    instead, so that memory holds no second copy of the weights. An error such as a full disk is
    raised in the training thread. If every snapshot in a folder is damaged, resuming is an error.

    **What is saved.** Besides the weights, the optimizer, the position and the random state, a
    snapshot holds modes, frozen flags, the plain attributes of modules, `accumulate`, `precision`,
    partial metrics and each loader's settings. It also holds whatever else the run has changed that
    can be reached from the model, the loss, the optimizer, the data, or the code of a callback that
    acts on the run. A callback acts if it uses the learner's model, optimizer, loss function, data
    or callbacks, assigns to a value of the batch, reports, cancels, or shares an object with the
    step. The variables of a callback that only observes are not saved. Nor is a list that is only
    appended to, or a cache that loading a sample fills.

    State may consist of numbers, strings, bytes, None, paths, enums, arrays, tensors, random
    generators, lists, tuples, sets, deques, dicts, dataclasses, modules, optimizers, triggers and
    plain objects of your own classes. Anything else is an error at the first snapshot after it
    changes, or at the start of `fit` if it is a callback's attribute. Changes go unnoticed in
    environment variables, in other libraries' objects that are neither data sets nor callable, and
    between the sampled rows of a NumPy array of over 4 MiB.

    **What is restored.** If a callback has swapped in another model, optimizer, function or loader
    from the script, that is restored. A loader or a callback that was created during the run cannot
    be, and resuming raises an error that names it. Create it again in `before_fit`, the only event
    that fires again on resume. A `Loader` seeks to its position. Any other iterable is iterated up
    to it, starting from the state and the global generators that it had at the start of the pass.

    Loading imports nothing. It creates objects only of the script's classes, and functions only
    from the script's code. The only constructor that it runs is that of an optimizer that replaced
    the script's.

    **Secrets.** Snapshots leave out webhook URLs, the passwords, tokens and signatures in other
    URLs, and text under names such as `password`, `api_key` or `access_token`. A resume takes them
    from the script, so renewing one is not an edit. A URL that the run created and the script lacks
    comes back with `REDACTED` in place of the secret.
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
