"""Trees: tensors nested in lists, tuples, dicts, named tuples, dataclasses and modules.

`flatten` is the one walk. Everything else is a loop over the lists that it returns.
"""

import collections
import copy
import dataclasses
import functools
import gc
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType
from typing import Any, NamedTuple, Self, TypeVar

from pullback._base.errors import ArgumentError

Tree = TypeVar("Tree")
Children = dict[Any, Any]
# Gives a new dict of a value's children by their keys, or None if the value is a leaf after all.
Reader = Callable[[Any], Children | None]

DEEPEST = 256
PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
MISSING: Any = type("Missing", (), {"__repr__": lambda _: "nothing"})()
_INDEXED = (dict, list, collections.deque)
_LARGE = 64


class Leaf:
    """The base of tensors: a value whose identity a tree keeps, so that it can be tied."""

    __slots__ = ()


class Struct:
    """A base for classes whose attributes are all part of the tree."""

    # The names of the attributes that its calls have filled: with values, and with parameters.
    _computed: tuple[str, ...] = ()
    _created: tuple[str, ...] = ()

    def _shallow_copy(self) -> Self:
        """Several times faster than `copy.copy`."""
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate


class Unsized:
    """A base for what holds the place of a tensor that does not exist yet."""


class Readers(dict[type, Reader | None]):
    """The reader of each class, or None for a leaf. `choose` is asked once for each."""

    def __init__(self, choose: Callable[[type], Reader | None]) -> None:
        self._choose = choose

    def __missing__(self, kind: type) -> Reader | None:
        reader = self[kind] = self._choose(kind)
        return reader


def _attributes(value: Any) -> Children:
    children: Children = value.__dict__.copy()
    return children


def _fields(value: Any) -> Children:
    if hasattr(value, "__dict__"):
        return _attributes(value)
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _reader_of(kind: type) -> Reader | None:
    if issubclass(kind, Struct):
        return _attributes
    if issubclass(kind, dict):
        return dict.copy if kind is dict else lambda value: dict(value.items())
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return lambda value: dict(zip(value._fields, value, strict=True))
    if issubclass(kind, list | tuple):
        return lambda value: dict(enumerate(value))
    return _fields if dataclasses.is_dataclass(kind) else None


readers = Readers(_reader_of)


def own_children(value: Any) -> Children:
    """Return the children, without the values that a module's calls have stored on it."""
    found = children(value)
    for name in (value._computed or ()) if isinstance(value, Struct) else ():
        found.pop(name, None)
    return found


own_readers = Readers(lambda kind: own_children if issubclass(kind, Struct) else readers[kind])


def stopping_at(is_leaf: Callable[[Any], bool], readers: Readers = readers) -> Readers:
    """Return readers that do not enter some containers."""

    def choose(kind: type) -> Reader | None:
        reader = readers[kind]
        return reader and (lambda value: None if is_leaf(value) else reader(value))

    return Readers(choose)


class Change(NamedTuple):
    """The container at position `owner` has another child. One that is absent is `MISSING`."""

    owner: int
    key: Any
    old: Any
    new: Any


class Flat:
    """A tree's values in depth-first order, from the root at position 0.

    `values`, `owners` and `keys` run in parallel. A tensor or a mutable container that is met
    again, through a tie or a cycle, is listed again but not entered. A tuple has no identity.
    """

    def __init__(self, readers: Readers, whole: bool, ties_in: Any) -> None:
        self.values: list[Any] = []
        self.owners: list[int] = []  # The position of each value's container. The root has -1.
        self.keys: list[Any] = []
        self.positions: dict[int, int] = {}  # Where each tensor and container is first, by its id.
        self.repeats: dict[int, int] = {}  # The first position of each value that is met again.
        self.contents: dict[int, Children] = {}  # What each container held, by its position.
        self.skipped: list[int] = []  # The large containers of plain values.
        self._readers, self._whole, self._ties_in = readers, whole, ties_in

    def _visit(self, owner: int, children: Children, depth: int, is_tied: bool) -> None:
        if depth > DEEPEST:
            raise ArgumentError(
                f"These containers are nested more than {DEEPEST} deep.",
                hint="Keep the parts of a long chain in a list, not each inside the one before.",
            )
        values, owners, keys, positions = self.values, self.owners, self.keys, self.positions
        readers, above = self._readers, len(positions)
        for key, value in children.items():
            values.append(value)
            owners.append(owner)
            keys.append(key)
            reader = readers[type(value)]
            if reader is None and not isinstance(value, Leaf):
                continue
            position = len(values) - 1
            first = (
                position if isinstance(value, tuple) else positions.setdefault(id(value), position)
            )
            if first != position:
                self.repeats[position] = first
            elif reader is None:
                pass
            elif not (self._whole or isinstance(value, Struct)) and is_large_and_plain(value):
                self.skipped.append(position)
            elif (inner := reader(value)) is not None:
                self.contents[position] = inner
                self._visit(position, inner, depth + 1, is_tied or isinstance(value, self._ties_in))
            while not is_tied and owner >= 0 and len(positions) > above:
                positions.popitem()

    def leaves(self) -> list[int]:
        """Return the positions of the values that are neither entered nor met again."""
        contents, repeats = self.contents, self.repeats
        return [n for n in range(len(self.values)) if n not in contents and n not in repeats]

    def path(self, position: int) -> str:
        """Return a path such as "blocks.0.weight"."""
        owner = self.owners[position]
        return f"{self._prefixes[owner]}{self.keys[position]}" if position else ""

    @functools.cached_property
    def _prefixes(self) -> dict[int, str]:
        prefixes, owners, keys = {0: ""}, self.owners, self.keys
        for n in self.contents:
            if n:
                path = f"{prefixes[owners[n]]}{keys[n]}"
                prefixes[n] = path and f"{path}."  # As in `joined`, a first key "" adds nothing.
        return prefixes

    def by_path(self, positions: Iterable[int]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        prefixes, owners, keys, values = self._prefixes, self.owners, self.keys, self.values
        for n in positions:
            path = f"{prefixes[owners[n]]}{keys[n]}" if n else ""
            if found.setdefault(path, values[n]) is not values[n]:
                raise ArgumentError(f"Two different values of this tree have the path {path!r}.")
        return found

    def inside(self, kind: Any) -> list[bool]:
        """Return for each position whether a container of a class is above it."""
        values, owners, holds = self.values, self.owners, {-1: False}
        for n in self.contents:
            holds[n] = holds[owners[n]] or isinstance(values[n], kind)
        return [holds[owner] for owner in owners]

    def unflatten(self, new: Mapping[int, Any]) -> Any:
        """Return a copy of the tree, with its ties and cycles, and `new` values by position."""
        return self.copies(new).get(0, self.values[0])

    def copies(self, new: Mapping[int, Any], only: Iterable[int] | None = None) -> dict[int, Any]:
        """Do `unflatten`, and return by position all that the copy does not share with the tree.

        With `only`, it shares every container but those.
        """
        values, owners, keys = self.values, self.owners, self.keys
        made = {
            n: dict(self.contents[n]) if isinstance(values[n], tuple) else shallow_copy(values[n])
            for n in (self.contents if only is None else only)
            if n not in new
        }
        copied = set(made)
        made.update(new)
        for n, first in self.repeats.items():
            if first in made:
                made.setdefault(n, made[first])
        for n in sorted(made, reverse=True):  # A tuple is made after all that it holds.
            if isinstance(values[n], tuple) and n in copied:
                made[n] = like_tuple(values[n], made[n].values())
            if owners[n] in copied:
                set_child(made[owners[n]], keys[n], made[n])
        return made

    def changed(self) -> dict[int, Children]:
        """Return what each container holds now, if that is not what it held when flattened."""
        found = {}
        for n, before in self.contents.items():
            reader = self._readers[type(self.values[n])]
            assert reader
            if not is_same(before, after := reader(self.values[n]) or {}):
                found[n] = after
        return found

    def diff(self) -> list[Change]:
        """Return what has been assigned, added and deleted since the tree was flattened."""
        return [
            Change(n, key, old, new)
            for n, after in self.changed().items()
            for key in self.contents[n] | after
            if not _is_equal(
                old := self.contents[n].get(key, MISSING), new := after.get(key, MISSING)
            )
        ]


def flatten(
    tree: Any, readers: Readers = readers, *, whole: bool = False, ties_in: Any = object
) -> Flat:
    """Walk a tree. Unless `whole`, a large container of plain values is a leaf, and is not copied.

    Outside the containers of class `ties_in`, only a cycle counts as meeting a value again.
    """
    flat = Flat(readers, whole, ties_in)
    flat._visit(-1, {"": tree}, -1, False)
    return flat


def is_large_and_plain(value: Any) -> bool:
    """Whether this is a list, tuple or dict, such as a vocabulary, in which no tensor can be."""
    if not isinstance(value, (dict, list, tuple)) or len(value) < _LARGE:
        return False
    if not gc.is_tracked(value):  # Python tracks whatever holds an object with attributes.
        return True
    items = value.values() if isinstance(value, dict) else value
    return PLAIN.issuperset(map(type, items)) or (
        {tuple, list}.issuperset(map(type, items))
        and PLAIN.issuperset(map(type, itertools.chain.from_iterable(items)))
    )


def is_same(before: Children, after: Children) -> bool:
    """Whether the same objects are under the same keys. `==` would read tensors."""
    return (
        len(before) == len(after)
        and all(map(operator.is_, before.values(), after.values()))
        and (
            all(map(operator.is_, before, after))
            or list(map(hash, before)) == list(map(hash, after))
        )
    )


def _is_equal(old: Any, new: Any) -> bool:
    if type(old) is tuple and type(new) is tuple:
        return len(old) == len(new) and all(map(_is_equal, old, new))
    return old is new or (type(old) is type(new) and type(old) in PLAIN and repr(old) == repr(new))


def update(container: Any, before: Children, after: Children) -> None:
    """Change a container in the way that one with the children `before` became one with `after`."""
    if isinstance(container, list | collections.deque):
        container.clear()
        container.extend(after.values())
        return
    for key in before | after:
        if (child := after.get(key, MISSING)) is not before.get(key, MISSING):
            set_child(container, key, child)


def children(value: Any) -> Children:
    reader = readers[type(value)]
    return (reader and reader(value)) or {}


def set_child(owner: Any, key: Any, child: Any) -> None:
    """Set a child, or with `MISSING` delete it. A function's children are its cells and globals."""
    if isinstance(owner, FunctionType):
        cells = dict(zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True))
        owner, key = (cells[key], "cell_contents") if key in cells else (owner.__globals__, key)
    if not isinstance(owner, _INDEXED):
        base: Any = type if isinstance(owner, type) else object  # Past a class's own checks.
        if child is MISSING:
            base.__delattr__(owner, key)
        else:
            base.__setattr__(owner, key, child)
    elif child is MISSING:
        del owner[key]
    else:
        owner[key] = child


def like_tuple(original: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    result: tuple[Any, ...] = getattr(original, "_make", type(original))(items)
    return result


def shallow_copy(value: Any) -> Any:
    if isinstance(value, Struct):
        return value._shallow_copy()
    return value.copy() if type(value) in _INDEXED else copy.copy(value)


def with_children(container: Any, parts: Children) -> Any:
    """Return a copy of a container, with other children under the same keys."""
    if isinstance(container, tuple):
        return like_tuple(container, parts.values())
    result = shallow_copy(container)
    for key, part in parts.items():
        set_child(result, key, part)
    return result


def deeper(depth: int) -> int:
    if depth > DEEPEST:
        raise ArgumentError(f"These containers are nested more than {DEEPEST} deep.")
    return depth + 1


def transform(tree: Any, leaf: Callable[[Any], Any], done: Mapping[int, Any] = {}) -> Any:
    """Copy a tree, with `leaf(value)` in place of each value that is not a container.

    An object whose id is in `done` is replaced as a whole, by what that holds for it.
    """
    flat = flatten(tree, stopping_at(lambda x: id(x) in done) if done else readers, whole=True)
    leaves = {n: flat.values[n] for n in flat.leaves()}
    return flat.unflatten({n: done[id(x)] if id(x) in done else leaf(x) for n, x in leaves.items()})


def replaced(tree: Any, new: Mapping[int, Any]) -> Any:
    """Copy a tree, with other objects in the place of some, which are given by their ids."""
    flat = flatten(tree)
    return flat.unflatten({n: new[id(x)] for n, x in enumerate(flat.values) if id(x) in new})


def walk(tree: Any, wanted: type[Tree], readers: Readers = readers) -> dict[str, Tree]:
    """Return each object of a class in the tree, once, under the first path that reaches it."""
    flat, first = flatten(tree, readers), dict[int, int]()
    for n, value in enumerate(flat.values):
        if isinstance(value, wanted):
            first.setdefault(id(value), n)
    return flat.by_path(first.values())


def joined(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)
