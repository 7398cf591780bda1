"""A module's environment: the globals, closures, classes and other objects that its code can reach.

An export holds their values as constants. So a change by the user calls for another export, and one
by the module itself is state that no export can hold.
"""

import collections
import contextlib
import dis
import enum
import functools
import gc
import inspect
import io
import itertools
import os
import pickle
import random
import sys
import time
from collections.abc import Callable, Collection, Iterator
from types import CellType, CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree

from pullback._base import trees
from pullback._capture.code import is_dunder, names_in
from pullback._capture.reach import array_digest
from pullback._pytorch.export.clocks import set_ahead
from pullback._pytorch.tensors import OUR_DTYPES, array_of
from pullback._tensor.tensor import Tensor

INTERNAL = {x for x in vars(torch.nn.Module()) if not x.startswith(("training", "_forward"))}
# Their code keeps no state that changes a result. It is not read, so it may use any attribute.
_LIBRARIES = {"torch", "transformers", "numpy", "pullback"}
# Python's other objects, such as loggers and locks, are not entered.
_PLAIN_PACKAGES = {"argparse", "builtins", "collections", "functools", "types"}
_CONTAINERS = (dict, list, collections.deque)
_COMPUTED_NAMES = {"getattr", "vars", "asdict", "__dict__"}
_VARIABLES = {"environ", "getenv"}
_WRAPPED = "__func__", "__self__", "__wrapped__", "fget", "func", "args", "keywords"
_MOST_DIGESTED = 2**16  # Elements of a tensor. A larger one is known by its version alone.


class Watched(NamedTuple):
    """Something mutable, under the `name` by which the code reaches it. Only `keys` matter."""

    holder: Any
    name: str
    keys: Collection[Any] | None

    def contents(self) -> trees.Children:
        holder, keys = self.holder, self.keys
        if isinstance(holder, CellType):
            return {} if holder == CellType() else {"": holder.cell_contents}
        if isinstance(holder, list | collections.deque):
            return dict(enumerate(holder))
        if isinstance(holder, dict | type) or holder is os.environ:
            items = vars(holder) if isinstance(holder, type) else holder
            return dict(items) if keys is None else {x: items[x] for x in keys if x in items}
        if keys is not None:  # Slots.
            return {x: getattr(holder, x) for x in keys if hasattr(holder, x)}
        return {"": next(digest(holder) for kind, digest in _DIGESTS if isinstance(holder, kind))}

    @property
    def is_opaque(self) -> bool:
        """Whether it has a digest in the place of contents."""
        return self.keys is None and not isinstance(self.holder, (CellType, *_CONTAINERS))

    @property
    def is_generator(self) -> bool:
        return isinstance(self.holder, random.Random | np.random.Generator | np.random.RandomState)

    def name_of(self, key: Any) -> str:
        return trees.joined(self.name, key) if key != "" else self.name

    def assign(self, contents: trees.Children) -> None:
        holder = self.holder
        if isinstance(holder, CellType):
            holder.cell_contents = contents.get("")
        elif isinstance(holder, set):
            holder.clear()
            holder.update(contents[""])
        elif not self.is_opaque and holder is not os.environ:
            trees.update(holder, self.contents(), contents)


class Mutation(NamedTuple):
    place: Watched
    key: Any
    old: Any
    new: Any

    @property
    def name(self) -> str:
        return self.place.name_of(self.key)

    def assign(self, value: Any) -> None:
        self.place.assign(self.place.contents() | {self.key: value})


class Environment:
    """What a module's code reaches at one moment, beyond the attributes of its own modules."""

    def __init__(self, module: torch.nn.Module) -> None:
        walk, known = _Reachability(module), -1
        while known != len(walk.names):  # A new name may matter to an object that was met earlier.
            known = len(walk.names)
            walk.run()
        self.own_containers = walk.own_containers
        # Taking an item leaves no sign on most iterators.
        self.iterators = walk.iterators if {"next", "__next__"} & walk.names else []
        self.keys_read = walk.keys_read
        self._before = [(place, place.contents()) for place in walk.places]
        self._lru_caches = [(name, x, by_id(gc.get_referents(x))) for name, x in walk.lru_caches]
        self._names = walk.names

    def tensors(self) -> list[tuple[str, Any]]:
        """Return the values that are or hold tensors, with their names."""
        return [
            (place.name_of(key), x)
            for place, contents in self._before
            for key, x in contents.items()
            if type(x) not in trees.PLAIN and by_id(x)
        ]

    def before(self, place: Watched) -> trees.Children:
        return next(contents for each, contents in self._before if each is place)

    def changes(self) -> list[Mutation]:
        return [
            Mutation(place, key, old, new)
            for place, before in self._before
            if not trees.is_same(before, now := place.contents())
            for key in before | now
            if not _is_equal(old := before.get(key), new := now.get(key))
            or (key in before) != (key in now)
        ]

    def clocks(self) -> list[Mutation]:
        """Return the changes that would set ahead each clock that the code can reach."""
        later = set_ahead(self._names, _is_users)
        return [
            Mutation(place, key, x, later[id(x)])
            for place, before in self._before
            for key, x in before.items()
            if id(x) in later
        ]

    def clear_lru_caches(self) -> dict[int, str]:
        """Clear those that have taken tensors since, and return their names by the tensors' ids."""
        taken: dict[int, str] = {}
        for name, cache, before in self._lru_caches:
            if new := by_id(gc.get_referents(cache)).keys() - before.keys():
                taken |= dict.fromkeys(new, name)
                cache.cache_clear()
        return taken

    def restore(self) -> None:
        self.clear_lru_caches()
        for place, before in self._before:
            if not trees.is_same(before, place.contents()):
                place.assign(before)


@contextlib.contextmanager
def preserved(module: torch.nn.Module) -> Iterator[Environment]:
    """The user's objects come out of this block as they went in."""
    environment = Environment(module)
    try:
        yield environment
    finally:
        environment.restore()


def by_id(value: Any) -> dict[int, torch.Tensor]:
    return {id(x): x for x in _pytree.tree_leaves(value) if isinstance(x, torch.Tensor)}


def _is_equal(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) is tuple:
        return len(old) == len(new) and all(map(_is_equal, old, new))
    is_value = type(old) in trees.PLAIN or isinstance(old, frozenset | np.generic)
    return is_value and bool(old == new)


class _Reachability:
    """Enters what the code that it meets names, and collects that code's `names` of attributes."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._parts = {id(x): (path, x) for path, x in module.named_modules()}
        self.names = {"forward", "_parameters", "_buffers", "_modules"}
        self.keys_read: set[str] = set()

    def run(self) -> None:
        self.places, self.iterators = list[Watched](), list[str]()
        self.lru_caches: list[tuple[str, Any]] = []
        self.own_containers: set[int] = set()  # The ids of the modules' attributes.
        seen: dict[int, Any] = {}
        queue = collections.deque(self._parts.values())
        while queue:
            name, value = queue.popleft()
            if type(value) not in trees.PLAIN and id(value) not in seen:
                seen[id(value)] = value
                queue += self._children(value, name)
        if _VARIABLES & self.names:
            self._place(os.environ, "os.environ", self.names)

    def _place(self, holder: Any, name: str, keys: Any = None) -> list[tuple[str, Any]]:
        self.places.append(place := Watched(holder, name, keys))
        contents = {} if place.is_opaque else place.contents()
        return [(place.name_of(k), x) for k, x in contents.items() if type(x) not in trees.PLAIN]

    def _children(self, value: Any, name: str) -> Iterator[tuple[str, Any]]:
        if id(value) in self._parts:
            yield from self._of_part(value, name)
        elif isinstance(value, FunctionType):
            yield from self._of_function(value, name)
        elif isinstance(value, ModuleType):
            if _is_users(value.__name__) or value is time:
                yield from self._place(vars(value), value.__name__, self.names)
        elif isinstance(value, type):
            yield from self._of_class(value)
        elif isinstance(value, tuple(kind for kind, _ in _DIGESTS)):
            yield from self._place(value, name)
        elif not isinstance(value, enum.Enum):
            yield from self._of_object(value, name)

    def _of_part(self, part: torch.nn.Module, path: str) -> Iterator[tuple[str, Any]]:
        yield path, type(part)
        keys = self._keys_of(part)
        for key, value in vars(part).items():
            name = trees.joined(path, key)
            if key.startswith("_forward_") and isinstance(value, dict):  # Hooks.
                yield from ((name, hook) for hook in value.values())
            elif key not in INTERNAL and (keys is None or key in keys):
                self.own_containers |= {id(value)} if isinstance(value, _CONTAINERS) else set()
                yield from [] if isinstance(value, torch.Tensor) else [(name, value)]

    def _of_function(self, function: FunctionType, name: str) -> Iterator[tuple[str, Any]]:
        code, is_users = function.__code__, _is_users(function.__globals__.get("__name__"))
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if is_users:
                yield from self._place(cell, variable)
            elif cell != CellType() and isinstance(cell.cell_contents, FunctionType):
                yield name, cell.cell_contents  # What a decorator wraps.
        if is_users:
            global_names, attributes = _names_in(code)
            self.names |= attributes
            self.keys_read |= _keys_read_by(code)
            yield from self._place(function.__globals__, "", global_names)
            yield from self._place(vars(function), function.__name__, self.names)
            yield f"{function.__name__}.__defaults__", function.__defaults__
            yield f"{function.__name__}.__kwdefaults__", function.__kwdefaults__
            yield from ((x, sys.modules[x]) for x in _imports_in(code) if x in sys.modules)

    def _of_class(self, kind: type) -> Iterator[tuple[str, Any]]:
        # Python calls the special methods, and a library's class any that it has too.
        inherited = {x for base in _library_bases(kind) for x in vars(base)} - {"__init__"}
        for base in kind.__mro__:
            if _is_users(base.__module__):
                methods = [k for k, x in vars(base).items() if isinstance(x, FunctionType)]
                implied = {x for x in methods if x in inherited or is_dunder(x)} - {"__init__"}
                yield from self._place(base, base.__name__, self.names | implied)

    def _of_object(self, value: Any, name: str) -> Iterator[tuple[str, Any]]:
        kind = type(value)
        if isinstance(value, _CONTAINERS):
            yield from self._place(value, name)
        elif isinstance(value, tuple):
            yield from ((trees.joined(name, n), x) for n, x in enumerate(value))
        elif isinstance(value, Iterator) and not (_is_users(kind.__module__) or _is_log(value)):
            self.iterators.append(name)
        elif isinstance(value, functools._lru_cache_wrapper):
            self.lru_caches.append((name, value))
            yield from [(f"{name}()", value())] if _holds_a_singleton(value) else ()
        package = _package(kind.__module__)
        if package in sys.stdlib_module_names - _PLAIN_PACKAGES:
            return
        yield name, kind
        if package in _PLAIN_PACKAGES and (callable(value) or hasattr(kind, "__get__")):
            yield from ((name, getattr(value, x, None)) for x in _WRAPPED)
            return
        keys = self._keys_of(value)
        if kind.__dictoffset__:
            yield from self._place(vars(value), name, keys)
        members = [item for base in kind.__mro__ for item in vars(base).items()]
        slots = [k for k, x in members if type(x) is MemberDescriptorType and k in self.names]
        yield from self._place(value, name, slots) if slots and _is_users(kind.__module__) else ()

    def _keys_of(self, value: Any) -> Collection[str] | None:
        """Return the attributes that may be read, or None for all."""
        if _library_bases(type(value)):
            return None
        if self.names.isdisjoint(_COMPUTED_NAMES):
            return self.names
        attributes = getattr(value, "__dict__", {})
        return self.names | {key for key, x in attributes.items() if type(x) in trees.PLAIN}


def _is_log(value: Any) -> bool:
    return isinstance(value, io.IOBase) and (value.closed or value.writable())


def _holds_a_singleton(cache: Any) -> bool:
    """Whether it has been called and takes no arguments, as a getter of settings does."""
    is_function = isinstance(cache.__wrapped__, FunctionType)
    return (
        is_function
        and cache.cache_info().currsize == 1
        and not inspect.signature(cache.__wrapped__, follow_wrapped=False).parameters
    )


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def _is_users(module: Any) -> bool:
    return _package(module) not in _LIBRARIES and _package(module) not in sys.stdlib_module_names


def _library_bases(kind: type) -> list[type]:
    readers = _LIBRARIES | {"collections"}
    return [
        x for x in kind.__mro__ if _package(x.__module__) in readers and x is not torch.nn.Module
    ]


def _nested(code: CodeType) -> list[CodeType]:
    return [code, *(x for each in code.co_consts if type(each) is CodeType for x in _nested(each))]


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[set[str], set[str]]:
    """Return the globals, and what may be attributes: a string may be on its way to `getattr`."""
    codes = _nested(code)
    global_names = {chain[0] for each in codes for chain in names_in(each).globals}
    names = {x for each in codes for x in (*each.co_names, *each.co_consts) if type(x) is str}
    attributes = {x for each in codes for x in names_in(each).attributes}
    built_in = global_names & {"next", *_COMPUTED_NAMES, *_VARIABLES}
    return global_names, (names - global_names) | attributes | built_in


@functools.lru_cache(maxsize=4096)
def _keys_read_by(code: CodeType) -> set[str]:
    """Return the attributes that it loads, and the strings that it does not just store under."""
    return {
        x.argval
        for each in _nested(code)
        for x, following in itertools.pairwise(dis.get_instructions(each))
        if x.opname in ("LOAD_ATTR", "LOAD_CONST") and type(x.argval) is str and x.argval
        if x.opname == "LOAD_ATTR" or following.opname != "STORE_SUBSCR"
    }


def _imports_in(code: CodeType) -> set[str]:
    return {x for each in _nested(code) if not names_in(each).is_plain for x in each.co_names}


def _tensor_digest(tensor: torch.Tensor) -> Any:
    """Changes through `.data` or NumPy leave the version as it is."""
    version = 0 if tensor.is_inference() else tensor._version
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.is_cpu:
        return version
    is_small = tensor.layout is torch.strided and tensor.numel() <= _MOST_DIGESTED
    is_readable = is_small and tensor.dtype in OUR_DTYPES
    return (version, array_digest(array_of(tensor))) if is_readable else version


_DIGESTS: list[tuple[Any, Callable[[Any], Any]]] = [
    (torch.Tensor, _tensor_digest),
    (Tensor, lambda tensor: tensor._node.serial),
    (np.ndarray, array_digest),
    (set, frozenset),
    (np.random.Generator, lambda source: repr(source.bit_generator.state)),
    (np.random.RandomState, lambda source: pickle.dumps(source.get_state(legacy=False))),
    (random.SystemRandom, lambda _: None),
    (random.Random, random.Random.getstate),
]
