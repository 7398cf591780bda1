"""What a step or a data set can depend on: plain objects, and what their code names.

These are readers for `trees.flatten`. They enter the user's objects, classes and functions, but of
a library's only those that wrap or configure something, since the rest hold caches and handles.
"""

import argparse
import collections
import contextlib
import dis
import enum
import functools
import itertools
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from pullback._base import trees
from pullback._base.trees import Children
from pullback._capture.reach import is_library, uses_pullback
from pullback._tensor.leaves import leaves
from pullback.data._loader import Loader
from pullback.optim import Optimizer
from pullback.train._events import Callback

_MOST_LEVELS = 64
# A longer container is a leaf, whose items are compared by identity.
_MOST_ITEMS, _MOST_MUTABLE_ITEMS = 256, 4096
_NAMESPACES = SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList
_PARTS = {
    functools.partial: ("func", "args", "keywords"),
    MethodType: ("__self__", "__func__"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    Loader: ("_source", "collate", "weights", "_epoch_start"),
}
_INSTALLED = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")
_ONLY_WRITE = {"append", "extend", "add", "put", "write"}


class Opaque:
    """A base for classes that no walk enters."""


@functools.cache
def is_users(module: str | None) -> bool:
    """Whether a module is not installed, or else is built on Pullback."""
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return not is_library(module) and (not file.startswith(_INSTALLED) or uses_pullback(module))


def is_plain(kind: type) -> bool:
    """Whether instances are made of their attributes, and so can be watched and made again."""
    if issubclass(kind, Opaque | Loader | enum.Enum | type | trees.Leaf):
        return False
    module = kind.__module__
    return kind in _NAMESPACES or module.startswith("pullback.data.") or is_users(module)


def attributes(value: Any) -> Children:
    """Return what is in an object's `__dict__` and slots."""
    state: Any = object.__getstate__(value)
    own, slots = state if isinstance(state, tuple) else (state, None)
    return {**(own or {}), **(slots or {})}


def public(value: Any) -> Children:
    return {name: x for name, x in getattr(value, "__dict__", {}).items() if name[0] != "_"}


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield the code of a function, and of all that are defined within it."""
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from nested_code(inner)


def cells_of(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def flatten(roots: Any, readers: trees.Readers) -> trees.Flat:
    return trees.flatten(roots, readers, whole=True, levels=_MOST_LEVELS)


def _reader_of(kind: type, code: bool, sinks: bool) -> trees.Reader | None:
    if issubclass(kind, Opaque | enum.Enum | trees.Leaf) or kind in trees.PLAIN:
        return None
    if issubclass(kind, FunctionType | type | ModuleType):
        named = functools.partial(_named_by, sinks=sinks)
        return None if not code else named if kind is FunctionType else _namespace
    if issubclass(kind, dict | list | tuple | collections.deque):
        return _items
    if names := next((names for base, names in _PARTS.items() if issubclass(kind, base)), None):
        return lambda value: {name: getattr(value, name) for name in names}
    if issubclass(kind, Callback):
        return functools.partial(_of_a_callback, private=code and is_plain(kind), whole=sinks)
    if issubclass(kind, Optimizer):
        return lambda value: {k: x for k, x in public(value).items() if k != "state"}
    if is_plain(kind) or trees.readers[kind]:
        own = trees.readers[kind] or attributes
        return lambda value: {**(own(value) or {}), "__class__": kind}
    if any(
        name in dir(kind)
        for name in ("__call__", "__getitem__", "sums", "_kept_rows", "batch_sampler")
    ):
        return _of_a_library
    return _of_a_library if kind.__module__.startswith("torch.utils.data") else None


def _items(value: Any) -> Children | None:
    if len(value) > _MOST_ITEMS:
        first = next(iter(value.values() if isinstance(value, dict) else value))
        is_mutable = isinstance(first, dict | list) or is_plain(type(first))
        if not is_mutable or len(value) > _MOST_MUTABLE_ITEMS:
            return None
    return dict(value.items() if isinstance(value, dict) else enumerate(value))


def _of_a_callback(callback: Callback, private: bool, whole: bool) -> Children:
    """Leave out tensors, which snapshots hold anyway: a walk would keep replaced weights alive."""
    own = dict(vars(callback)) if private or whole else public(callback)
    own |= {"__class__": type(callback)} if whole else {}
    return {name: x for name, x in own.items() if not leaves(x)}


def _of_a_library(value: Any) -> Children | None:
    if not isinstance(own := getattr(value, "__dict__", None), dict):
        return None
    return {"__wrapped__": own["__wrapped__"]} if "__wrapped__" in own else public(value) or None


def _namespace(value: Any) -> Children | None:
    """A class's attributes and methods, or a module's variables."""
    is_class = isinstance(value, type)
    if not is_users(value.__module__ if is_class else value.__name__):
        return None
    found = {k: x for k, x in list(vars(value).items()) if k[:2] != "__" or callable(x)}
    if not is_class:
        return {k: x for k, x in found.items() if not isinstance(x, type | FunctionType)}
    found.pop("__init__", None)
    return {k: _unwrapped(x) for k, x in found.items()} | {"__bases__": value.__bases__}


def _unwrapped(value: Any) -> Any:
    """Paths are stored, so they must not depend on how a release wraps a method."""
    while type(value) is FunctionType and hasattr(value, "__wrapped__") and _is_ours(value):
        value = value.__wrapped__
    return value


def _is_ours(function: FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).startswith("pullback.")


def _named_by(function: FunctionType, sinks: bool) -> Children:
    global_names, only_written = _names_in(function.__code__)
    found = {"__defaults__": (function.__defaults__, function.__kwdefaults__)}
    found["__dict__"] = vars(function)  # type: ignore[assignment]
    if is_users((scope := function.__globals__).get("__name__")):
        found |= {name: scope[name] for name in global_names if name in scope}
    for name, cell in cells_of(function).items():
        with contextlib.suppress(ValueError):  # It is not yet assigned.
            found[name] = cell.cell_contents
    return found if sinks else {k: x for k, x in found.items() if k not in only_written}


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[list[str], set[str]]:
    """Return the globals that code names, and the variables that it only appends to."""
    global_names, written, read = [], set[str](), set[str]()
    for steps in map(dis.get_instructions, nested_code(code)):
        for step, after in itertools.pairwise(steps):
            if step.opname.endswith("_GLOBAL"):
                global_names.append(step.argval)
            if step.opname.endswith(("_GLOBAL", "_DEREF")):
                is_method = after.opname in ("LOAD_METHOD", "LOAD_ATTR")
                (written if is_method and after.argval in _ONLY_WRITE else read).add(step.argval)
    return list(dict.fromkeys(global_names)), written - read


EVERYTHING = trees.Readers(functools.partial(_reader_of, code=True, sinks=True))
# Code does not depend on a list that it only appends to.
DEPENDENCIES = trees.Readers(functools.partial(_reader_of, code=True, sinks=False))
WITHOUT_CODE = trees.Readers(functools.partial(_reader_of, code=False, sinks=False))
