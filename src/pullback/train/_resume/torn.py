"""Whether a failed batch may have changed something that was not undone with it.

Undoing a batch covers tensors and replaced attributes. A snapshot of anything else that it had
changed would have that change made twice after a resume.
"""

import itertools
from typing import Any

from pullback._base import trees
from pullback._base.shared_generators import States
from pullback._tensor.tensor import Tensor
from pullback.optim import Optimizer
from pullback.train import _dependencies
from pullback.train._backup import WHOLE, Backup, Slot
from pullback.train._events import Callback, Event
from pullback.train._loop import TrainingLoop
from pullback.train._reader import is_replayed
from pullback.train._resume.roots import acting_roots, named_callbacks, readable, step_roots

_UNDONE = (Tensor, trees.Struct, Optimizer, Callback)
_UNDONE_EVENTS = list(itertools.takewhile(lambda x: x != Event.AFTER_BATCH, Event))[1:]


class TornStateCheck:
    """It looks only now and after an error, so it cannot tell which batch made a change."""

    def __init__(self, run: TrainingLoop, scratch: set[Slot]) -> None:
        roots = {name: x for name, x in step_roots(run).items() if not _is_a_stream(name, x)}
        in_batch = [
            id(x) for x in run.callbacks if any(hasattr(x, name) for name in _UNDONE_EVENTS)
        ]
        own = {"callbacks": {k: x for k, x in named_callbacks(run).items() if id(x) in in_batch}}
        self._backups = [
            Backup(roots, _dependencies.DEPENDENCIES, arrays=False),
            Backup(acting_roots(run), _dependencies.DEPENDENCIES, arrays=False),
            Backup(own, _dependencies.WITHOUT_CODE, arrays=False),
        ]
        self._generators, self._scratch = States(), scratch

    def suspect(self) -> str | None:
        """Name something that has changed, and that undoing a batch would not put back."""
        for backup in self._backups:
            for n, key in backup.changed():
                owner = backup.flat.values[n]
                is_scratch = not self._scratch.isdisjoint((id(owner), x) for x in (key, WHOLE))
                if not (is_scratch or isinstance(owner, _UNDONE)):
                    return readable(backup.flat.path(n) + ("" if key is WHOLE else f".{key}"))
        return "a global random generator" if self._generators.have_moved() else None


def _is_a_stream(name: str, value: Any) -> bool:
    return name in ("learner.train", "learner.valid") and is_replayed(value)
