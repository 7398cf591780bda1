"""Telling an edit of the script from a change that the run made.

A snapshot has each setting's value at the start and at the end of every `fit`. Only a value that
differs from the one at the start, and from the saved one, is an edit.
"""

import os
import time
from collections.abc import Iterable, Mapping
from typing import Any

from pullback._base.errors import ResumeError, warn
from pullback._base.redaction import redacted_urls, withheld
from pullback.train._events import Order
from pullback.train._resume.restore import ABSENT

Settings = Mapping[str, Any]
_MOST_NAMED = 8
_CLOCKS = [(clock, clock()) for clock in (time.monotonic, time.perf_counter)]
_MONTH = 31 * 24 * 3600  # How far off a deadline may be.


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
        live, initial, saved = map(_without_secrets, (live, initial, saved))
        self._live, self._initial, self._saved = live, initial, saved
        unlike_saved = set(differences(live, saved))
        edited = [path for path in differences(live, initial) if path in unlike_saved]
        # A lazy parameter takes any shape, unless its layer's sizes were edited.
        lazy = {path for path in live if _is(live[path], "lazy") and path in saved}
        edited = [path for path in edited if path not in lazy]
        layers = {_owner(path) for path in edited if path in live and path in initial}
        self.paths = edited + [x for x in live if x in lazy & unlike_saved and _owner(x) in layers]
        self.misfits = list(filter(self._is_misfit, self.paths))

    def applied_to(self, settings: Settings) -> dict[str, Any]:
        edited = {**settings, **{path: self._live.get(path, ABSENT) for path in self.paths}}
        return {path: value for path, value in edited.items() if value is not ABSENT}

    @property
    def plain(self) -> list[str]:
        """The paths of the edited numbers, texts and the like, as opposed to code."""
        return [path for path in self._edited() if not _is(self._live[path], "script")]

    def require_fit(self, snapshot: str, strict: bool) -> None:
        if self.misfits:
            texts = self._texts(self.misfits, self._saved, "is {} in the snapshot, but {} now")
            if strict:
                raise ResumeError(
                    f"The script no longer fits {snapshot}: {listed(texts)}.",
                    hint="Choose another run_dir, pass resume=False to start again, or pass "
                    "strict=False to keep what fits.",
                )
            warn(f"Not all of {snapshot} fits, and these start afresh: {listed(texts)}.")

    def announce(self, snapshot: str, known: set[str]) -> None:
        """`known` holds the edits that an earlier stage has warned of."""
        if paths := [path for path in self._edited() if path not in known]:
            text = listed(self._texts(paths, self._initial, "was {} and is now {}"))
            warn(f"The script was edited since {snapshot}, and the new values apply: {text}.")
            known.update(paths)

    def decisive(self, callbacks: Mapping[str, Any]) -> list[str]:
        """Describe the edits under which training would have gone another way."""

        def matters(path: str) -> bool:
            part, name = [*path.split("."), ""][:2]
            if part == "callbacks" and getattr(callbacks.get(name), "order", 0) > Order.EDITS:
                return False
            # A text is mostly a name or a path. The probe sees one that changes the outputs.
            is_text = _is_text(self._live[path]) and path != "learner.precision"
            return not (is_text or path.startswith("loaders.valid."))

        paths = list(filter(matters, self._edited()))
        return self._texts(paths, self._initial, "was {} and is now {}")

    def _edited(self) -> list[str]:
        return [
            path
            for path in self.paths
            if path in self._live and path in self._initial and path not in self.misfits
            if not (path.startswith("callbacks.Snapshots") or is_incidental(self._live[path]))
        ]

    def _is_misfit(self, path: str) -> bool:
        values = self._live.get(path), self._saved.get(path)
        if path.startswith("callbacks."):
            return False
        is_replaced = all(_is(value, "object") for value in values)
        return is_replaced or any(_is(value, "tensor") for value in values)

    def _texts(self, paths: list[str], old: Settings, wording: str) -> list[str]:
        return [f"{x} " + wording.format(_shown(old, x), _shown(self._live, x)) for x in paths]


def listed(texts: list[str]) -> str:
    rest = len(texts) - _MOST_NAMED
    return "; ".join(texts[:_MOST_NAMED]) + f"; and {rest} more" * (rest > 0)


def is_incidental(setting: Any) -> bool:
    """Whether this is a time or a process id, which differs at every start and is no edit."""
    if type(setting) not in (int, float):
        return False
    if any(abs(setting - time.time() * unit) < _MONTH * unit for unit in (1, 1e3, 1e6, 1e9)):
        return True
    if type(setting) is int:
        return setting == os.getpid() > 1024  # In a container it may be any small number.
    is_typed = setting == round(setting, 3)
    return not is_typed and any(start <= setting <= clock() + _MONTH for clock, start in _CLOCKS)


def _without_secrets(settings: Settings) -> Settings:
    """A new signature or password is no edit."""
    return {path: withheld(x, path) for path, x in redacted_urls(settings).items()}


def _is_text(setting: Any) -> bool:
    return all(
        type(x) is str for x in (setting if type(setting) is list and setting else [setting])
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
