"""Telling an edit of the script from a change that the run made.

A snapshot has each setting's value at the start and at the end of every `fit`. Only a value that
differs from the one at the start, and from the saved one, is an edit.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from pullback._base.errors import ResumeError, warn
from pullback.train._resume.restore import ABSENT, KEEP

Settings = Mapping[str, Any]
_MOST_NAMED = 8


class Timeline:
    """Settings at a series of moments, each stored as its difference from the one before."""

    def __init__(self, changes: Iterable[dict[str, Any]] = ()) -> None:
        self.changes = list(changes)
        self.latest = self[len(self.changes) - 1]

    def __getitem__(self, moment: int) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        for change in self.changes[: moment + 1]:
            settings.update(change["set"])
            for path in change["unset"]:
                del settings[path]
        return settings

    def append(self, settings: Settings) -> None:
        self.changes.append(self.change_to(settings))
        self.latest = dict(settings)

    def change_to(self, settings: Settings) -> dict[str, Any]:
        paths = differences(self.latest, settings)
        return {
            "set": {path: settings[path] for path in paths if path in settings},
            "unset": [path for path in paths if path not in settings],
        }


def differences(first: Settings, second: Settings) -> list[str]:
    """Return the paths at which two settings differ. A NaN equals a NaN."""
    pairs = ((k, first.get(k, ABSENT), second.get(k, ABSENT)) for k in {**first, **second})
    return [path for path, x, y in pairs if x != y and repr(x) != repr(y)]


class Edits:
    """How the script's settings, `live`, differ from those of the run that took a snapshot."""

    def __init__(self, live: Settings, initial: Settings, saved: Settings) -> None:
        self._live, self._initial, self._saved = live, initial, saved
        unlike_saved = set(differences(live, saved))
        edited = [path for path in differences(live, initial) if path in unlike_saved]
        # A lazy parameter takes any shape, unless its layer's sizes were edited.
        lazy = {path for path in live if _is(live[path], "lazy") and path in saved}
        edited = [path for path in edited if path not in lazy]
        layers = {_owner(path) for path in edited if path in live and path in initial}
        self.paths = edited + [x for x in live if x in lazy & unlike_saved and _owner(x) in layers]
        self.misfits = list(filter(self._is_misfit, self.paths))

    def pins(self) -> dict[str, Any]:
        return dict.fromkeys(self.paths, KEEP)

    def applied_to(self, settings: Settings) -> dict[str, Any]:
        edited = {**settings, **{path: self._live.get(path, ABSENT) for path in self.paths}}
        return {path: value for path, value in edited.items() if value is not ABSENT}

    def announce(self, snapshot: str, strict: bool, known: set[str]) -> None:
        """Raise or warn. `known` holds the edits that an earlier stage has warned of."""
        if self.misfits:
            text = self._listed(self.misfits, self._saved, "is {} in the snapshot, but {} now")
            if strict:
                raise ResumeError(
                    f"The script no longer fits {snapshot}: {text}.",
                    hint="Pass strict=False to keep what fits, or resume=False to start again.",
                )
            warn(f"Not all of {snapshot} fits, and these start afresh: {text}.")
        paths = [x for x in self.paths if x in self._live and x in self._initial]
        paths = [x for x in paths if not x.startswith("callbacks.Snapshots")]  # No bit changes.
        if paths := [x for x in paths if x not in known and x not in self.misfits]:
            text = self._listed(paths, self._initial, "was {} and is now {}")
            warn(f"The script was edited since {snapshot}, and the new values apply: {text}.")
            known.update(paths)

    def _is_misfit(self, path: str) -> bool:
        values = self._live.get(path), self._saved.get(path)
        if path.startswith("callbacks."):
            return False
        is_replaced = all(_is(value, "object") for value in values)
        return is_replaced or any(_is(value, "tensor") for value in values)

    def _listed(self, paths: list[str], old: Settings, wording: str) -> str:
        items = [
            f"{path} " + wording.format(_shown(old, path), _shown(self._live, path))
            for path in paths[:_MOST_NAMED]
        ]
        return "; ".join(items) + f"; and {len(paths) - _MOST_NAMED} more" * (
            len(paths) > _MOST_NAMED
        )


def _is(setting: Any, kind: str) -> bool:
    return isinstance(setting, dict) and kind in setting


def _owner(path: str) -> str:
    return path.rpartition(".")[0]


def _shown(settings: Settings, path: str) -> str:
    if path not in settings:
        return "missing"
    if _is(setting := settings[path], "lazy"):
        return "to be sized differently"
    return str(*setting.values()) if isinstance(setting, dict) else repr(setting)
