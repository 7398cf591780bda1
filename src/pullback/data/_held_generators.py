"""Finding the random generators that a data set, a transform or their code keeps for itself."""

import dataclasses
import functools
import random
import sys
from typing import Any

import numpy as np

from pullback._base.shared_generators import SharedGenerator
from pullback.data._reachable import is_builtin_iterator, reachable

_CHILDREN, _MOST_CHILDREN = "n_children_spawned", 2**32 - 2**24  # The count has 32 bits.


def held_generators(roots: dict[str, Any], in_iterators: bool) -> dict[str, SharedGenerator]:
    """Return those within reach of `roots`, each under the shortest path to it."""

    def is_leaf(value: Any) -> Any:
        return _seedable(value) or (not in_iterators and is_builtin_iterator(type(value)))

    objects = reachable(roots, is_leaf)
    return {path: found for path, value in objects if (found := _seedable(value))}


def _seedable(value: Any) -> SharedGenerator | None:
    return as_generator(value) or _as_spawner(value)


def as_generator(value: Any) -> SharedGenerator | None:
    kind = type(value)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return SharedGenerator(value.seed, value.getstate, value.setstate)
    if issubclass(kind, getattr(sys.modules.get("torch"), "Generator", ())):
        return SharedGenerator(value.manual_seed, value.get_state, value.set_state)
    if issubclass(kind, np.random.RandomState):
        bits = type(value._bit_generator)

        def seed(key: int) -> None:
            if bits is np.random.MT19937:  # The only kind that has this quicker way.
                value.seed(divmod(key, 2**32))
            else:
                value.set_state(bits(key).state)

        return SharedGenerator(seed, functools.partial(value.get_state, False), value.set_state)
    if issubclass(kind, np.random.Generator | np.random.BitGenerator):
        own = getattr(value, "bit_generator", value)
        return SharedGenerator(
            lambda key: _set_state(own, _state_of(type(own)(key))),
            functools.partial(_state_of, own),
            functools.partial(_set_state, own),
        )
    return None


@dataclasses.dataclass
class _Spawner:
    """`spawn` draws no bits. It counts the children of a seed sequence, which is state too."""

    sequence: Any = dataclasses.field(compare=False)
    entropy: str
    children: int


def _state_of(bits: Any) -> dict[str, Any]:
    sequence = bits.seed_seq
    entropy, children = getattr(sequence, "entropy", None), getattr(sequence, _CHILDREN, 0)
    return {"bits": bits.state, "spawner": _Spawner(sequence, str(entropy), children)}


def _set_state(bits: Any, state: dict[str, Any]) -> None:
    spawner = state["spawner"]
    _set_children(spawner.sequence, spawner.children)
    bits.__setstate__((state["bits"], spawner.sequence))


def _set_children(sequence: Any, count: int) -> None:
    if getattr(sequence, _CHILDREN, count) != count:  # Only its constructor can set that.
        sequence.__init__(**sequence.state | {_CHILDREN: count})


def _as_spawner(value: Any) -> SharedGenerator | None:
    """A seed sequence keeps its entropy, from which a data set may want the same numbers."""
    if type(value) is not np.random.SeedSequence:
        return None
    set_state = functools.partial(_set_children, value)
    return SharedGenerator(
        lambda key: set_state(key % _MOST_CHILDREN), lambda: value.n_children_spawned, set_state
    )
