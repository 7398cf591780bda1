"""The state of the counter-based random generator."""

import contextlib
import secrets

from pullback._base.system import processes
from pullback._base.thread_state import ThreadState, guard
from pullback._base.trees import Struct
from pullback._graph import ops
from pullback._graph.types import uint64
from pullback._tensor.applying import apply, assign
from pullback._tensor.creation import asarray, constant
from pullback._tensor.tensor import Tensor


class Generator(Struct):
    """A key, and a count of the draws made with it. Each draw's key is a function of the two."""

    stream: Tensor | None = None  # With several processes, it sets each one's draws apart.

    def __init__(self, key: int | Tensor) -> None:
        self.key = key if isinstance(key, Tensor) else asarray(key % 2**64, dtype=uint64)
        self.draws = asarray(0, dtype=uint64)

    def restart(self, key: int) -> None:
        fresh = Generator(key)
        assign(self.key, fresh.key)
        assign(self.draws, fresh.draws)

    def next_key(self) -> Tensor:
        key = self.key if self.stream is None else self.key ^ self.stream
        key = apply(ops.threefry, key, self.draws)
        self.draws += constant(1, uint64)
        return key

    def of_member(self, number: Tensor) -> "Generator":
        """Return the generator of one member of a batch. This one is left as it is."""
        key = self.key if self.stream is None else self.key ^ self.stream
        return Generator(apply(ops.threefry, apply(ops.threefry, key, self.draws), number))


class _CurrentGenerator(ThreadState):
    generator = Generator(secrets.randbits(64))


current = _CurrentGenerator()
guard(current, "generator")
chosen_seed: int | None = None  # The last that the program has given.


def seed(key: int) -> None:
    global chosen_seed
    if current.generator is _CurrentGenerator.generator:
        chosen_seed = key
    current.generator.restart(key)


def _part_from_parent() -> None:
    """Unless the program chose a seed, each forked process draws numbers of its own."""
    if chosen_seed is None:
        _CurrentGenerator.generator.key._node = Generator(secrets.randbits(64)).key._node


processes.at_fork(after_in_child=_part_from_parent)


def keyed(key: int | Tensor) -> contextlib.AbstractContextManager[None]:
    """Inside this block, this thread draws from a generator of its own."""
    return current.changed(generator=Generator(key))
