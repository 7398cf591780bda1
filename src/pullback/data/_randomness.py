"""Making what a sample draws a function of the seed, the epoch and its index."""

import contextlib
import hashlib
import random
from collections.abc import Iterator

from pullback._base.shared_generators import SharedGenerator, States
from pullback._base.thread_state import ThreadState
from pullback._tensor import generator


def key_of(*parts: object) -> int:
    """Return 64 bits that are unrelated to those of any other parts."""
    return int.from_bytes(
        hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).digest()
    )


def seed_all(shared: list[SharedGenerator], key: int) -> None:
    # They use one algorithm, so with one key they would all draw the same numbers.
    for number, each in enumerate(shared):
        each.seed(key_of(key, number))


def has_drawn(shared: list[SharedGenerator], key: int) -> bool:
    """Say whether any of the generators has moved on since `seed_all(shared, key)`."""
    states = States(shared)
    seed_all(shared, key)
    return states.have_moved()


class _Sample(ThreadState):
    key: int | None = None


_sample = _Sample()


@contextlib.contextmanager
def keyed(key: int, shared: list[SharedGenerator]) -> Iterator[None]:
    """Inside this block, this thread's generators and those in `shared` follow from `key`."""
    seed_all(shared, key)
    with _sample.changed(key=key), generator.keyed(key):
        yield


def transform_generator() -> random.Random:
    """Return a generator for one transform: from the sample's key, or else from `pb.random`."""
    if _sample.key is None:
        return random.Random(int(generator.current.generator.next_key()))
    _sample.key = key_of(_sample.key, "transform")
    return random.Random(_sample.key)
