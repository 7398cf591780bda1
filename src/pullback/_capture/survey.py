"""The guards of a compiled function: a survey of all the Python state that it can reach.

A survey walks the arguments, then the function's closure, defaults and the globals that it names,
and on through containers, objects and the user's other functions. Each thing met leaves a token.
Calls with equal tokens trace to the same graph, and the tensors met are its operands.
"""

import collections
import enum
import functools
import random
from collections.abc import Callable, Hashable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from pullback._backends import devices
from pullback._base import trees
from pullback._base.source import scope
from pullback._capture.reach import names_in
from pullback._capture.user_code import is_users
from pullback._runtime.context import context
from pullback._tensor import dtypes, generator
from pullback._tensor.tensor import Tensor

_PLAIN = {type(None), type(...), bool, int, str, bytes, range}
_VALUES = (np.dtype, np.generic, enum.Enum, complex, frozenset, int, float, str)
_NEVER_TRACED = {"__init__", "__new__", "__init_subclass__", "__repr__", "__str__", "__del__"}
# The arguments and functions that lead to a tree, and the classes and methods that lead on from it.
_LEVELS_AROUND_TREES = 32

# What stands for a value in the guards, and the values within it.
_Reading = tuple[Hashable, dict[Any, Any]]


def is_immutable(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(is_immutable, value))
    return type(value) in _PLAIN or isinstance(value, (*_VALUES, type))


class Survey:
    """`names` are the attributes that the user's code is known to name. A survey adds to them.

    `values`, `tokens` and `places` run in parallel. A place is the owner's position and a key.
    """

    def __init__(self, roots: dict[str, Any], names: set[str]) -> None:
        self._names = names
        known = -1
        while known != len(names):  # A new name may matter to an object that was met earlier.
            known = len(names)
            self.values: list[Any] = []
            self.tokens: list[Hashable] = []
            self._contents: dict[int, dict[Any, Any]] = {}  # By their owner's position.
            self.positions: dict[int, int] = {}
            self.tensors: list[Tensor] = []
            self.codes: list[CodeType] = []
            # Objects that are guarded by their id, which must not be reused.
            self.pinned: list[Any] = []
            self._visit(-1, roots | _ambient(), -_LEVELS_AROUND_TREES)

    @functools.cached_property
    def places(self) -> list[tuple[int, Any]]:
        places: list[tuple[int, Any]] = []
        stack = [(-1, key) for key in reversed(self._contents[-1])]
        while stack:
            owner = len(places)
            places.append(stack.pop())
            stack += [(owner, key) for key in reversed(self._contents.get(owner, {}))]
        return places

    def path(self, position: int) -> str:
        """Name a value as the user's code does, from the innermost function that reaches it."""
        owner, key = self.places[position]
        if owner < 0 or isinstance(self.values[owner], FunctionType):
            return str(key)
        indexed = isinstance(self.values[owner], dict | list | tuple | collections.deque)
        return f"{self.path(owner)}[{key!r}]" if indexed else f"{self.path(owner)}.{key}"

    def first_difference(self, tokens: list[Hashable]) -> int | None:
        for position, (ours, theirs) in enumerate(zip(self.tokens, tokens, strict=False)):
            # A dict's keys may be tensors, which `!=` would compare by value.
            if hash(ours) != hash(theirs) or ours != theirs:
                return position
        return None

    def reassigned(self, later: "Survey") -> list[int]:
        """Return the outermost places that hold another tensor or container in a later survey."""
        inside: set[int] = set()
        outermost = []
        for position, (old, new) in enumerate(zip(self.values, later.values, strict=True)):
            if self.places[position][0] in inside:
                inside.add(position)
            elif old is not new and not is_immutable(new):
                inside.add(position)
                outermost.append(position)
        return outermost

    def restore(self, later: "Survey") -> None:
        """Put back what has been reassigned, if the structure is still the same."""
        if self.first_difference(later.tokens) is None:
            for position in self.reassigned(later):
                self.assign(position, self.values[position])

    def assign(self, position: int, value: Any) -> None:
        """Put a value in the place of the one that was met at `position`."""
        owner_position, key = self.places[position]
        owner = self.values[owner_position]
        if not isinstance(owner, FunctionType):
            trees.set_child(owner, key, value)
        elif owner.__closure__ and key in owner.__code__.co_freevars:
            owner.__closure__[owner.__code__.co_freevars.index(key)].cell_contents = value
        else:
            owner.__globals__[key] = value

    def _visit(self, owner: int, items: dict[Any, Any], depth: int) -> None:
        values, tokens, positions = self.values, self.tokens, self.positions
        self._contents[owner] = items
        for value in items.values():
            position = len(values)
            kind: Any = type(value)
            values.append(value)
            if kind in _PLAIN:
                tokens.append((kind, value))
            elif kind is float:
                tokens.append((kind, value.hex()))
            elif kind is not tuple and positions.setdefault(id(value), position) != position:
                tokens.append(positions[id(value)])
            elif kind is Tensor and not value._frozen:
                tokens.append(value._node.type)
                self.tensors.append(value)
            else:
                if kind is dict:
                    token, within = None, value.copy()
                else:
                    token, within = _reader_for(kind)(self, value)
                tokens.append((kind, token, *within))
                if within:
                    self._visit(position, within, trees.deeper(depth))

    def _special_tensor(self, tensor: Tensor) -> _Reading:
        self.tensors.append(tensor)
        return (tensor._node.type, tensor._frozen), {}

    def _function(self, function: FunctionType) -> _Reading:
        code, within = function.__code__, {}
        if is_users(function.__globals__.get("__name__")):
            self.codes.append(code)
            global_names, attributes = names_in(code)
            self._names |= attributes
            namespace = function.__globals__
            within = {name: namespace[name] for name in global_names if name in namespace}
            if function.__defaults__:
                within["__defaults__"] = function.__defaults__
            if function.__kwdefaults__:
                within["__kwdefaults__"] = function.__kwdefaults__
            if function.__dict__:
                within["__dict__"] = function.__dict__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:  # noqa: SIM105, because `suppress` is slow and this runs at every call.
                within[name] = cell.cell_contents
            except ValueError:  # Not yet assigned.
                pass
        return (code, id(function.__globals__)), within

    def _class(self, kind: type) -> _Reading:
        """The methods and class attributes that the user's code, Python or a library may use."""
        within = {}
        libraries = [vars(base) for base in kind.__mro__ if not is_users(base.__module__)]
        for base in kind.__mro__:
            for name, value in vars(base).items() if is_users(base.__module__) else ():
                if name not in _NEVER_TRACED and (
                    name in self._names
                    or (type(value) is FunctionType and _is_implied(name, libraries))
                ):
                    within[name if name not in within else f"{base.__name__}.{name}"] = value
        return kind, within

    def _module(self, module: ModuleType) -> _Reading:
        return module, self._named_attributes(module) if is_users(module.__name__) else {}

    def _object(self, value: Any) -> _Reading:
        """Of an object that is not a tree, only the attributes that the user's code names count."""
        kind, within = type(value), self._named_attributes(value)
        if hasattr(kind, "_guarded"):
            within |= value._guarded()
        if is_users(kind.__module__):
            within["__class__"] = kind
        structural = kind is SimpleNamespace or all(
            is_users(base.__module__) for base in kind.__mro__[:-1]
        )
        if structural and kind is not object:
            if "__dict__" in self._names:
                within |= getattr(value, "__dict__", {})
            return None, within
        self.pinned.append(value)
        return id(value), within

    def _named_attributes(self, value: Any) -> dict[str, Any]:
        namespace = getattr(value, "__dict__", {})
        within = {name: namespace[name] for name in sorted(self._names.intersection(namespace))}
        for base in type(value).__mro__:
            if "__slots__" in vars(base):
                slots = sorted(self._names.intersection(vars(base)["__slots__"]))
                within |= {name: getattr(value, name) for name in slots if hasattr(value, name)}
        return within


def _is_implied(method: str, libraries: list[Any]) -> bool:
    return method.startswith("__") or any(method in namespace for namespace in libraries)


def _ambient() -> dict[str, Any]:
    return {
        "the default float's bits": 8 * dtypes.default_float().itemsize,
        "pb.random": generator.current.generator,
        "the precision": f"{context.precision} {context.products_in}"
        if context.precision or context.products_in
        else None,
        "pb.device": devices.in_use and (scope.device or ""),
    }


def _attributes(*names: str) -> Callable[[Survey, Any], _Reading]:
    return lambda _, value: (None, {name: getattr(value, name) for name in names})


def _content(token: Callable[[Any], Hashable]) -> Callable[[Survey, Any], _Reading]:
    return lambda _, value: (token(value), {})


@functools.lru_cache(maxsize=1024)
def _reader_for(kind: type) -> Callable[[Survey, Any], _Reading]:
    if items := trees.readers[kind]:
        own_class = {"__class__": kind} if is_users(kind.__module__) else {}
        if issubclass(kind, trees.Struct):
            return lambda _, value: (None, vars(value) | own_class)
        return lambda _, value: (None, dict(items(value) or {}, **own_class))
    readers: list[tuple[Any, Callable[[Survey, Any], _Reading]]] = [
        (Tensor, Survey._special_tensor),
        (FunctionType, Survey._function),
        (type, Survey._class),
        (ModuleType, Survey._module),
        (MethodType, _attributes("__func__", "__self__")),
        ((staticmethod, classmethod), _attributes("__func__")),
        (property, _attributes("fget", "fset")),
        (functools.partial, _attributes("func", "args", "keywords")),
        (slice, _attributes("start", "stop", "step")),
        (collections.deque, lambda _, value: (None, dict(enumerate(value)))),
        (np.dtype, _content(lambda dtype: dtype)),
        (_VALUES, _content(repr)),
        (set, _content(frozenset)),
        (bytearray, _content(bytes)),
        (np.ndarray, _content(lambda array: (array.dtype, array.shape, array.tobytes()))),
        (np.random.Generator, _content(lambda source: repr(source.bit_generator.state))),
        (np.random.RandomState, _content(lambda source: repr(source.get_state()))),
        (random.SystemRandom, _content(lambda _: object())),
        (random.Random, _content(lambda source: source.getstate())),
        # Its position cannot be seen, so it counts as changed by every call.
        (Iterator, _content(lambda _: object())),
    ]
    return next((reader for base, reader in readers if issubclass(kind, base)), Survey._object)
