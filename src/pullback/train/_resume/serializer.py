"""Describing live objects as JSON and named arrays."""

import collections
import dataclasses
import datetime
import enum
import functools
import pathlib
import random
import sys
from collections.abc import Callable
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from pullback._base import trees
from pullback._base.redaction import redacted_urls, withheld
from pullback._graph.types import DTYPES
from pullback._tensor.tensor import Tensor
from pullback.nn import Buffer, Module
from pullback.nn._deferred import Deferred
from pullback.optim import Optimizer
from pullback.optim._settings import Watched
from pullback.train import _dependencies
from pullback.train._batches import is_loader
from pullback.train._dependencies import public
from pullback.train._events import Callback
from pullback.train._reporters.log import Log
from pullback.train._resume.baseline import Baseline, class_name
from pullback.train._triggers import SavedTrigger

SCALARS = (type(None), bool, int, float, str)
COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "deque": collections.deque}
# How to take apart, and make again, the values of Python's own that a run may create.
RECIPES: dict[type, tuple[Callable[[Any], list[Any]], Callable[..., Any]]] = {
    complex: (lambda x: [x.real, x.imag], complex),
    range: (lambda x: [x.start, x.stop, x.step], range),
    slice: (lambda x: [x.start, x.stop, x.step], slice),
    frozenset: (lambda x: [list(x)], frozenset),
    np.dtype: (lambda x: [x.name], np.dtype),
    datetime.datetime: (lambda x: [x.isoformat()], datetime.datetime.fromisoformat),
    datetime.timedelta: (lambda x: [x.days, x.seconds, x.microseconds], datetime.timedelta),
    functools.partial: (
        lambda x: [x.func, x.args, x.keywords],
        lambda function, args, keywords: functools.partial(function, *args, **keywords),
    ),
    MethodType: (lambda x: [x.__func__, x.__self__], MethodType),
}


def attributes_of(value: Any) -> dict[str, Any] | None:
    """Return what is saved of an object, or None if it is not one that has saved attributes."""
    if isinstance(value, Callback | SavedTrigger):
        return public(value)
    if isinstance(value, Optimizer):
        return {k: x for k, x in vars(value).items() if k[0] != "_" or isinstance(x, Tensor)}
    if isinstance(value, Deferred):
        return dict(vars(value))
    if isinstance(value, trees.Struct) or dataclasses.is_dataclass(type(value)):
        return trees.children(value)
    if is_loader(value):
        return {name: getattr(value, name) for name in ("seed", "epoch")}
    return None


def name_of_code(value: Any) -> str:
    return str(getattr(value, "__name__", type(value).__name__))


def qualified_name(value: Any) -> str:
    """Tell apart, by where they are defined, functions that share a name, as lambdas do."""
    return str(getattr(value, "__qualname__", type(value).__qualname__))


class Serializer:
    """`values` are the tensors and arrays that the descriptions name, as they were when met.

    `settings` has, by path, all that an edit of the script could change: each plain value itself,
    and `{"tensor": type}`, `{"object": class}` or `{"script": name}` for the others.
    """

    def __init__(self, run: Any, baseline: Baseline | None = None) -> None:
        self.values: dict[str, Any] = {}
        self.settings: dict[str, Any] = {}
        self.code: dict[str, Any] = {}  # Classes by name, and functions and the like by path.
        self.unsaved: dict[str, str] = {}  # The name of the class at each path.
        self._baseline = baseline
        self._met: dict[int, tuple[str, Any]] = {id(run): ("", run)}
        self._names: set[str] = set()
        self._by_reference = self._is_lenient = self._is_in_new_object = False

    def has_described(self, value: Any) -> bool:
        return id(value) in self._met and self._met[id(value)][0] not in self.code

    def refer(self, value: Any, path: str) -> Any:
        """Say where the script has an object, whether or not that is described too."""
        held = self._held(value)
        described = {"id": path, "script": name_of_code(value), "qualified": qualified_name(value)}
        return described | ({"held": held} if held else {"new": True})

    def describe_change(self, value: Any, path: str, in_place: bool, is_lenient: bool) -> Any:
        """Refer to what the script has made, and describe only the rest.

        If it `is_lenient`, what cannot be saved is left for a replay to make again.
        """
        self._by_reference, self._is_lenient = True, is_lenient
        if in_place:
            self._met.pop(id(value), None)
        try:
            return self._described(value, path, False, True, not in_place)
        finally:
            self._by_reference = self._is_lenient = False

    def describe(self, value: Any, path: str, watch: bool, must: bool = True) -> Any:
        """With `watch`, settings are noted. With `must`, the script's objects must be plain."""
        return self._described(value, path, watch, must, self._by_reference)

    def _described(self, value: Any, path: str, watch: bool, must: bool, refer: bool) -> Any:
        if type(value) in SCALARS:
            return self._noted(withheld(value, path), path, watch)
        if id(value) in self._met:
            first = self._met[id(value)][0]
            if isinstance(value, Tensor):
                self._noted({"tensor": f"the same tensor as {first}"}, path, watch)
            return {"same": first}
        if refer and (self._held(value) or is_loader(value) or isinstance(value, Callback)):
            return self._code(value, path, watch, must)
        if isinstance(value, Tensor):
            self._noted({"tensor": str(value._node.type)}, path, watch)
            self._noted(value._frozen, f"{path}.frozen", watch)
            self.values[name := self._name(value, path)] = +value
            self.values[name]._frozen = value._frozen and not isinstance(value, Buffer)
            return {"tensor": name, "buffer": isinstance(value, Buffer), "frozen": value._frozen}
        if isinstance(value, np.ndarray) and value.dtype in DTYPES:
            self.values[name := self._name(value, path)] = value.copy()
            return {"array": name}
        if isinstance(value, np.generic) and value.dtype in DTYPES:
            return {"number": self._noted(value.item(), path, watch), "dtype": value.dtype.name}
        if isinstance(value, (dict, *COLLECTIONS.values())):
            return self._collection(value, path, watch, must)
        if (attributes := attributes_of(value)) is not None:
            return self._object(value, attributes, path, watch, must)
        return self._other(value, path, watch, must, is_in_place=self._by_reference and not refer)

    def _collection(self, value: Any, path: str, watch: bool, must: bool) -> Any:
        described: dict[str, Any] = (
            {} if isinstance(value, tuple) else {"id": self._name(value, path)}
        )
        if isinstance(value, Watched):  # Which keys it has, and in what order, is a setting too.
            self._noted({"keys": list(value)}, path, watch)
        if isinstance(value, dict):
            described["dict"] = [
                [
                    key if type(key) is str else self.describe(key, path, False, must),
                    self.describe(x, f"{path}.{key}", watch, must),
                ]
                for key, x in value.items()
            ]
            return described
        tag = next(tag for tag, kind in COLLECTIONS.items() if isinstance(value, kind))
        if all(type(item) in SCALARS for item in value):
            items = sorted(value, key=repr) if tag == "set" else list(value)
            described[tag] = self._noted(items, path, watch)
        else:
            described[tag] = [
                self.describe(x, f"{path}.{index}", watch, must) for index, x in enumerate(value)
            ]
        if hasattr(value, "_fields"):
            described["class"] = self._class(value)
        if tag == "deque":
            described["maxlen"] = value.maxlen
        return described

    def _object(
        self, value: Any, attributes: dict[str, Any], path: str, watch: bool, must: bool
    ) -> Any:
        name = self._name(value, path)
        is_lazy = isinstance(value, Deferred)
        self._noted({"lazy": True} if is_lazy else {"object": type(value).__name__}, path, watch)
        # A model may hold anything, such as a tokenizer. Only its tensors and plain values count.
        must = must and not isinstance(value, Module | Optimizer)
        unwatched = next((keys for kind, keys in _STATE.items() if isinstance(value, kind)), ())
        watch = watch and not is_loader(value)
        described = {
            key: self.describe(x, f"{path}.{key}", watch and key not in unwatched, must)
            for key, x in attributes.items()
        }
        return {"id": name, "class": self._class(value), "attributes": described}

    def _other(self, value: Any, path: str, watch: bool, must: bool, is_in_place: bool) -> Any:
        if isinstance(value, enum.Enum):
            return {"member": self._noted(value.name, path, watch), "class": self._class(value)}
        if isinstance(value, pathlib.PurePath):
            return {"path": self._noted(str(value), path, watch)}
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, np.random.Generator):
            sequence = getattr(value.bit_generator.seed_seq, "state", None)  # `spawn` uses it.
            state = {**value.bit_generator.state, "seed sequence": sequence}
            return {"numpy generator": self.describe(state, path, False)}
        if isinstance(value, np.random.RandomState):
            return {"numpy random state": self.describe(value.get_state(legacy=False), path, False)}
        if type(value) is random.Random:
            return {"python generator": self.describe(value.getstate(), path, False)}
        if is_in_place and type(value) is getattr(sys.modules.get("torch"), "Generator", None):
            return {"torch generator": value.get_state().numpy().tobytes().hex()}
        return self._code(value, path, watch, must, is_in_place)

    def _code(
        self, value: Any, path: str, watch: bool, must: bool, is_in_place: bool = False
    ) -> Any:
        """Describe code, or another object that is the script's to make unless the run made it."""
        self.code[identity := self._name(value, path)] = value
        noted = self._noted({"script": name_of_code(value)}, path, watch)
        described = {"id": identity, "qualified": qualified_name(value), **noted}
        if self._baseline is None:
            is_fine = callable(value) or isinstance(value, np.dtype | range)
            if must and not (is_fine or _dependencies.is_plain(type(value))):
                self.unsaved[path] = type(value).__name__
            return described
        if not is_in_place and (held := self._held(value)):
            return described | {"held": held}
        if not is_in_place and (recipe := self._recipe(value, path)):
            return described | recipe
        if not self._is_in_new_object and ("._" in path or self._is_lenient):
            return described | {"optional": True}
        if not (callable(value) or is_loader(value) or isinstance(value, Callback)):
            self.unsaved[path] = type(value).__name__
        is_named = isinstance(value, FunctionType) and "<" not in value.__qualname__
        return described if is_named else described | {"new": True}

    def _recipe(self, value: Any, path: str) -> dict[str, Any] | None:
        """Say how to make an object that the run has made, if that is possible."""
        assert self._baseline
        kind: Any = type(value)
        parts: dict[Any, Any]
        if known := next((each for each in RECIPES if isinstance(value, each)), None):
            recipe, parts = {"recipe": known.__name__}, dict(enumerate(RECIPES[known][0](value)))
        elif kind is FunctionType and (found := self._baseline.definition_of(value)):
            recipe, parts = found
        elif _dependencies.is_plain(kind) and not isinstance(value, Callback):
            if kind.__new__ not in (object.__new__, SimpleNamespace.__new__):
                return None
            recipe, parts = {"instance of": self._class(value)}, _dependencies.attributes(value)
        else:
            return None
        outer = self._by_reference, self._is_in_new_object
        self._by_reference = self._is_in_new_object = True
        described = {str(k): self.describe(x, f"{path}.{k}", False) for k, x in parts.items()}
        self._by_reference, self._is_in_new_object = outer
        return recipe | {"parts": described}

    def _held(self, value: Any) -> str | None:
        return self._baseline.path_of(value) if self._baseline else None

    def _noted(self, setting: Any, path: str, watch: bool) -> Any:
        if watch:
            self.settings[path] = setting
        return setting

    def _name(self, value: Any, path: str) -> str:
        path = str(redacted_urls(path))
        while path in self._names:  # Keys such as 1 and "1" give one path.
            path += "'"
        self._names.add(path)
        self._met[id(value)] = path, value
        return path

    def _class(self, value: Any) -> str:
        self.code[name := class_name(type(value))] = type(value)
        return name


# Attributes that differ from one start to the next without any edit.
_STATE = {
    Module: ("training",),
    Optimizer: ("state",),
    Deferred: ("key",),
    Log: ("last_step", "unwritten", "rest", "rates"),
}
