"""What a run has changed in the script's objects, outside of those that snapshots hold whole.

A fit walks all that its step, its data and its callbacks can reach. A snapshot holds what differs
from then and still matters, and a resume puts it into the objects at the same paths.
"""

import collections
import functools
from collections.abc import Mapping
from typing import Any

from pullback._base import trees
from pullback._base.redaction import withheld
from pullback.train import _dependencies
from pullback.train._backup import WHOLE, Slot
from pullback.train._events import Callback
from pullback.train._loop import TrainingLoop
from pullback.train._reader import is_replayed
from pullback.train._resume import containers
from pullback.train._resume.baseline import Baseline
from pullback.train._resume.restore import ABSENT, Restoration
from pullback.train._resume.roots import (
    CALLBACKS,
    LEARNER,
    acting_roots,
    named_callbacks,
    readable,
    step_roots,
)
from pullback.train._resume.serializer import SCALARS, Serializer


class Changes:
    """`scratch` is what loading a sample changes: a cache or a handle, which is no state."""

    def __init__(
        self,
        run: TrainingLoop,
        start: Serializer,
        scratch: set[Slot],
        earlier: Mapping[tuple[str, Any], Any],
        originals: containers.Originals,
    ) -> None:
        self._run, self._scratch, self._originals = run, scratch, originals
        self.callbacks = named_callbacks(run)
        self._listed = {CALLBACKS + name: x for name, x in self.callbacks.items()}
        self._roots = step_roots(run) | self._listed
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

    def describe(self, serializer: Serializer) -> dict[str, Any]:
        run, reader = self._run, self._run._reader
        now = self.callbacks_now()
        added = [name for name in now if name not in self.callbacks and name not in self._remade]
        described: dict[str, Any] = {}
        if reader.pass_start and reader.pass_start.changed():
            earlier, ids = (
                Serializer(run, self.baseline),
                set(map(id, reader.pass_start.flat.values)),
            )
            with reader.pass_start.borrowed():
                slots = {
                    k: x for k, x in self._slots().items() if id(self._flat.values[k[0]]) in ids
                }
                described["pass start"] = self._entries(earlier, slots, "pass start.")
            serializer.values |= earlier.values
        if run._position.is_in_training and reader.source is not run._sources()["train"]:
            described["unfinished pass"] = self.baseline.path_of(reader.source)
        return described | {
            "entries": self._entries(serializer, self._slots()),
            "removed": [name for name in self.callbacks if name not in now],
            "added": {name: serializer.refer(now[name], CALLBACKS + name) for name in added},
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
        new = [restoration.value(x, ABSENT, CALLBACKS + k) for k, x in described["added"].items()]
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
            if "items" in entry:
                containers.restore(owner, self._original(n), restoration, entry["items"], path)
                continue
            if key is WHOLE:
                restoration.value(entry["value"], owner, path)
                continue
            # What the run put there is another object, so the script's own must stay as it is.
            saved, is_code = entry.get("value", ABSENT), _is_code(entry.get("value"))
            new = restoration.value(
                saved, live if is_code or type(live) in SCALARS else ABSENT, path
            )
            if new is not live and (new is not ABSENT or "value" not in entry):
                restoration.later(functools.partial(self._set, owner, key, new))

    @property
    def _flat(self) -> trees.Flat:
        return self.baseline.backup.flat

    def _slots(self) -> dict[Slot, bool]:
        """Return what has changed so far, of what the run depends on now.

        Each comes with whether it may hold what cannot be saved: a stream makes that again when it
        is replayed, and a callback's code may keep a progress bar or the like.
        """
        self._roots.clear()
        self._roots |= (roots := step_roots(self._run)) | self._listed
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
            return {}
        run, found = self._run, {}
        own = [x if isinstance(x, Callback) else _dependencies.public(x) for x in run.callbacks]
        by_the_step = {id(self._roots), *_reached(roots)}
        by_streams = _reached(list(filter(is_replayed, run._sources().values())))
        by_attributes = _reached(own, _dependencies.WITHOUT_CODE)
        by_code = _reached(acting_roots(run))
        for n, key in slots:
            is_callback = isinstance(owner := self._flat.values[n], Callback)
            if id(owner) in by_the_step or (id(owner) in by_attributes and not is_callback):
                is_code = key is not WHOLE and callable(self._value_at(self._flat.path(n), key))
                found[n, key] = id(owner) in by_streams and not is_code
            elif id(owner) in by_code and not is_callback:
                found[n, key] = not hasattr(owner, "__next__")
        return found

    def _is_beside_the_state(self, key: str) -> bool:
        name = key.removeprefix(LEARNER)
        return key.startswith(LEARNER) and name not in self._run._saved_attributes

    def _entries(
        self, serializer: Serializer, slots: dict[Slot, bool], prefix: str = ""
    ) -> list[Any]:
        flat, entries = self._flat, []
        # What a callback keeps to itself is state only if the step reads it.
        hidden = [(n, k) for n, k in slots if isinstance(flat.values[n], Callback) and k[0] == "_"]
        rest = [(n, key) for n, key in slots if not serializer.has_described(flat.values[n])]
        for n, key in dict.fromkeys(hidden + rest):
            entry: dict[str, Any] = {"in": (owner := flat.path(n))}
            path, value = prefix + _path(owner, key), self._value_at(owner, key)
            if key is not WHOLE:
                is_text = type(key) is str
                entry["key"] = (
                    key if is_text else serializer.describe_change(key, path, False, False)
                )
                if type(key) in SCALARS and type(was := flat.contents[n].get(key, ...)) in SCALARS:
                    entry["was"] = withheld(was, path)
            if key is WHOLE and containers.holds_objects(value):
                original = self._original(n)
                entry["items"] = containers.describe(
                    value, original, serializer, path, slots[n, key]
                )
            elif value is not ABSENT:
                entry["value"] = serializer.describe_change(
                    value, path, key is WHOLE, slots[n, key]
                )
            entries.append(entry)
        return entries

    def _original(self, n: int) -> list[Any]:
        container = self._flat.values[n]
        if id(container) not in self._originals:
            self._originals[id(container)] = container, self.baseline.backup.items_of(n)
        return self._originals[id(container)][1]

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
            owner, key = self._run, key.removeprefix(LEARNER)
        if not isinstance(owner, tuple | list | collections.deque):
            trees.set_child(owner, key, value)


_NOWHERE = object()


def _path(owner: str, key: Any) -> str:
    return readable(owner if key is WHOLE else f"{owner}.{key}")


def _is_code(described: Any) -> bool:
    return isinstance(described, dict) and "script" in described


def _reached(roots: Any, readers: trees.Readers = _dependencies.DEPENDENCIES) -> set[int]:
    return set(map(id, _dependencies.flatten(roots, readers).values))
