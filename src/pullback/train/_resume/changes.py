"""What a run has changed in the script's objects, outside of those that snapshots hold whole.

A fit walks all that its step, its data and its callbacks can reach. A snapshot holds what differs
from then and still matters, and a resume puts it into the objects at the same paths.
"""

import collections
import functools
import re
from collections.abc import Mapping
from typing import Any

from pullback._base import trees
from pullback.train import _dependencies
from pullback.train._backup import WHOLE, Slot
from pullback.train._events import Callback
from pullback.train._loop import TrainingLoop
from pullback.train._reader import is_replayed
from pullback.train._resume.baseline import Baseline
from pullback.train._resume.capture import SCALARS, Capture
from pullback.train._resume.restore import ABSENT, Restoration

_LEARNER, _CALLBACKS = "learner.", "callbacks."


def roots_of(run: TrainingLoop) -> dict[str, Any]:
    """Return what the step and the data start from."""
    own = {**run._sources(), **run._step_attributes()}
    return {**run.objects, **{_LEARNER + name: value for name, value in own.items()}}


def named_callbacks(run: TrainingLoop, known: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Name callbacks by their classes, so that adding one does not disturb the others."""
    names, named = {id(callback): name for name, callback in known.items()}, {}
    for callback in run.callbacks:
        name, number = names.get(id(callback)), 1
        base = getattr(callback, "__name__", type(callback).__name__)
        while name is None or name in named or known.get(name, callback) is not callback:
            name, number = base if number == 1 else f"{base}#{number}", number + 1
        named[name] = callback
    return named


def readable(path: str) -> str:
    """Leave out the steps of a path that the user did not write."""
    return re.sub(r"\.(__\w+__|_source|_fields|_transform)(?=\.|$)", "", path).lstrip(".")


class Changes:
    """`scratch` is what loading a sample changes: a cache or a handle, which is no state."""

    def __init__(
        self,
        run: TrainingLoop,
        start: Capture,
        scratch: set[Slot],
        earlier: Mapping[tuple[str, Any], Any],
    ) -> None:
        self._run, self._scratch = run, scratch
        self.callbacks = named_callbacks(run)
        self._listed = {_CALLBACKS + name: x for name, x in self.callbacks.items()}
        self._roots = roots_of(run) | self._listed
        self._remade: set[str] = set()  # The callbacks that the start of a fit adds.
        self._restored: set[str] = set()
        self.baseline = Baseline(self._roots, start.code, (), start.has_described)
        # What earlier fits changed is saved again, unless the script has replaced it since.
        kept = [key for key, value in earlier.items() if self._value_at(*key) is value]
        if kept:
            self.baseline = Baseline(self._roots, start.code, set(kept), start.has_described)
        self._changed = dict.fromkeys((self.baseline.positions[path], key) for path, key in kept)

    def so_far(self) -> dict[tuple[str, Any], Any]:
        """Return the changed values by their owners' paths and their keys, for the next fit."""
        paths = [(self._flat.path(n), key) for n, key in self._slots()]
        return {slot: self._value_at(*slot) for slot in paths}

    def callbacks_now(self) -> dict[str, Any]:
        return named_callbacks(self._run, self.callbacks)

    def note_start(self) -> None:
        added = self.callbacks_now().keys() - self.callbacks.keys()
        self._remade = added - self._restored

    def describe(self, capture: Capture) -> dict[str, Any]:
        run, reader = self._run, self._run._reader
        now = self.callbacks_now()
        added = [name for name in now if name not in self.callbacks and name not in self._remade]
        described: dict[str, Any] = {}
        if reader.pass_start and reader.pass_start.changed():
            earlier, ids = Capture(run, self.baseline), set(map(id, reader.pass_start.flat.values))
            with reader.pass_start.borrowed():
                slots = [slot for slot in self._slots() if id(self._flat.values[slot[0]]) in ids]
                described["pass start"] = self._entries(earlier, slots, "pass start.")
            capture.values |= earlier.values
        if run._position.is_in_training and reader.source is not run._sources()["train"]:
            described["unfinished pass"] = self.baseline.path_of(reader.source)
        return described | {
            "entries": self._entries(capture, self._slots()),
            "removed": [name for name in self.callbacks if name not in now],
            "added": {name: capture.refer(now[name], _CALLBACKS + name) for name in added},
        }

    def settings(self, described: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Return the changed plain values: the script's now, the script's then, and the run's."""
        live, initial, saved = {}, {}, {}
        for entry in described.get("entries", ()):
            if "was" in entry and type(now := self._value_at(entry["in"], entry["key"])) in SCALARS:
                path = readable(f"{entry['in']}.{entry['key']}")
                live[path], initial[path], saved[path] = now, entry["was"], entry.get("value")
        return [live, initial, saved]

    def restore_callbacks(self, restoration: Restoration, described: Mapping[str, Any]) -> None:
        """Do this first, so that the added callbacks get their state like the others."""
        gone = [id(self.callbacks[x]) for x in described["removed"] if x in self.callbacks]
        new = [restoration.value(x, ABSENT, _CALLBACKS + k) for k, x in described["added"].items()]
        kept = [each for each in self._run.callbacks if id(each) not in gone]
        new = [x for x in new if x is not ABSENT and id(x) not in map(id, kept)]
        self._run.callbacks[:] = kept + new
        self._restored = set(described["added"])

    def restore(
        self, restoration: Restoration, entries: list[dict[str, Any]], prefix: str = ""
    ) -> None:
        for entry in entries:
            if (n := self.baseline.positions.get(entry["in"])) is None:
                continue  # The script no longer has it, so nothing depends on it.
            owner = self._flat.values[n]
            key = restoration.value(entry["key"], ABSENT, "") if "key" in entry else WHOLE
            self._changed[n, key] = None
            path, live = prefix + _path(entry["in"], key), self._value_at(entry["in"], key)
            if key is WHOLE:
                restoration.value(entry["value"], owner, path)
                continue
            # What the run put there is another object, so the script's own must stay as it is.
            saved, is_code = entry.get("value", ABSENT), "script" in _as_dict(entry.get("value"))
            new = restoration.value(
                saved, live if is_code or type(live) in SCALARS else ABSENT, path
            )
            if new is not live and (new is not ABSENT or "value" not in entry):
                restoration.later(functools.partial(self._set, owner, key, new))

    @property
    def _flat(self) -> trees.Flat:
        return self.baseline.backup.flat

    def _slots(self) -> list[Slot]:
        """Return what has changed so far, of what the run depends on now."""
        self._roots.clear()
        self._roots |= (roots := roots_of(self._run)) | self._listed
        self._changed |= dict.fromkeys(changed := self.baseline.backup.changed())
        seen = {id(self._flat.values[n]) for n, _ in changed}
        self.baseline.backup.forget(lambda tensor: id(tensor) in seen)
        slots = [
            (n, key)
            for n, key in self._changed
            if not (type(key) is str and key.startswith("__"))
            and self._scratch.isdisjoint((id(self._flat.values[n]), x) for x in (key, WHOLE))
            and (n or self._is_beside_the_state(key))
        ]
        if not slots:
            return []
        own = [
            x if isinstance(x, Callback) else _dependencies.public(x) for x in self._run.callbacks
        ]
        by_the_step = {
            id(self._roots),
            *map(id, _dependencies.flatten(roots, _dependencies.DEPENDENCIES).values),
        }
        by_callbacks = set(map(id, _dependencies.flatten(own, _dependencies.WITHOUT_CODE).values))
        return [
            (n, key)
            for n, key in slots
            if id(owner := self._flat.values[n]) in by_the_step
            or (id(owner) in by_callbacks and not isinstance(owner, Callback))
        ]

    def _is_beside_the_state(self, key: str) -> bool:
        name = key.removeprefix(_LEARNER)
        return key.startswith(_LEARNER) and name not in self._run._saved_attributes

    def _entries(self, capture: Capture, slots: list[Slot], prefix: str = "") -> list[Any]:
        flat, entries = self._flat, []
        streams = [source for source in self._run._sources().values() if is_replayed(source)]
        replayed = _dependencies.flatten(
            streams if slots else [], _dependencies.DEPENDENCIES
        ).values
        in_streams = set(map(id, replayed))
        # What a callback keeps to itself is state only if the step reads it.
        hidden = [(n, k) for n, k in slots if isinstance(flat.values[n], Callback) and k[0] == "_"]
        rest = [(n, key) for n, key in slots if not capture.has_described(flat.values[n])]
        for n, key in dict.fromkeys(hidden + rest):
            entry: dict[str, Any] = {"in": (owner := flat.path(n))}
            path, value = prefix + _path(owner, key), self._value_at(owner, key)
            if key is not WHOLE:
                entry["key"] = capture.describe_change(key, path, False, False)
                if type(key) in SCALARS and type(was := flat.contents[n].get(key, ...)) in SCALARS:
                    entry["was"] = was
            if value is not ABSENT:
                is_lenient = id(flat.values[n]) in in_streams and not callable(value)
                is_lenient |= id(flat.values[n]) in in_streams and key is WHOLE
                entry["value"] = capture.describe_change(value, path, key is WHOLE, is_lenient)
            entries.append(entry)
        return entries

    def _value_at(self, path: str, key: Any) -> Any:
        if (n := self.baseline.positions.get(path)) is None:
            return _NOWHERE
        owner = self._flat.values[n]
        if key is WHOLE:
            return owner
        if isinstance(owner, dict):
            return owner.get(key, ABSENT)
        reader = _dependencies.EVERYTHING[type(owner)]
        return ((reader and reader(owner)) or {}).get(key, ABSENT)

    def _set(self, owner: Any, key: Any, value: Any) -> None:
        if owner is self._roots:
            owner, key = self._run, key.removeprefix(_LEARNER)
        if not isinstance(owner, tuple | list | collections.deque):
            trees.set_child(owner, key, value)


_NOWHERE = object()


def _path(owner: str, key: Any) -> str:
    return readable(owner if key is WHOLE else f"{owner}.{key}")


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
