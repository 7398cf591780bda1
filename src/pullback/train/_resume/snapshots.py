"""The callback that says when to take snapshots."""

from collections.abc import Sequence
from typing import Any

from pullback._base.errors import ArgumentError, ArgumentTypeError
from pullback._tensor.arguments import as_integer
from pullback.train._events import Order
from pullback.train._triggers import Every, Trigger, When


class Snapshots(When):
    """Takes a snapshot each time the trigger fires, and keeps the newest `keep`, or all for None.

    It replaces the default of `run_dir`, which is after each epoch and every ten minutes. One is
    also taken when `fit` ends, fails or is interrupted. With `only`, such as `["model"]`, it writes
    just those objects, in a series of its own beside the snapshots that a run resumes from.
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

    def _check(self, run: Any) -> None:
        if run._resumer._store is None:
            raise ArgumentError("Snapshots need a run folder.", hint='Pass run_dir="runs/name".')
        for name in self._only or ():
            if name not in run.objects:
                raise ArgumentError(f"The run has no object {name!r}, only {list(run.objects)}.")
