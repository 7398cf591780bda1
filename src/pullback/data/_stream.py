"""Reading a stream, one batch's items at a time."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from pullback._base.shared_generators import States, preserved
from pullback._runtime.context import eager
from pullback._tensor import generator
from pullback.data import _randomness
from pullback.data._errors import DataError


class StreamPass:
    """One epoch's pass over an iterable.

    The iterable has generators of its own, seeded once, so it may also seed them itself. The
    latest chunks are kept: workers read ahead, and a one-shot iterator cannot give them again.
    """

    def __init__(self, items: Iterable[Any], key: int, size: int, kept: int, skipped: int) -> None:
        self.key = key
        lazy = itertools.chain.from_iterable([items])  # Puts off the call of `__iter__`.
        self._items = itertools.islice(lazy, skipped, None)
        self._size, self._count = size, 0
        self._latest: collections.deque[list[Any]] = collections.deque(maxlen=kept)
        self._own = generator.Generator(key)
        # An iterator is read once, in this process, so what it holds cannot repeat a draw.
        generators = _randomness.generators_of({"stream": items}, in_iterators=False)
        self._shared = list(generators.values())
        with preserved(self._shared):
            _randomness.seed_all(generators, key)
            self._states = States(self._shared)

    def chunks(self, start: int) -> Iterator[tuple[int, list[Any]]]:
        """Yield the number and the items of each batch from `start` on."""
        if start < self._count - len(self._latest):
            raise DataError(
                f"A one-shot iterator that is at batch {self._count} cannot go back to {start}."
            )
        for number in itertools.count(start):
            while self._count <= number:
                if not (chunk := self._read()):
                    return
                self._latest.append(chunk)
                self._count += 1
            yield number, self._latest[number - self._count]

    @property
    def is_empty(self) -> bool:
        return self._count == 0

    def _read(self) -> list[Any]:
        with preserved(self._shared), eager(), generator.current.changed(generator=self._own):
            self._states.restore()
            try:
                return list(itertools.islice(self._items, self._size))
            finally:
                self._states = States(self._shared)
