"""The global random generators of Python and of other libraries, which all threads share."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np


class SharedGenerator(NamedTuple):
    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


def _numpy_state() -> Any:
    return np.random.get_state(legacy=False)


def _seed_numpy(key: int) -> None:
    # One number would be cut to 32 bits, which repeat within an epoch of 100,000 samples.
    np.random.seed(divmod(key, 2**32))


PYTHON = SharedGenerator(random.seed, random.getstate, random.setstate)
NUMPY = SharedGenerator(_seed_numpy, _numpy_state, np.random.set_state)


def shared_generators() -> list[SharedGenerator]:
    # A PyTorch data set draws from its own, and forked workers would repeat each other's draws.
    if theirs := getattr(sys.modules.get("torch"), "default_generator", None):
        return [
            PYTHON,
            NUMPY,
            SharedGenerator(theirs.manual_seed, theirs.get_state, theirs.set_state),
        ]
    return [PYTHON, NUMPY]


class States:
    """Where some generators stand at one moment."""

    def __init__(self, shared: Sequence[SharedGenerator] | None = None) -> None:
        shared = shared_generators() if shared is None else shared
        self._states = [(each, each.get_state()) for each in shared]

    def restore(self) -> None:
        for each, state in self._states:
            each.set_state(state)

    def have_moved(self) -> bool:
        return not all(_equal(state, each.get_state()) for each, state in self._states)


@contextlib.contextmanager
def preserved(shared: Sequence[SharedGenerator]) -> Iterator[None]:
    states = States(shared)
    try:
        yield
    finally:
        states.restore()


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_equal(first[k], second[k]) for k in first)
    return first == second if isinstance(first, tuple) else np.array_equal(first, second)
