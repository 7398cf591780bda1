"""Keeping a spawned worker's own hashes of text out of the batches.

Python salts those hashes in each process, and a new interpreter cannot be given another's salt. So
a set that a data set holds brings its order along, and the user's code may not ask for such a hash.
"""

import builtins
import datetime
import enum
import functools
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

from pullback.data._errors import DataError

_SALTED = (str, bytes, enum.Enum, PurePath, datetime.date, datetime.time)
_hash = builtins.hash


@functools.cache
def workers_seed() -> str:
    """It is the same for all workers, even if a script sets the variable after some began."""
    seed = os.environ.get("PYTHONHASHSEED", "")
    return seed if seed.isdecimal() else "0"


def salt() -> int:
    """Two processes that have the same one hash text alike."""
    return _hash("pullback")


class _InOrder:
    """A set that gives its first items in the order in which they came, and then any new ones."""

    def __init__(self, items: Iterable[Any] = ()) -> None:
        self._order = dict.fromkeys(items)

    def __iter__(self: Any) -> Iterator[Any]:
        yield from filter(self.__contains__, self._order)
        base: Any = set if isinstance(self, set) else frozenset
        yield from (x for x in base.__iter__(self) if x not in self._order)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self),)


class OrderedSet(_InOrder, set[Any]):
    def __init__(self, items: Iterable[Any] = ()) -> None:
        super().__init__(items)
        self.update(self._order)


class OrderedFrozenset(_InOrder, frozenset[Any]):
    pass


def in_order(items: set[Any] | frozenset[Any]) -> Any:
    """Return an equal set that keeps this one's order in any process, or None if none is needed."""
    if len(items) < 2 or not any(issubclass(x, (*_SALTED, tuple)) for x in set(map(type, items))):
        return None
    return (OrderedSet if isinstance(items, set) else OrderedFrozenset)(list(items))


def _is_salted(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return any(map(_is_salted, value))
    return isinstance(value, _SALTED) and not isinstance(value, int)


def checked_hash(value: Any) -> int:
    """Python's `hash`, as the user's code has it in a worker."""
    if builtins.hash is not _hash and _is_salted(value):
        raise DataError(
            f"hash({value!r:.40}) would be another number in a worker than in the training "
            "process. It also changes with each run of your program.",
            hint="Use a hash that is the same everywhere, such as zlib.crc32(text.encode()).",
        )
    return _hash(value)


def watch_hash(theirs: int, is_users_code: Any) -> None:
    """Check the user's calls of `hash`, unless the training process has the same `salt`."""

    def hash(value: Any, /) -> int:
        frame: Any = sys._getframe(1)
        if not is_users_code(frame.f_globals):
            return _hash(value)
        while frame and frame.f_code.co_name != "__hash__":  # That is for a dict or a set.
            frame = frame.f_back
        return _hash(value) if frame else checked_hash(value)

    hash.__module__, hash.__qualname__ = "builtins", "hash"
    builtins.hash = _hash if theirs == salt() else hash
