"""Trees: tensors nested in lists, tuples, dicts, named tuples, dataclasses and modules.

`flatten` is the one walk. Everything else is a loop over the lists that it returns.
"""

import collections
import contextlib
import copy
import dataclasses
import functools
import gc
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from pullback._base.errors import ArgumentError

Tree = TypeVar("Tree")
Children = dict[Any, Any]
# Gives a new dict of a value's children by their keys, or None if the value is a leaf after all.
Reader = Callable[[Any], Children | None]
Whole = bool | Callable[["Flat", int], bool]

DEEPEST = 256
PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
MISSING: Any = type("Missing", (), {"__repr__": lambda _: "nothing"})()
_INDEXED = (dict, list, collections.deque)
_BUILT_IN = (dict, list, tuple)
_LARGE = 64
_word_lists: dict[int, list[str]] = {}  # Copies of the last few, by their ids.


class Leaf:
    """The base of tensors: a value whose identity a tree keeps, so that it can be tied."""

    __slots__ = ()


class Struct:
    """A base for classes whose attributes are all part of the tree."""

    # The names of the attributes that its calls have filled: with values, and with parameters.
    _computed: tuple[str, ...] = ()
    _created: tuple[str, ...] = ()

    def _sparse_tables(self) -> tuple[str, ...]:
        """The names of the tables whose gradients are to be sparse."""
        return ()

    def _shallow_copy(self) -> Self:
        """Several times faster than `copy.copy`."""
        duplicate = object.__new__(type(self))
        duplicate.__dict__.update(self.__dict__)
        return duplicate


class Unsized:
    """A base for what holds the place of a tensor that does not exist yet."""


class Readers(dict[type, Reader | None]):
    """The reader of each class, or None for a leaf. `choose` is asked once for each."""

    _every: ClassVar[weakref.WeakValueDictionary[int, "Readers"]] = weakref.WeakValueDictionary()

    def __init__(self, choose: Callable[[type], Reader | None]) -> None:
        self._choose = choose
        Readers._every[id(self)] = self

    @staticmethod
    def forget(kind: type) -> None:
        """Have every table choose again, for a class that has changed."""
        for table in list(Readers._every.values()):
            table.pop(kind, None)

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
    return _own_attributes(value) if isinstance(value, Struct) else children(value)


def _own_attributes(struct: Struct) -> Children:
    found = struct.__dict__.copy()
    for name in struct._computed or ():
        found.pop(name, None)
    return found


own_readers = Readers(lambda kind: _own_attributes if issubclass(kind, Struct) else readers[kind])


# These leave each module, or other struct, in one piece.
shallow_readers = Readers(lambda kind: None if issubclass(kind, Struct) else readers[kind])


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

    def __init__(
        self, tree: Any, readers: Readers, whole: Whole, ties_in: Any, deepest: float, levels: float
    ) -> None:
        self.values: list[Any] = []
        self.owners: list[int] = []  # The position of each value's container. The root has -1.
        self.keys: list[Any] = []
        self.positions: dict[int, int] = {}  # Where each tensor and container is first, by its id.
        self.repeats: dict[int, int] = {}  # The first position of each value that is met again.
        self.contents: dict[int, Children] = {}  # What each container held, by its position.
        self.inner_first: list[int] = []  # The containers, each after those within it.
        self.skipped: list[int] = []  # The large containers in which no tensor can be.
        self._readers = readers

        values, owners, keys, positions = self.values, self.owners, self.keys, self.positions
        stack: list[Any] = [(-1, iter([("", tree)]), False, 0)]
        while stack:
            owner, items, is_tied, known = stack[-1]
            for key, value in items:
                values.append(value)
                owners.append(owner)
                keys.append(key)
                reader = readers[type(value)]
                if reader is None and not isinstance(value, Leaf):
                    continue
                while not is_tied and len(positions) > known:
                    positions.popitem()
                n = len(values) - 1
                if not isinstance(value, tuple) and positions.setdefault(id(value), n) != n:
                    self.repeats[n] = positions[id(value)]
                elif reader is None or len(stack) > levels:
                    pass
                elif whole is not True and _is_skipped(value) and not (whole and whole(self, n)):
                    self.skipped.append(n)
                elif (inner := reader(value)) is not None:
                    if len(stack) > deepest + 1:
                        raise ArgumentError(
                            f"These containers are nested more than {deepest} deep.",
                            hint="Keep the parts of a long chain in a list, not each inside the "
                            "one before.",
                        )
                    self.contents[n] = inner
                    ties = is_tied or isinstance(value, ties_in)
                    stack.append((n, iter(inner.items()), ties, len(positions)))
                    break
            else:
                self.inner_first.append(stack.pop()[0])
        self.inner_first.pop()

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

    def above(self, position: int) -> Iterator[tuple[Any, Any]]:
        """Yield the containers around a position, from the inside out, each with the key in it."""
        while position:
            yield self.values[self.owners[position]], self.keys[position]
            position = self.owners[position]

    def is_in_struct(self, position: int) -> bool:
        return any(isinstance(owner, Struct) for owner, _ in self.above(position))

    def holders(self, positions: Iterable[int]) -> set[int]:
        """Return the containers from which some positions are reached, by any path."""
        found, waiting, again = set(), list(positions), collections.defaultdict(list)
        for n, first in self.repeats.items():
            again[first].append(n)
        while waiting:
            n = waiting.pop()
            waiting += again.pop(n, ())
            if n and self.owners[n] not in found:
                found.add(self.owners[n])
                waiting.append(self.owners[n])
        return found

    def unflatten(self, new: Mapping[int, Any]) -> Any:
        """Return a copy of the tree, with its ties and cycles, and `new` values by position."""
        return self.copies(new).get(0, self.values[0])

    def copies(self, new: Mapping[int, Any], only: Iterable[int] | None = None) -> dict[int, Any]:
        """Do `unflatten`, and return by position all that the copy does not share with the tree.

        With `only`, it shares every container but those.
        """
        values, owners, keys = self.values, self.owners, self.keys
        copied = set(self.contents if only is None else only).difference(new)
        tuples = {n: dict(self.contents[n]) for n in copied if isinstance(values[n], tuple)}
        made = {n: shallow_copy(values[n]) for n in copied if n not in tuples}
        # Where the children of each copy go. Writing there also passes a class's own checks.
        targets = {n: x.__dict__ if isinstance(x, Struct) else x for n, x in made.items()} | tuples
        made.update(new)
        for n, first in self.repeats.items():
            if first in made:
                made.setdefault(n, made[first])
        for n in itertools.chain(list(made), sorted(tuples, reverse=True)):
            if n in tuples:
                made[n] = like_tuple(values[n], tuples[n].values())
            if type(target := targets.get(owners[n])) is dict:
                target[keys[n]] = made[n]
            elif target is not None:
                set_child(target, keys[n], made[n])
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
    tree: Any,
    readers: Readers = readers,
    *,
    whole: Whole = False,
    ties_in: Any = object,
    deepest: float = DEEPEST,
    levels: float = math.inf,
) -> Flat:
    """Walk a tree. Unless `whole`, a large container that can hold no tensor is a leaf.

    `whole(flat, position)` may decide that for each one. So is one more than `levels` deep.
    Outside the containers of class `ties_in`, only a cycle counts as meeting a value again.
    """
    return Flat(tree, readers, whole, ties_in, deepest, levels)


def outside_structs(flat: Flat, position: int) -> bool:
    """For `whole`. The numbers and arrays of a module are its settings, and others are data."""
    return not flat.is_in_struct(position)


def _is_skipped(value: Any) -> bool:
    # Python tracks whatever holds an object with attributes. It may not track one of arrays.
    return (
        isinstance(value, _BUILT_IN)
        and len(value) >= _LARGE
        and (not gc.is_tracked(value) or is_large_and_plain(value))
    )


def is_large_and_plain(value: Any) -> bool:
    """Whether this is a large list, tuple or dict of plain values or of rows of them."""
    if not isinstance(value, _BUILT_IN) or len(value) < _LARGE:
        return False
    if type(value) is list and type(value[0]) is str and _is_words(value):
        return True
    items = value.values() if isinstance(value, dict) else value
    return PLAIN.issuperset(map(type, items)) or (
        {tuple, list}.issuperset(map(type, items))
        and PLAIN.issuperset(map(type, itertools.chain.from_iterable(items)))
    )


def _is_words(items: list[Any]) -> bool:
    """Comparing with a copy takes a twentieth of the time of a pass over the types."""
    with contextlib.suppress(ValueError):  # An array has taken a word's place.
        if _word_lists.get(id(items)) == items:
            return True
    if not {str}.issuperset(map(type, items)):
        return False
    if len(_word_lists) >= 16:
        _word_lists.clear()
    _word_lists[id(items)] = items.copy()
    return True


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
    if isinstance(container, dict) and container.keys() == after.keys():
        for key in () if all(map(operator.is_, container, after)) else after:  # Their order.
            container[key] = container.pop(key)


def children(value: Any) -> Children:
    reader = readers[type(value)]
    return (reader and reader(value)) or {}


def get_child(owner: Any, key: Any) -> Any:
    """Return what `set_child` would replace."""
    owner, key = _holder(owner, key)
    try:
        return owner[key] if isinstance(owner, _INDEXED) else getattr(owner, key)
    except (AttributeError, LookupError, ValueError):
        return MISSING


def _holder(owner: Any, key: Any) -> tuple[Any, Any]:
    if not isinstance(owner, FunctionType):
        return owner, key
    cells = dict(zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True))
    return (cells[key], "cell_contents") if key in cells else (owner.__globals__, key)


def set_child(owner: Any, key: Any, child: Any) -> None:
    """Set a child, or with `MISSING` delete it. A function's children are its cells and globals."""
    owner, key = _holder(owner, key)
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


def transform(tree: Any, leaf: Callable[[Any], Any]) -> Any:
    """Copy a tree, with `leaf(value)` in place of each value that is not a container."""
    flat = flatten(tree, whole=True)
    return flat.unflatten({n: leaf(flat.values[n]) for n in flat.leaves()})


def replaced(tree: Any, new: Mapping[int, Any]) -> Any:
    """Copy a tree, with other objects in the place of some, which are given by their ids."""
    flat = flatten(tree)
    return flat.unflatten({n: new[id(x)] for n, x in enumerate(flat.values) if id(x) in new})


def replace_in(tree: Any, new: Mapping[int, Any]) -> Any:
    """Like `replaced`, but in place. Only tuples are copied, and the tree is returned."""
    flat = flatten(tree, stopping_at(lambda value: id(value) in new))
    values, owners = flat.values, flat.owners
    found = {n: new[id(x)] for n, x in enumerate(values) if id(x) in new}
    made = flat.copies(found, [n for n in flat.holders(found) if isinstance(values[n], tuple)])
    for n, value in made.items():
        if n and owners[n] not in made:
            set_child(values[owners[n]], flat.keys[n], value)
    return made.get(0, tree)


def walk(tree: Any, wanted: type[Tree], readers: Readers = readers) -> dict[str, Tree]:
    """Return each object of a class in the tree, once, under the first path that reaches it."""
    flat, first = flatten(tree, readers), dict[int, int]()
    for n, value in enumerate(flat.values):
        if isinstance(value, wanted):
            first.setdefault(id(value), n)
    return flat.by_path(first.values())


def joined(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)
