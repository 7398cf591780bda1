"""Pickling a data set, so that a spawned worker gets what a forked one would inherit.

cloudpickle sends lambdas, closures and all that `__main__` defines by value. What the user's other
modules define is imported by name, and then given the code, globals and class attributes that it
has in the training process.
"""

import contextlib
import dis
import functools
import importlib.util
import io
import itertools
import linecache
import marshal
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from pullback._base.bytecode import names_in
from pullback.data._reachable import global_generators
from pullback.data._workers import hashing
from pullback.data._workers.process_state import is_users_module, library_settings
from pullback.data._workers.shared_arrays import Memory, reduce_array

# The classes that were sent by value, by their ids in the training process. Afterwards only the id
# travels, either way, because cloudpickle would overwrite a class with each copy that arrived.
Classes = dict[int, type]
_Attribute = tuple[Any, str, Any]  # An owner, a name and a value.

_FUNCTION_PARTS = (
    "__name__",
    "__qualname__",
    "__module__",
    "__defaults__",
    "__kwdefaults__",
    "__dict__",
)
_SETS = {set, frozenset}
_CACHED = type(functools.cache(len))
_LOCKS: dict[type, Any] = {type(make()): make for make in (threading.Lock, threading.RLock)}


class Unpicklable(pickle.PicklingError):
    def __init__(self, cause: Exception, culprit: Any) -> None:
        super().__init__(str(cause))
        self.culprit = culprit


def dumps(value: Any, classes: Classes, buffers: list[pickle.PickleBuffer] | None = None) -> bytes:
    """Pickle a value and add to `classes`. With `buffers` it is a data set, which brings more."""
    kind = _Pickler if buffers is None else _DataSetPickler
    pickler = kind(file := io.BytesIO(), classes, buffers)
    pickler.dump(value)
    if buffers is not None:
        pickler.waiting += library_settings()
        for attribute in pickler.waiting:  # It grows as more code is met.
            if _can_pickle(attribute[2]):  # If not, the worker has what importing gave it.
                pickler.dump(attribute)
    pickler.dump(None)
    pickler.dump((pickler.new_classes, pickler.sources))
    classes.update(pickler.new_classes)
    return file.getvalue()


def loads(message: bytes, classes: Classes, buffers: list[Any] | None = None) -> Any:
    unpickler = _Unpickler(io.BytesIO(message), buffers=buffers)
    unpickler.classes = classes
    value = unpickler.load()
    for owner, name, new in iter(unpickler.load, None):
        if vars(owner).get(name, unpickler) is not new:
            setattr(owner, name, new)
    new_classes, sources = unpickler.load()
    classes.update(new_classes)
    linecache.cache.update(sources)
    return value


def _can_pickle(value: Any) -> bool:
    try:
        _Pickler(io.BytesIO(), {}, []).dump(value)
    except Unpicklable:
        return False
    return True


class _Unpickler(pickle.Unpickler):
    classes: Classes

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _sent_class.__name__):
            return self.classes.__getitem__
        return super().find_class(module, name)

    def persistent_load(self, stand_in: Any) -> Any:
        return stand_in


def _sent_class(key: int) -> type:
    raise pickle.UnpicklingError("Only `loads` knows the classes that were sent.")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any, classes: Classes, buffers: list[Any] | None) -> None:
        super().__init__(file, buffer_callback=None if buffers is None else buffers.append)
        self.new_classes: Classes = {}
        self.sources: dict[str, Any] = {}  # The lines of a notebook's cells, for tracebacks.
        self.waiting: list[_Attribute] = []
        self._is_data_set = buffers is not None
        self._keys = {id(kind): key for key, kind in classes.items()}
        self._generators = {id(each): n for n, each in enumerate(global_generators())}
        self._memories: dict[int, Memory] = {}
        self._modules: dict[str, ModuleType] = {}  # The user's, which code may reach into.
        self._names: set[str] = set()
        self._seen: set[Any] = set()
        self._latest: Any = None

    def dump(self, value: Any) -> None:
        try:
            super().dump(value)
        except Exception as error:  # A `__reduce__` may raise anything.
            raise Unpicklable(error, self._latest) from error

    def reducer_override(self, value: Any) -> Any:
        self._latest, kind = value, type(value)
        if id(value) in self._keys:
            return _sent_class, (self._keys[id(value)],)
        if id(value) in self._generators:  # As in `from random import uniform`.
            return _global_generator, (self._generators[id(value)],)
        if kind is CodeType:  # cloudpickle would drop the name of its file.
            entry: Any = linecache.cache.get(value.co_filename, ())
            if len(entry) > 1 and entry[1] is None:  # No file has these lines.
                self.sources[value.co_filename] = entry
            return marshal.loads, (marshal.dumps(value),)
        if kind is object and (home := _as_global(value)):  # A sentinel keeps its identity.
            return getattr, home
        if kind is CellType:  # It is filled last, as it may hold the function that it belongs to.
            try:
                return _cell, (), (None, {"cell_contents": value.cell_contents})
            except ValueError:
                return _cell, ()
        if kind in _LOCKS:
            return _LOCKS[kind], ()
        if kind is functools.cached_property:
            return kind, (value.func,), {"attrname": value.attrname}
        if kind is _CACHED and (value.__module__ == "__main__" or "<" in value.__qualname__):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if self._is_data_set:
            if value is hash:  # As in `data.map(words, hash)`.
                return getattr, (hashing, hashing.checked_hash.__name__)
            if kind in (np.ndarray, np.memmap):
                return reduce_array(value, self._memories)
            if kind is getattr(torch := sys.modules.get("torch"), "Tensor", None):
                with contextlib.suppress(TypeError, RuntimeError):  # NumPy has no such array.
                    return vars(torch)["from_numpy"], (value.numpy(),)
            self._follow(value)
        reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            return reduced
        if issubclass(kind, type):
            self.new_classes[id(value)] = value
        elif kind is FunctionType and (module := _module_of(value)):
            # cloudpickle would copy its globals: for a decorator's wrapper, a library's own state.
            state = {name: getattr(value, name) for name in _FUNCTION_PARTS}
            return _function, (value.__code__, module, value.__closure__), (None, state)
        elif kind is FunctionType:  # It would also give each closure cells of its own.
            make, (*arguments, _), *rest = reduced
            return make, (*arguments, value.__closure__), *rest
        return reduced

    def _follow(self, value: Any) -> None:
        """Note the attributes that the user's code and classes bring along."""
        kind = type(value)
        if not issubclass(kind, ModuleType | FunctionType | type | _CACHED):
            for name in _WRAPPED.get(kind, ()):
                self._follow(getattr(value, name))
            return
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if kind is FunctionType:
            self._follow_function(value)
        elif kind is _CACHED:
            self._follow(value.__wrapped__)
        elif issubclass(kind, ModuleType):
            if is_users_module(value):
                self._modules[value.__name__] = value
                self._bring(value, self._names)
        elif is_users_module(sys.modules.get(value.__module__)):
            self._bring(value, {x for x in vars(value) if not (x[0] == x[-1] == "_")})
            for each in (*value.__bases__, *vars(value).values()):
                self._follow(each)

    def _follow_function(self, function: FunctionType) -> None:
        home = sys.modules.get(function.__globals__.get("__name__", ""))
        is_users = is_users_module(home)
        for cell in function.__closure__ or ():  # A decorator's holds the function itself.
            with contextlib.suppress(ValueError):
                self._follow(cell.cell_contents)
        if not is_users and home is not sys.modules["__main__"]:
            return
        self._names |= (names := names_in(function.__code__))
        for name in _imported_by(function.__code__, function.__globals__.get("__package__")):
            self._follow(sys.modules.get(name))
        for module in list(self._modules.values()):
            self._bring(module, names)
        if is_users:
            self._bring(home, names)
            if _is_importable(function, home):
                # Its file may have been edited, and a default may be the same object as a global.
                parts = "__code__", "__defaults__", "__kwdefaults__"
                self.waiting += [(function, x, getattr(function, x)) for x in parts]

    def _bring(self, owner: Any, names: set[str]) -> None:
        for name in sorted(names & vars(owner).keys()):
            if (id(owner), name) not in self._seen and not name.startswith("__"):
                self._seen.add((id(owner), name))
                if _is_state(value := vars(owner)[name], owner):
                    self.waiting.append((owner, name, value))


class _DataSetPickler(_Pickler):
    def __init__(self, file: Any, classes: Classes, buffers: list[Any] | None) -> None:
        super().__init__(file, classes, buffers)
        self._sets: dict[int, tuple[Any, Any]] = {}  # Each is held, so that its id stays its own.

    def persistent_id(self, value: Any) -> Any:
        """No other hook is asked about a set."""
        if type(value) not in _SETS:
            return None
        if id(value) not in self._sets:
            self._sets[id(value)] = value, hashing.in_order(value)
        return self._sets[id(value)][1]


def _imported_by(code: CodeType, package: str | None) -> Iterator[str]:
    """Yield the names of the modules that the `import` statements within some code may give."""
    constants: list[Any] = [0, None]  # The level and the names come just before an import.
    module = ""
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            constants = [constants[1], step.argval]
        elif step.opname == "IMPORT_NAME":
            with contextlib.suppress(ImportError):
                module = importlib.util.resolve_name("." * constants[0] + step.argval, package)
            yield from itertools.accumulate(module.split("."), "{}.{}".format)
        elif step.opname == "IMPORT_FROM":
            yield f"{module}.{step.argval}"
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _imported_by(inner, package)


_WRAPPED: dict[type, tuple[str, ...]] = {
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.cached_property: ("func",),
}


def _is_state(value: Any, owner: Any) -> bool:
    """A descriptor or an enum's member belongs to the class that importing makes."""
    if not isinstance(owner, type) or type(value) is FunctionType:
        return True
    return not hasattr(type(value), "__get__") and type(value) is not owner


def _module_of(function: FunctionType) -> ModuleType | None:
    """Return the module whose globals a function has, if a worker can import it."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    if (
        module is None
        or module is sys.modules["__main__"]
        or vars(module) is not function.__globals__
    ):
        return None
    return module if module.__spec__ else None


def _function(code: CodeType, module: ModuleType, closure: Any) -> FunctionType:
    return FunctionType(code, vars(module), closure=closure)


def _cell() -> CellType:
    return CellType()


def _as_global(value: Any) -> tuple[ModuleType, str] | None:
    modules = filter(is_users_module, list(sys.modules.values()))
    return next(((x, name) for x in modules for name in vars(x) if vars(x)[name] is value), None)


def _is_importable(function: FunctionType, home: Any) -> bool:
    found = home
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function


def _global_generator(number: int) -> Any:
    if number >= len(global_generators()):
        __import__("torch")
    return global_generators()[number]


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
