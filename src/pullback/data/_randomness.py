"""Making what a sample draws a function of the seed, the epoch and its index."""

import contextlib
import hashlib
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pullback._tensor import generator


def key_of(*parts: object) -> int:
    """Return 64 bits that are unrelated to those of any other parts."""
    return int.from_bytes(
        hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).digest()
    )


class SharedGenerator(NamedTuple):
    """A generator that all threads of a process have in common."""

    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


def _numpy_state() -> Any:
    return np.random.get_state(legacy=False)


def _seed_numpy(key: int) -> None:
    # One number would be cut to 32 bits, which repeat within an epoch of 100,000 samples.
    np.random.seed(divmod(key, 2**32))


def shared_generators() -> list[SharedGenerator]:
    found = [
        SharedGenerator(random.seed, random.getstate, random.setstate),
        SharedGenerator(_seed_numpy, _numpy_state, np.random.set_state),
    ]
    # A PyTorch data set draws from this one, and forked workers would repeat each other's draws.
    if theirs := getattr(sys.modules.get("torch"), "default_generator", None):
        found.append(SharedGenerator(theirs.manual_seed, theirs.get_state, theirs.set_state))
    return found


def seed_all(shared: list[SharedGenerator], key: int) -> None:
    # They use one algorithm, so with one key they would all draw the same numbers.
    for number, each in enumerate(shared):
        each.seed(key_of(key, number))


@contextlib.contextmanager
def preserved(shared: list[SharedGenerator]) -> Iterator[None]:
    states = [each.get_state() for each in shared]
    try:
        yield
    finally:
        for each, state in zip(shared, states, strict=True):
            each.set_state(state)


def has_drawn(shared: list[SharedGenerator], key: int) -> bool:
    """Say whether any of the generators has moved on since `seed_all(shared, key)`."""
    states = [each.get_state() for each in shared]
    seed_all(shared, key)
    return not all(
        _equal(state, each.get_state()) for each, state in zip(shared, states, strict=True)
    )


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return all(_equal(first[name], second[name]) for name in first)
    return first == second if isinstance(first, tuple) else np.array_equal(first, second)


class _Sample(threading.local):
    key: int | None = None


_sample = _Sample()


@contextlib.contextmanager
def keyed(key: int, shared: list[SharedGenerator]) -> Iterator[None]:
    """Inside this block, this thread's generators and those in `shared` follow from `key`."""
    seed_all(shared, key)
    previous, _sample.key = _sample.key, key
    try:
        with generator.keyed(key):
            yield
    finally:
        _sample.key = previous


def transform_generator() -> random.Random:
    """Return a generator for one transform: from the sample's key, or else from `pb.random`."""
    if _sample.key is None:
        return random.Random(int(generator.current.generator.next_key()))
    _sample.key = key_of(_sample.key, "transform")
    return random.Random(_sample.key)
