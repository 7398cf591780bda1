"""What a function can reach, and what a call has done to that.

The walk goes through cells, defaults and named globals, and on through containers, objects and
other functions. Of a plain object, a class or a module it reads only what this code names.
"""

import collections
import enum
import functools
import itertools
import math
import operator
import random
import sys
import zlib
from collections.abc import Callable
from types import CodeType, FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from pullback._base import trees
from pullback._capture.code import declares, names_in
from pullback._tensor.leaves import tensors_in
from pullback._tensor.tensor import Tensor

_STATE = "<state>"  # The one child of a value that has no parts to walk: a digest of it.
_CODE = (FunctionType, type, ModuleType)
_NEVER_CALLED = {"__init__", "__new__", "__init_subclass__", "__repr__", "__str__", "__del__"}
# These steps add nothing to a name.
_SILENT = ("", _STATE, "__self__", "__func__", "__class__")


class Replacement(NamedTuple):
    """A place that now holds other tensors, in the same structure."""

    change: trees.Change
    old: trees.Flat
    pairs: list[tuple[Tensor, Tensor]]


class Effects(NamedTuple):
    """What a call has done, besides changing tensors in place."""

    replaced: list[Replacement]
    created: list[trees.Change]  # New tensors or arrays, as of a lazy layer, and cached properties.
    others: list[trees.Change]


class Reach:
    """All that some named roots reach now, as the tree `flat`."""

    def __init__(self, roots: dict[str, Any]) -> None:
        reading = _Reading()  # Its readers refer back to it, and a cycle must hold no tensor.
        self.names, readers, known = reading.names, trees.Readers(reading.reader_of), -1
        while known != len(self.names):  # A new name may matter to an object that was met earlier.
            known = len(self.names)
            self.flat = trees.flatten(roots, readers, whole=True, deepest=math.inf)
        self._data = trees.Readers(reading.data_reader_of)

    def tensors(self) -> list[Tensor]:
        return [self.flat.values[n] for n in tensors_in(self.flat)]

    def name(self, position: int, *keys: Any) -> str:
        """Return the path that the user's code would write, from the innermost function on."""
        flat, steps = self.flat, [(position, key) for key in keys]
        while position and not (steps and isinstance(flat.values[position], FunctionType)):
            steps.append((flat.owners[position], flat.keys[position]))
            position = flat.owners[position]
        return ".".join(str(key) for n, key in steps[::-1] if not _is_silent(flat.values[n], key))

    def effects(self) -> Effects:
        flat, effects = self.flat, Effects([], [], [])

        def as_it_was(kind: type) -> trees.Reader | None:
            now = self._data[kind]
            return now and (
                lambda x: _data(flat.contents.get(flat.positions.get(id(x), -1)) or now(x))
            )

        for change in flat.diff():
            old, new = (
                trees.flatten(value, readers, whole=True, ties_in=trees.Struct, deepest=math.inf)
                for value, readers in (
                    (change.old, trees.Readers(as_it_was)),
                    (change.new, self._data),
                )
            )
            both = list(zip(old.values, new.values, strict=False))
            is_alike = (old.owners, list(map(hash, old.keys))) == (
                new.owners,
                list(map(hash, new.keys)),
            )
            if _count_of_arrays(new) > _count_of_arrays(old) or self._is_cached(change):
                effects.created.append(change)
                continue
            pairs = [(x, y) for x, y in both if isinstance(x, Tensor) and isinstance(y, Tensor)]
            if is_alike and any(x is not y for x, y in pairs):
                effects.replaced.append(Replacement(change, old, pairs))
            if not (is_alike and all(itertools.starmap(_is_same_leaf, both))):
                effects.others.append(change)
        return effects

    def assign(self, change: trees.Change, value: Any) -> None:
        trees.set_child(self.flat.values[change.owner], change.key, value)

    def undo(self) -> None:
        """Put back what has been assigned, added and deleted."""
        for n, now in self.flat.changed().items():
            if _STATE not in now:
                trees.update(self.flat.values[n], now, self.flat.contents[n])

    def _is_cached(self, change: trees.Change) -> bool:
        if change.old is not trees.MISSING or not isinstance(change.key, str):
            return False
        declared = getattr(type(self.flat.values[change.owner]), change.key, None)
        return isinstance(declared, functools.cached_property)


class _Reading:
    """The readers of one walk. They collect the attributes that the code they meet `names`."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self._uses_pullback = functools.cache(uses_pullback)

    def reader_of(self, kind: type) -> trees.Reader | None:
        if kind in trees.PLAIN or issubclass(kind, Tensor):
            return None
        if reader := trees.readers[kind]:
            return functools.partial(self._container, reader)
        for base, digest in _DIGESTS:
            if issubclass(kind, base):
                return lambda value: {_STATE: digest(value)}
        readers: list[tuple[Any, trees.Reader]] = [
            (FunctionType, self._function),
            (type, self._class),
            (ModuleType, lambda x: None if is_library(x.__name__) else self._named(x)),
            (MethodType, _attributes("__func__", "__self__")),
            ((staticmethod, classmethod), _attributes("__func__")),
            (property, _attributes("fget", "fset")),
            (functools.cached_property, _attributes("func")),
            (functools.partial, _attributes("func", "args", "keywords")),
            (collections.deque, lambda value: dict(enumerate(value))),
        ]
        return next((reader for base, reader in readers if issubclass(kind, base)), self._object)

    def data_reader_of(self, kind: type) -> trees.Reader | None:
        reader = None if issubclass(kind, _CODE) else self.reader_of(kind)
        return reader and (lambda value: _data(reader(value)))

    def _container(self, reader: trees.Reader, value: Any) -> trees.Children | None:
        if trees.is_large_and_plain(value):
            return {_STATE: hash(repr(value))}
        children = reader(value) or {}
        if isinstance(value, trees.Struct):
            for name, child in list(children.items()):
                is_bulk = isinstance(child, np.ndarray) or trees.is_large_and_plain(child)
                if name in ("_computed", "_created") or (is_bulk and name not in self.names):
                    del children[name]
        return children | _own_class(value)

    def _function(self, function: FunctionType) -> trees.Children:
        code, namespace, children = function.__code__, function.__globals__, {}
        module = namespace.get("__name__")
        if not is_library(module):
            global_names, attributes = _all_names_in(code)
            children = {name: namespace[name] for name in global_names if name in namespace}
            if not self._uses_pullback(module):  # From here on, a whole package would follow.
                attributes -= {"__dict__"}
                children = {name: x for name, x in children.items() if not self._leaves(module, x)}
            self.names |= attributes | {"random"}.intersection(global_names)
            extras = ("__defaults__", "__kwdefaults__", "__dict__")
            children |= {
                name: getattr(function, name) for name in extras if getattr(function, name)
            }
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:  # noqa: SIM105, because `suppress` is slow.
                children[name] = cell.cell_contents
            except ValueError:  # Not yet assigned.
                pass
        return children

    def _leaves(self, module: str | None, value: Any) -> bool:
        """Whether a value is code from another module, which does not use Pullback either."""
        if not isinstance(value, _CODE):
            return False
        home = value.__name__ if isinstance(value, ModuleType) else value.__module__
        return home != module and not self._uses_pullback(home)

    def _class(self, kind: type) -> trees.Children:
        """The methods and attributes that the user's code, Python or a library's base may use."""
        children: trees.Children = {}
        inherited = {name for x in kind.__mro__ if is_library(x.__module__) for name in vars(x)}
        for base in kind.__mro__:
            is_near = self._uses_pullback(base.__module__)
            for name, value in () if is_library(base.__module__) else vars(base).items():
                is_implied = name == "__call__" or (
                    is_near and (name[:2] == "__" or name in inherited)
                )
                is_used = name in self.names or (is_implied and type(value) is FunctionType)
                if is_used and name not in _NEVER_CALLED:
                    children[f"{base.__name__}.{name}" if name in children else name] = value
        return children

    def _object(self, value: Any) -> trees.Children:
        children = self._named(value)
        if declares(type(value), "_guarded"):  # One of ours, which says what matters in it.
            children |= value._guarded()
        if "__dict__" in self.names and (_own_class(value) or type(value) is SimpleNamespace):
            children |= getattr(value, "__dict__", {})
        return children | _own_class(value)

    def _named(self, value: Any) -> trees.Children:
        namespace = getattr(value, "__dict__", {})
        children = {name: namespace[name] for name in sorted(self.names.intersection(namespace))}
        for base in type(value).__mro__:
            slots = sorted(self.names.intersection(vars(base).get("__slots__", ())) - {"__dict__"})
            children |= {name: getattr(value, name) for name in slots if hasattr(value, name)}
        return children


@functools.lru_cache(maxsize=4096)
def _all_names_in(code: CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """Return the globals, and the attributes, that a function or one nested in it names."""
    names = names_in(code)
    global_names = [chain[0] for chain in names.globals]
    # A string may be on its way to `getattr`.
    attributes = names.attributes | {text for text in code.co_consts if isinstance(text, str)}
    if "vars" in global_names or "getattr" in global_names:  # These may reach any attribute.
        attributes |= {"__dict__"}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            global_names += _all_names_in(inner)[0]
            attributes |= _all_names_in(inner)[1]
    return tuple(dict.fromkeys(global_names)), attributes


def _package(module: Any) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def is_library(module: Any) -> bool:
    return _package(module) in ("pullback", "numpy") or _package(module) in sys.stdlib_module_names


def uses_pullback(module: str | None) -> bool:
    values = list(getattr(sys.modules.get(module or ""), "__dict__", {}).values())
    homes = [
        x.__name__ if type(x) is ModuleType else x.__module__
        for x in values
        if issubclass(type(x), _CODE)
    ]
    # One that was never imported, such as a notebook's cell or a script run by path, is the user's.
    return not values or module == "__main__" or "pullback" in map(_package, homes)


def _own_class(value: Any) -> trees.Children:
    return {} if is_library(type(value).__module__) else {"__class__": type(value)}


def _data(children: trees.Children | None) -> trees.Children:
    return {key: x for key, x in (children or {}).items() if not isinstance(x, type)}


def _attributes(*names: str) -> trees.Reader:
    return lambda value: {name: getattr(value, name) for name in names}


def _is_silent(owner: Any, key: Any) -> bool:
    is_wrapper = callable(owner) and trees.readers[type(owner)] and hasattr(owner, "__wrapped__")
    return bool(is_wrapper) or (isinstance(key, str) and key in _SILENT)


def _count_of_arrays(flat: trees.Flat) -> int:
    return sum(isinstance(value, Tensor | np.ndarray) for value in flat.values)


def _is_same_leaf(old: Any, new: Any) -> bool:
    if type(old) in trees.PLAIN:
        return type(old) is type(new) and repr(old) == repr(new)
    if isinstance(old, type | ModuleType):
        return old is new
    if isinstance(old, FunctionType) and isinstance(new, FunctionType):
        return old.__code__ is new.__code__
    return type(old) is type(new) or (isinstance(old, Tensor) and isinstance(new, Tensor))


def array_digest(array: Any) -> int:
    if not array.flags.writeable or array.dtype.hasobject or isinstance(array, np.memmap):
        return id(array)
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _generator_digest(generator: Any) -> str:
    frame = generator.gi_frame
    plain = [x for x in frame.f_locals.values() if type(x) in trees.PLAIN] if frame else None
    return repr((frame and frame.f_lasti, plain))


_DIGESTS: list[tuple[Any, Callable[[Any], Any]]] = [
    (np.ndarray, array_digest),
    ((np.dtype, np.generic, enum.Enum, int, float, str, range, slice, itertools.count), repr),
    ((set, frozenset), lambda items: hash(frozenset(items))),
    (bytearray, bytes),
    (np.random.Generator, lambda source: repr(source.bit_generator.state)),
    (np.random.RandomState, lambda source: repr(source.get_state())),
    (random.SystemRandom, lambda _: None),
    (random.Random, lambda source: hash(source.getstate())),
    (GeneratorType, _generator_digest),
    ((type(iter([])), type(iter(())), type(iter(range(0)))), operator.length_hint),
]
