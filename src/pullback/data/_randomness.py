"""Making what a sample draws a function of the seed, the epoch and its index."""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any

from pullback._base.shared_generators import SharedGenerator, States, shared_generators
from pullback._base.thread_state import ThreadState
from pullback._tensor import generator
from pullback.data._held_generators import held_generators

Generators = dict[str, SharedGenerator]


def key_of(*parts: object) -> int:
    """Return 64 bits that are unrelated to those of any other parts."""
    return int.from_bytes(
        hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).digest()
    )


def generators_of(roots: dict[str, Any], in_iterators: bool = True) -> Generators:
    """Return the global generators, and those that `roots` hold."""
    shared = {str(n): each for n, each in enumerate(shared_generators())}
    return shared | held_generators(roots, in_iterators)


def seed_all(generators: Generators, key: int) -> None:
    # Several use one algorithm, so with one key they would all draw the same numbers.
    for name, each in generators.items():
        each.seed(key_of(key, name))


def has_drawn(generators: Generators, key: int) -> bool:
    """Say whether any of them has moved on since `seed_all(generators, key)`."""
    states = States(list(generators.values()))
    seed_all(generators, key)
    return states.have_moved()


class _Sample(ThreadState):
    key: int | None = None


_sample = _Sample()


@contextlib.contextmanager
def keyed(key: int, generators: Generators) -> Iterator[None]:
    """Inside this block, this thread's own generators and the given ones follow from `key`."""
    seed_all(generators, key)
    with _sample.changed(key=key), generator.keyed(key):
        yield


def transforms_keyed(key: int) -> contextlib.AbstractContextManager[None]:
    return _sample.changed(key=key)


def transform_generator() -> random.Random:
    """Return a generator for one transform: from the sample's key, or else from `pb.random`."""
    if _sample.key is None:
        return random.Random(int(generator.current.generator.next_key()))
    _sample.key = key_of(_sample.key, "transform")
    return random.Random(_sample.key)
