"""Describing live objects as JSON and named arrays."""

import collections
import dataclasses
import enum
import pathlib
import random
from typing import Any

import numpy as np

from pullback._base import trees
from pullback._graph.types import DTYPES
from pullback._tensor.tensor import Tensor
from pullback.nn import Buffer, Module
from pullback.nn._deferred import Deferred
from pullback.optim import Optimizer
from pullback.optim._settings import Watched
from pullback.train._batches import is_loader
from pullback.train._events import Callback
from pullback.train._triggers import SavedTrigger

SCALARS = (type(None), bool, int, float, str)
COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "deque": collections.deque}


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


def public(value: Any) -> dict[str, Any]:
    return {name: x for name, x in getattr(value, "__dict__", {}).items() if name[0] != "_"}


def class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def name_of_code(value: Any) -> str:
    return str(getattr(value, "__name__", type(value).__name__))


def qualified_name(value: Any) -> str:
    """Tell apart, by where they are defined, functions that share a name, as lambdas do."""
    return str(getattr(value, "__qualname__", type(value).__qualname__))


class Capture:
    """`values` are the tensors and arrays that the descriptions name, as they were when met.

    `settings` has, by path, all that an edit of the script could change: each plain value itself,
    and `{"tensor": type}`, `{"object": class}` or `{"script": name}` for the others.
    """

    def __init__(self, run: Any) -> None:
        self.values: dict[str, Any] = {}
        self.settings: dict[str, Any] = {}
        self.code: dict[str, Any] = {}  # Classes by name, and functions and the like by path.
        self.unsaved: list[str] = []
        self._met: dict[int, tuple[str, Any]] = {id(run): ("", run)}
        self._names: set[str] = set()

    def describe(self, value: Any, path: str, watch: bool, must: bool = True) -> Any:
        """With `watch`, settings are noted. Without `must`, nothing counts as `unsaved`."""
        if type(value) in SCALARS:
            return self._noted(value, path, watch)
        if id(value) in self._met:
            first = self._met[id(value)][0]
            if isinstance(value, Tensor):
                self._noted({"tensor": f"the same tensor as {first}"}, path, watch)
            return {"same": first}
        if isinstance(value, Tensor):
            self._noted({"tensor": str(value._node.type)}, path, watch)
            self._noted(value._frozen, f"{path}.frozen", watch)
            self.values[name := self._name(value, path)] = +value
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
        return self._other(value, path, watch, must)

    def _collection(self, value: Any, path: str, watch: bool, must: bool) -> Any:
        described: dict[str, Any] = (
            {} if isinstance(value, tuple) else {"id": self._name(value, path)}
        )
        if isinstance(value, Watched):  # Which keys it has, and in what order, is a setting too.
            self._noted({"keys": list(value)}, path, watch)
        if isinstance(value, dict):
            described["dict"] = [
                [
                    self.describe(key, path, False, must),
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

    def _other(self, value: Any, path: str, watch: bool, must: bool) -> Any:
        if isinstance(value, enum.Enum):
            return {"member": self._noted(value.name, path, watch), "class": self._class(value)}
        if isinstance(value, pathlib.PurePath):
            return {"path": self._noted(str(value), path, watch)}
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, np.random.Generator):
            return {"numpy generator": self.describe(value.bit_generator.state, path, False)}
        if isinstance(value, np.random.RandomState):
            return {"numpy random state": self.describe(value.get_state(legacy=False), path, False)}
        if type(value) is random.Random:
            return {"python generator": self.describe(value.getstate(), path, False)}
        if must and not (callable(value) or isinstance(value, np.dtype | range)):
            self.unsaved.append(f"{path} is a {type(value).__name__}, which cannot be saved.")
        # Code, and whatever else the script makes again.
        self.code[identity := self._name(value, path)] = value
        noted = self._noted({"script": name_of_code(value)}, path, watch)
        return {"id": identity, "qualified": qualified_name(value), **noted}

    def _noted(self, setting: Any, path: str, watch: bool) -> Any:
        if watch:
            self.settings[path] = setting
        return setting

    def _name(self, value: Any, path: str) -> str:
        while path in self._names:  # Keys such as 1 and "1" give one path.
            path += "'"
        self._names.add(path)
        self._met[id(value)] = path, value
        return path

    def _class(self, value: Any) -> str:
        self.code[name := class_name(type(value))] = type(value)
        return name


# Attributes that differ from one start to the next without any edit.
_STATE = {Module: ("training",), Optimizer: ("state",), Deferred: ("key",)}
