"""Walking all that a data set and its code refer to, without running any of that code."""

import collections
import contextlib
import functools
import gc
import itertools
import random
import sys
from collections.abc import Callable, Iterator
from types import (
    CodeType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from pullback._base.bytecode import names_in
from pullback._base.trees import Leaf

# A container that is longer holds samples, which are all of a kind.
_MOST_ITEMS = 256
_MOST_OBJECTS = 20_000
# The code of these keeps no generator but the global ones. Their objects may hold any.
_KNOWN = {"pullback", "numpy", "torch", "scipy", "pandas", "PIL", "jax", "sklearn"}
_KNOWN |= sys.stdlib_module_names
_ATOMS = (str, bytes, int, float, type(None), np.ndarray, np.generic, Leaf, ModuleType)


def global_generators() -> list[Any]:
    torchs = getattr(sys.modules.get("torch"), "default_generator", None)
    return [vars(random)["_inst"], np.random.mtrand._rand, *filter(None, [torchs])]


def reachable(
    roots: dict[str, Any], is_leaf: Callable[[Any], Any] = lambda _: False
) -> Iterator[tuple[str, Any]]:
    """Yield objects with the shortest path to each, which no order of attributes changes.

    Unlike `trees.flatten` this goes breadth first, so that a large index of samples cannot use up
    the budget before a generator that lies beside it is found.
    """
    slots = functools.cache(_slots)  # A lasting cache would keep a worker's old classes alive.
    seen, waiting = (
        {id(each): each for each in global_generators()},
        collections.deque(roots.items()),
    )
    while waiting and len(seen) < _MOST_OBJECTS:
        path, value = waiting.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        yield path, value
        if not is_leaf(value):
            parts = [
                (f"{path}.{key}", x)
                for key, x in _parts(value, slots)
                if not issubclass(type(x), _ATOMS)
            ]
            waiting += sorted(parts, key=lambda part: part[0])


def _parts(value: Any, slots: Callable[[Any], list[tuple[str, Any]]]) -> Iterator[tuple[Any, Any]]:
    """Yield what a value refers to, each with its key."""
    kind = type(value)
    if issubclass(kind, type):
        for base in (x for x in value.__mro__ if not _is_known(x.__module__)):
            yield from list(vars(base).items())
        return
    if issubclass(kind, dict):
        items = list(itertools.islice(dict.items(value), _MOST_ITEMS))
        yield from ((key if type(key) is str else n, x) for n, (key, x) in enumerate(items))
    for sequence in (list, tuple, collections.deque):
        if issubclass(kind, sequence):
            yield from enumerate(list(itertools.islice(sequence.__iter__(value), _MOST_ITEMS)))
    if kind is FunctionType:
        yield from _named_by(value)
    elif kind is GeneratorType:
        if frame := value.gi_frame:
            yield from list(frame.f_locals.items())
            yield "delegate", value.gi_yieldfrom
            yield from _globals_named(frame.f_code, frame.f_globals)
    elif is_builtin_iterator(kind):
        yield from enumerate(gc.get_referents(value))
    elif kind in (dict, list, tuple):
        return
    elif issubclass(kind, MethodType | type(len)) or kind.__name__.startswith("cython_function"):
        yield "self", getattr(value, "__self__", None)
    with contextlib.suppress(AttributeError):
        yield from list(object.__getattribute__(value, "__dict__").items())
    for name, slot in slots(kind):
        with contextlib.suppress(AttributeError):
            yield name, slot.__get__(value)
    yield "class", kind


def is_builtin_iterator(kind: type) -> bool:
    """Python's own, such as a `yield` function's or `map`'s, hold things in no attribute."""
    return kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__")


def _slots(kind: type) -> list[tuple[str, Any]]:
    """These also hold the parts of a partial, a method and a property."""
    members = [item for base in kind.__mro__ for item in vars(base).items()]
    slots = [(name, x) for name, x in members if isinstance(x, MemberDescriptorType)]
    return [] if kind is FunctionType else slots


def _named_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    yield "defaults", (function.__defaults__, function.__kwdefaults__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is not yet assigned.
            yield name, cell.cell_contents
    yield from _globals_named(function.__code__, function.__globals__)


def _globals_named(code: CodeType, home: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    if _is_known(home.get("__name__")):
        return
    names, modules, waiting = sorted(names_in(code)), set(), [("", home)]
    for prefix, scope in waiting:
        for name in filter(scope.__contains__, names):
            value = scope[name]
            if type(value) is not ModuleType:
                yield prefix + name, value
            elif value.__name__ not in modules and not _is_known(value.__name__):
                modules.add(value.__name__)
                waiting.append((f"{prefix}{name}.", vars(value)))


def _is_known(module: Any) -> bool:
    return str(module).partition(".")[0] in _KNOWN
