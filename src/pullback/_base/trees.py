"""Trees: tensors nested in lists, tuples, dicts, named tuples, dataclasses and modules."""

import collections
import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypeVar

from pullback._base.errors import ArgumentError

Tree = TypeVar("Tree")
Items = Iterable[tuple[Any, Any]]
Readers = Mapping[type, Callable[[Any], Items] | None]

# Walks recurse, some with three frames to a level, and must stay within Python's limit.
DEEPEST = 256
_INDEXED = (dict, list, collections.deque)


class Leaf:
    """The base of tensors: a value whose identity a tree keeps, so that it can be tied."""

    __slots__ = ()


class Struct:
    """A base for classes whose attributes are all part of the tree."""

    def _shallow_copy(self) -> Self:
        """Several times faster than `copy.copy`."""
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate


class Unsized:
    """A base for what holds the place of a tensor that does not exist yet."""


def _attributes(value: Any) -> Items:
    items: Items = vars(value).items()
    return items


def _fields(value: Any) -> Items:
    if hasattr(value, "__dict__"):
        return _attributes(value)
    return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]


class _Readers(dict[type, Callable[[Any], Items] | None]):
    def __missing__(self, kind: type) -> Callable[[Any], Items] | None:
        reader: Callable[[Any], Items] | None = None
        if issubclass(kind, Struct):
            reader = _attributes
        elif issubclass(kind, dict):
            reader = kind.items
        elif issubclass(kind, tuple) and hasattr(kind, "_fields"):
            reader = lambda value: zip(value._fields, value, strict=True)  # noqa: E731
        elif issubclass(kind, list | tuple):
            reader = enumerate
        elif dataclasses.is_dataclass(kind):
            reader = _fields
        self[kind] = reader
        return reader


# For each class, the function that gives an instance's keys and children, or None for a leaf.
readers = _Readers()


def children(value: Any) -> dict[Any, Any]:
    reader = readers[type(value)]
    return dict(reader(value)) if reader else {}


def set_child(owner: Any, key: Any, child: Any) -> None:
    if isinstance(owner, _INDEXED):
        owner[key] = child
    elif isinstance(owner, type):
        setattr(owner, key, child)
    else:
        object.__setattr__(owner, key, child)


def like_tuple(original: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    result: tuple[Any, ...] = getattr(original, "_make", type(original))(items)
    return result


def shallow_copy(value: Any) -> Any:
    if isinstance(value, Struct):
        return value._shallow_copy()
    return value.copy() if type(value) in _INDEXED else copy.copy(value)


def with_children(container: Any, parts: dict[Any, Any]) -> Any:
    """Return a copy of a container, with other children under the same keys."""
    if isinstance(container, tuple):
        return like_tuple(container, parts.values())
    result = shallow_copy(container)
    for key, part in parts.items():
        set_child(result, key, part)
    return result


def deeper(depth: int) -> int:
    """Return the depth of a container's children, if a tree may go so deep."""
    if depth > DEEPEST:
        raise ArgumentError(
            f"These containers are nested more than {DEEPEST} deep.",
            hint="Keep the parts of a long chain in a list, not each inside the one before.",
        )
    return depth + 1


def transform(tree: Any, leaf: Callable[[Any], Any], done: dict[int, Any], depth: int = 0) -> Any:
    """Copy a tree, with `leaf(value)` in place of each value that is not a container.

    `done` maps the ids of tensors and mutable containers to their replacements. It keeps ties and
    cycles, and an entry made in advance replaces that object as a whole.
    """
    if id(tree) in done:
        return done[id(tree)]
    reader = readers[type(tree)]
    if reader is None:
        result = leaf(tree)
        if isinstance(tree, Leaf):
            done[id(tree)] = result
    elif isinstance(tree, tuple):
        result = like_tuple(tree, [transform(child, leaf, done, deeper(depth)) for child in tree])
    else:
        result = done[id(tree)] = shallow_copy(tree)
        depth = deeper(depth)
        for key, child in reader(tree):
            set_child(result, key, transform(child, leaf, done, depth))
    return result


def walk(tree: Any, wanted: type[Tree], readers: Readers = readers) -> dict[str, Tree]:
    """Return each object of a class in the tree, once, under the first path that reaches it."""
    found: dict[str, Tree] = {}
    _walk("", [("", tree)], wanted, readers, found, set(), 0)
    return found


# Walks are not recursive closures, whose cycles would keep tensors alive until a collection, as
# extra outputs of the next program.
def _walk(
    prefix: str,
    items: Items,
    wanted: type,
    readers: Readers,
    found: dict[str, Any],
    seen: set[int],
    depth: int,
) -> None:
    for key, value in items:
        reader, is_wanted = readers[type(value)], isinstance(value, wanted)
        if (reader or is_wanted) and id(value) not in seen:
            seen.add(id(value))
            path = joined(prefix, key)
            if is_wanted and found.setdefault(path, value) is not value:
                raise ArgumentError(f"Two different values of this tree have the path {path!r}.")
            if reader:
                _walk(path, reader(value), wanted, readers, found, seen, deeper(depth))


def joined(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)
