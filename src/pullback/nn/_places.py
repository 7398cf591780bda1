"""Every path through a model. Unlike `leaves`, a tied tensor is listed under each of its names."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from pullback._base import trees
from pullback._base.trees import joined
from pullback._tensor.tensor import Tensor
from pullback.nn._deferred import Deferred


class Place(NamedTuple):
    owner: Any
    key: Any
    value: Any


def places(tree: Any, wanted: Any = Tensor | Deferred) -> dict[str, Place]:
    """Return the places that hold a `wanted` value by their paths, with outer ones first."""
    every = _places("", Place(None, None, tree), ())
    return {path: place for path, place in every if isinstance(place.value, wanted)}


def _places(path: str, place: Place, above: tuple[int, ...]) -> Iterator[tuple[str, Place]]:
    if id(owner := place.value) not in above:
        yield path, place
        for key, child in trees.own_children(owner).items():
            yield from _places(joined(path, key), Place(owner, key, child), (*above, id(owner)))
