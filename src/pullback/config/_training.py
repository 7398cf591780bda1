"""Training as a config describes: its top-level entries are the learner's arguments."""

import inspect
from collections.abc import Callable
from typing import Any

from pullback._base.errors import warn
from pullback._base.redaction import MARK, redacted
from pullback.config._builder import ObjectBuilder
from pullback.config._entries import Entries
from pullback.config._errors import nearest
from pullback.train import Callback, Learner
from pullback.train._position import Request

RESOLVED = "resolved.toml"

_OF_THE_LEARNER = tuple(inspect.signature(Learner).parameters)
_OF_THE_FIT = ("epochs", "steps")
KEYS = (*_OF_THE_LEARNER, *_OF_THE_FIT, "seed", "python_path")


def check(entries: Entries) -> None:
    """Refuse what would otherwise be ignored, or be missed only after the data has loaded."""
    tree = entries.tree
    for key in sorted(tree.keys() - {*KEYS, *entries.referred_to()}):
        if near := nearest(key, [x for x in (*KEYS, "include") if x not in tree], cutoff=0.75):
            raise entries.error((key,), f"Nothing reads {key!r}.", f"Did you mean {near!r}?")
        if (key,) in entries.overridden:
            raise entries.error((key,), f"Nothing reads {key!r}, so overriding it has no effect.")
        if tree[key] != MARK:
            warn(f"Nothing reads the entry {key!r} ({entries.place((key,))}).")
    for key in ("model", "optimizer", "train"):
        if key not in tree:
            raise entries.error((), f"Training needs the entry {key!r}.")
    if tree.keys().isdisjoint(_OF_THE_FIT):
        hint = "In TOML, a key after a [heading] belongs to that table: put it above them all."
        raise entries.error((), "Training needs the entry 'epochs' or 'steps'.", hint)


def learner_of(builder: ObjectBuilder, resolved: Callable[[], str]) -> Learner:
    given = [key for key in _OF_THE_LEARNER if key in builder.entries.tree]
    learner: Learner = builder.call(Learner, "Learner", (), given)
    learner.callbacks.append(SaveConfig(resolved()))  # By now every webhook has declared its URL.
    return learner


def goal_of(builder: ObjectBuilder) -> dict[str, Any]:
    goal = {key: builder.build((key,)) for key in _OF_THE_FIT if key in builder.entries.tree}
    with builder.blaming((), "Cannot train", list(goal)):
        Request(goal.get("epochs"), goal.get("steps"), None).checked()
    return goal


class SaveConfig(Callback):
    """Writes the config once the folder is locked and the run is known to fit its snapshot."""

    def __init__(self, text: str) -> None:
        self._text = text.encode()

    def before_fit(self, run: Any) -> None:
        if run.folder is not None and (earlier := run.folder.read(RESOLVED)) != self._text:
            name = f"resolved-earlier/until-step-{run.step}.toml"
            if earlier is not None and run.step and run.folder.read(name) is None:
                run.folder.write(name, redacted(earlier.decode(errors="replace")).encode())
            run.folder.write(RESOLVED, self._text)
