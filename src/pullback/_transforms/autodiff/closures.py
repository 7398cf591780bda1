"""Pointing functions at the copy of a tree that holds them.

A module may hold `lambda x: x * self.weight`. In a copy of it, that must use the copy's weight.
"""

import functools
from types import CellType, FunctionType, MethodType
from typing import Any

from pullback._base import trees

_PARTS = {
    FunctionType: ("__defaults__", "__kwdefaults__", "__closure__"),
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    CellType: ("cell_contents",),
}
CALLABLES = frozenset(_PARTS)


def _parts_of(value: Any) -> trees.Children:
    names = () if type(value) is CellType and value == CellType() else _PARTS[type(value)]
    return {name: getattr(value, name) for name in names}


_readers = trees.Readers(lambda kind: _parts_of if kind in _PARTS else trees.readers[kind])


def redirected(held: list[Any], copies: dict[int, Any]) -> dict[int, Any]:
    """Return by id a substitute for each value that reaches an original: one that reaches its copy.

    `copies` maps the ids of originals to their copies.
    """
    flat = trees.flatten(
        list({id(x): x for x in held}.values()),
        trees.stopping_at(lambda x: id(x) in copies, _readers),
    )
    reached = [n for n, value in enumerate(flat.values) if id(value) in copies]
    if not reached:
        return {}
    contents = {id(flat.values[n]): flat.contents[n] for n in flat.holders(reached)}
    done = {id(flat.values[n]): copies[id(flat.values[n])] for n in reached}
    return {id(x): new for x in held if (new := _rebuilt(x, contents, done)) is not x}


def _rebuilt(value: Any, contents: dict[int, trees.Children], done: dict[int, Any]) -> Any:
    if id(value) in done or id(value) not in contents:
        return done.get(id(value), value)
    if not isinstance(value, tuple | FunctionType | MethodType | functools.partial):
        # Made first and filled later, as a function may recurse.
        done[id(value)] = CellType() if type(value) is CellType else trees.shallow_copy(value)
    parts = {key: _rebuilt(x, contents, done) for key, x in contents[id(value)].items()}
    result: Any = done.get(id(value))
    if isinstance(value, tuple):
        result = trees.like_tuple(value, parts.values())
    elif isinstance(value, MethodType):
        result = MethodType(*parts.values())
    elif isinstance(value, functools.partial):
        result = functools.partial(parts["func"], *parts["args"], **parts["keywords"])
    elif isinstance(value, FunctionType):
        result = FunctionType(value.__code__, value.__globals__, closure=parts["__closure__"])
        result.__defaults__, result.__kwdefaults__ = parts["__defaults__"], parts["__kwdefaults__"]
        vars(result).update(vars(value))
    else:
        trees.update(result, contents[id(value)], parts)
    return done.setdefault(id(value), result)
