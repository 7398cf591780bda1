"""Putting described state back into live objects, in place wherever they still exist."""

import collections
import dataclasses
import enum
import functools
import pathlib
import random
import sys
from collections.abc import Callable, Mapping
from types import CellType, FunctionType
from typing import Any

import numpy as np

from pullback._backends.buffer import Value
from pullback._base import trees
from pullback._base.errors import ResumeError
from pullback._base.redaction import MARK, redacted_urls
from pullback._base.source import here, scope
from pullback._graph.places import Place, place_of
from pullback._runtime.context import rebind
from pullback._tensor.applying import holding
from pullback._tensor.creation import asarray
from pullback._tensor.devices import placed
from pullback._tensor.leaves import leaves
from pullback._tensor.tensor import Tensor
from pullback.nn import Buffer
from pullback.nn._deferred import Deferred
from pullback.optim import Optimizer
from pullback.train import _dependencies
from pullback.train._resume.baseline import Baseline, class_name
from pullback.train._resume.code import find_code, fits
from pullback.train._resume.serializer import COLLECTIONS, RECIPES, attributes_of

ABSENT: Any = trees.MISSING  # There is no value at this place.
KEEP: Any = object()  # As a pin: the live value stays.


class Restoration:
    """Nothing live changes until `apply`, so an error on the way loses nothing.

    `pins` overrides the description at some paths, with a plain value or with `KEEP`.
    """

    def __init__(
        self,
        run: Any,
        values: Mapping[str, Any],
        code: Mapping[str, Any],
        pins: Mapping[str, Any],
        baseline: Baseline | None = None,
    ) -> None:
        # What the run had made and a snapshot cannot hold: its name, and what is there instead.
        self.lost: dict[str, tuple[str, Any]] = {}
        self._baseline = baseline
        self._run, self._values, self._code, self._pins = run, values, code, pins
        self._made: dict[str, Any] = {"": run}
        self._claimed: set[int] = set()
        self._changes: list[Callable[[], object]] = []
        own = [*leaves(run.objects).values(), *trees.walk(run.objects, Deferred).values()]
        places = set(map(_place_of, own)) - {None}
        self._home = places.pop() if len(places) == 1 else scope.device

    def apply(self) -> None:
        for change in self._changes:
            change()

    def later(self, change: Callable[[], object]) -> None:
        self._changes.append(change)

    def value(self, saved: Any, live: Any, path: str) -> Any:
        """Return what belongs at `path`: `live` itself, to be changed in place, or a new value."""
        if path in self._pins:
            if self._pins[path] is KEEP or isinstance(self._pins[path], dict):
                return live
            saved = _with_plain_value(saved, self._pins[path], live)
        if not isinstance(saved, dict):
            is_redacted = type(saved) is str and MARK in saved
            return self._revealed(saved, live) if is_redacted else saved
        match saved:
            case {"same": name}:
                return self._made.get(name, live)
            case {"tensor": name}:
                self._made[name] = self._tensor(saved, live, path)
                return self._made[name]
            case {"array": name}:
                self._made[name] = self._array(self._values[name], live)
                return self._made[name]
            case {"attributes": _}:
                return self._object(saved, live, path)
            case {"dict": pairs}:
                return self._dict(saved["id"], pairs, live, path)
            case {"script": name}:
                if (found := self._code_for(saved, live, path)) is not ABSENT:
                    self._made[saved["id"]] = found
                    return found
                if "optional" not in saved:
                    self.lost[path] = name, live
                return live
        if tag := next((tag for tag in COLLECTIONS if tag in saved), None):
            return self._collection(saved, tag, live, path)
        return self._other(saved, live, path)

    def _revealed(self, text: str, live: Any) -> Any:
        """Take a secret, which no snapshot has, from the script."""
        if text == MARK:
            return text if live is ABSENT else live
        if type(live) is str and text in (live, redacted_urls(live)):
            return live
        return self._baseline.secrets.get(text, text) if self._baseline else text

    def _code_for(self, saved: dict[str, Any], live: Any, path: str) -> Any:
        if "parts" in saved:
            return self._remade(saved, path)
        if "new" in saved or "optional" in saved:
            return ABSENT
        if self._baseline and fits(held := self._baseline.at(saved.get("held")), saved):
            return held
        found = find_code(saved, self._code.get(saved["id"], live), self._code, self._run)
        return ABSENT if found is None else found

    def _remade(self, saved: dict[str, Any], path: str) -> Any:
        """Make an object of one of the script's classes, or a function from the script's code."""
        assert self._baseline
        made: Any = None
        if "instance of" in saved:
            kind = self._class(saved["instance of"], path, (object,))
            if not _dependencies.is_plain(kind):
                raise _cannot_make(kind.__qualname__, path)
            made = self._made[saved["id"]] = kind.__new__(kind)
        elif "defined in" in saved:
            if not (definition := self._baseline.definition(saved)):
                return ABSENT
            code, outer = definition
            shared = {
                k: x for k, x in _dependencies.cells_of(outer).items() if k not in saved["parts"]
            }
            cells = tuple(shared.get(name) or CellType() for name in code.co_freevars)
            made = self._made[saved["id"]] = FunctionType(code, outer.__globals__, closure=cells)
        start = len(self._changes)
        parts = {key: self.value(x, ABSENT, f"{path}.{key}") for key, x in saved["parts"].items()}
        if any(part is ABSENT for part in parts.values()):
            return ABSENT
        if "recipe" in saved:
            for change in self._changes[start:]:  # They only fill what was made just now.
                change()
            make = next(x[1] for kind, x in RECIPES.items() if kind.__name__ == saved["recipe"])
            return make(*parts.values())
        for key, part in parts.items():
            if key in ("__defaults__", "__kwdefaults__"):
                setattr(made, key, part)
            else:
                trees.set_child(made, key, part)
        return made

    def _tensor(self, saved: dict[str, Any], live: Any, path: str) -> Tensor:
        # A snapshot names no device. Each value goes where this run has, or would have, its own.
        place = _place_of(live) or (None if isinstance(live, Tensor) else self._home)
        if isinstance(value := self._values[saved["tensor"]], Value):
            value = holding(value, here(), place)
        elif not isinstance(value, Tensor):
            with placed(place):
                value = asarray(value)
        kind = Buffer if saved["buffer"] else Tensor
        frozen = self._pins.get(f"{path}.frozen", saved["frozen"])
        if frozen is KEEP:
            frozen = getattr(live, "_frozen", getattr(live, "frozen", saved["frozen"]))
        tensor: Tensor = live if self._claim(live, Tensor) else kind(value)
        self._changes.append(lambda: rebind(tensor, value._node))
        self._changes.append(lambda: setattr(tensor, "_frozen", frozen))
        return tensor

    def _array(self, stored: Any, live: Any) -> Any:
        array = stored.view()
        fits = self._claim(live, np.ndarray) and live.flags.writeable
        if not (fits and (live.shape, live.dtype) == (array.shape, array.dtype)):
            return array.copy()
        self._changes.append(lambda: np.copyto(live, array))
        return live

    def _object(self, saved: dict[str, Any], live: Any, path: str) -> Any:
        attributes = attributes_of(live)
        is_alike = type(live).__name__ == saved["class"].replace(":", ".").rpartition(".")[2]
        if attributes is None or not is_alike or not self._claim(live, object):
            live = self._new(saved["class"], path)
            attributes = attributes_of(live) or {}
        self._made[saved["id"]] = live
        restored = self._children(saved["attributes"], attributes, path)
        for key in attributes.keys() - restored.keys():
            self._changes.append(functools.partial(object.__delattr__, live, key))
        for key, child in restored.items():
            if child is not attributes.get(key, ABSENT):
                self._changes.append(functools.partial(object.__setattr__, live, key, child))
        return live

    def _new(self, name: str, path: str) -> Any:
        kind = self._class(name, path, (trees.Struct, Deferred, Optimizer))
        if not issubclass(kind, Optimizer):
            return object.__new__(kind)
        try:
            return kind()  # Only its constructor makes its private parts.
        except TypeError:
            raise _cannot_make(kind.__qualname__, path) from None

    def _dict(self, name: str, pairs: list[Any], live: Any, path: str) -> Any:
        target = self._made[name] = live if self._claim(live, dict) else {}
        saved = {self.value(key, ABSENT, ""): child for key, child in pairs}
        restored = self._children(saved, target, path)
        self._changes += [target.clear, lambda: target.update(restored)]
        return target

    def _collection(self, saved: dict[str, Any], tag: str, live: Any, path: str) -> Any:
        kind: Any = COLLECTIONS[tag]
        present: dict[int, Any] = dict(enumerate(live)) if isinstance(live, kind) else {}
        items = list(self._children(dict(enumerate(saved[tag])), present, path).values())
        if "class" in saved:
            return self._class(saved["class"], path, (tuple,))(*items)
        if kind is tuple:
            return tuple(items)
        fresh: Any = collections.deque(maxlen=saved.get("maxlen")) if tag == "deque" else kind()
        target = self._made[saved.get("id", path)] = live if self._claim(live, kind) else fresh
        fill = target.update if tag == "set" else target.extend
        self._changes += [target.clear, lambda: fill(items)]
        return target

    def _children(self, saved: dict[Any, Any], live: dict[Any, Any], path: str) -> dict[Any, Any]:
        values = {
            key: self.value(saved.get(key, ABSENT), live.get(key, ABSENT), f"{path}.{key}")
            for key in {**saved, **live}
        }
        return {key: value for key, value in values.items() if value is not ABSENT}

    def _other(self, saved: dict[str, Any], live: Any, path: str) -> Any:
        match saved:
            case {"number": number, "dtype": dtype}:
                return np.dtype(dtype).type(number)
            case {"member": name, "class": kind}:
                return self._class(kind, path, (enum.Enum,))[name]
            case {"path": text}:
                return pathlib.Path(text)
            case {"bytes": text}:
                return bytes.fromhex(text)
            case {"torch generator": text}:
                words = sys.modules["torch"].tensor(np.frombuffer(bytes.fromhex(text), np.uint8))
                self._changes.append(lambda: live.set_state(words))
                return live
        ((tag, description),) = saved.items()
        state = self.value(description, ABSENT, "")
        source: Any
        if tag == "numpy generator":
            name = dict(description["dict"])["bit_generator"]
            bits = self._class(f"numpy.random:{name}", path, (np.random.BitGenerator,))
            fits = isinstance(getattr(live, "bit_generator", None), bits)
            source = live if fits else np.random.Generator(bits())
            self._changes.append(lambda: _set_state(source.bit_generator, state))
        elif tag == "numpy random state":
            source = live if isinstance(live, np.random.RandomState) else np.random.RandomState()
            self._changes.append(lambda: source.set_state(state))
        else:
            source = live if isinstance(live, random.Random) else random.Random()
            self._changes.append(lambda: source.setstate(state))
        return source

    def _claim(self, live: Any, kind: type) -> bool:
        """Whether `live` can take a saved value. One object cannot take two."""
        if not isinstance(live, kind) or id(live) in self._claimed:
            return False
        self._claimed.add(id(live))
        return True

    def _class(self, name: str, path: str, bases: tuple[type, ...]) -> Any:
        """Find a class that holds only data, among those that exist. Nothing is imported."""
        module, _, qualified = name.partition(":")
        found: Any = sys.modules.get(module)
        for part in qualified.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        kind = self._code.get(name, found) or (self._baseline and self._baseline.class_named(name))
        if isinstance(kind, type):
            is_data = trees.Struct in bases and dataclasses.is_dataclass(kind)
            if is_data or issubclass(kind, bases):
                return kind
        raise _cannot_make(qualified, path)


def _place_of(value: Any) -> Place:
    return place_of(value._node) if isinstance(value, Tensor) else getattr(value, "_device", None)


def _cannot_make(name: str, path: str) -> ResumeError:
    return ResumeError(
        f"The snapshot has a {name} at {path}, which cannot be made from saved values.",
        hint="Make it in the script, before `fit`.",
    )


def _with_plain_value(saved: Any, plain: Any, live: Any) -> Any:
    """Describe a setting's value, in the kind of container or number that holds it."""
    if isinstance(plain, list):
        tag = next((tag for tag, kind in COLLECTIONS.items() if isinstance(live, kind)), "list")
        return {tag: plain} | (
            {"class": class_name(type(live))} if hasattr(live, "_fields") else {}
        )
    tags = [tag for tag in ("number", "member", "path") if isinstance(saved, dict) and tag in saved]
    return {**saved, tags[0]: plain} if tags and plain is not None else plain


def _set_state(bits: Any, state: dict[str, Any]) -> None:
    seeds = state.get("seed sequence")
    bits.__setstate__((state, np.random.SeedSequence(**seeds) if seeds else bits.seed_seq))
