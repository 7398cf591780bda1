"""Events, the callbacks that receive them, and the exceptions that cancel their scopes."""

import difflib
import enum
from typing import Any

from pullback._base.errors import ArgumentError

_ONE_SLIP = 0.92  # How alike a name and an event are when one letter is missing or added.


class Event(enum.StrEnum):
    """The events of the training loop. A callback's methods have these names in lower case."""

    BEFORE_FIT = enum.auto()
    BEFORE_EPOCH = enum.auto()
    BEFORE_TRAIN = enum.auto()
    BEFORE_BATCH = enum.auto()
    AFTER_FORWARD = enum.auto()
    AFTER_LOSS = enum.auto()
    AFTER_BACKWARD = enum.auto()
    BEFORE_STEP = enum.auto()
    AFTER_STEP = enum.auto()
    AFTER_BATCH = enum.auto()
    AFTER_TRAIN = enum.auto()
    BEFORE_VALIDATE = enum.auto()
    AFTER_VALIDATE = enum.auto()
    AFTER_EPOCH = enum.auto()
    AFTER_FIT = enum.auto()
    ON_ERROR = enum.auto()


class Cancel(Exception):
    """Skips the rest of a scope. That scope's `after_` event still fires."""


class CancelStep(Cancel):
    """Skip this update and discard its gradients. `step` does not count it.

    If it is raised before the event `before_step`, it acts like `CancelBatch`.
    """


class CancelBatch(Cancel):
    """Skip the rest of this batch."""


class CancelEpoch(Cancel):
    """Skip the rest of this epoch. It still counts, and its row has the means so far."""


class CancelFit(Cancel):
    """Stop training. A later `fit` continues from this point."""


class Order(enum.IntEnum):
    """Values for a callback's `order` attribute, from first to last. The default is `EDITS`.

    Callbacks with the same `order` run in the order you list them.
    """

    REPORTS = enum.auto()
    EDITS = enum.auto()
    READS = enum.auto()
    SNAPSHOTS = enum.auto()


class Callback:
    """The base of callbacks. Define methods named after events, such as `after_loss`.

    Each method takes the learner. Besides the values of the batch, it has `batch`, the number of
    finished batches in this pass, `batch_count`, the length of the pass or None, and `goal`, this
    fit's `epochs` and `steps`. A misspelt event name is an error. Attributes are saved in
    snapshots, unless their names start with an underscore.

    A step needs less Python if no callback acts between `after_forward` and `after_step`. A
    function callback that starts by comparing `event` with constants costs nothing at other events.
    """

    order: int = Order.EDITS
    _is_saved = True
    _changes_results = False  # For the built-in ones. A user's is judged by its code.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        check_event_names(cls)

    def _result(self) -> str | None:
        """Name what it makes of the epochs, if a run that has finished without it cannot."""
        return None


def check_event_names(kind: type) -> None:
    """Refuse a public method that looks like an event's handler and is none."""
    events = list(Event)
    for name in dir(kind):
        if name[0] == "_" or name in events or not callable(getattr(kind, name, None)):
            continue
        cutoff = 0 if name.startswith(("before_", "after_", "on_")) else _ONE_SLIP
        for nearest in difflib.get_close_matches(name.lower(), events, n=1, cutoff=cutoff):
            raise ArgumentError(f"There is no event {name!r}.", hint=f"Did you mean {nearest}?")
