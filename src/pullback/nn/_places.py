"""Every path through a model. Unlike `leaves`, a tied tensor is listed under each of its names."""

from typing import Any, NamedTuple

from pullback._base import trees
from pullback._tensor.tensor import Tensor
from pullback.nn._deferred import Deferred

_TENSORS = Tensor | Deferred


class Place(NamedTuple):
    owner: Any
    key: Any
    value: Any


def places(tree: Any, wanted: Any = _TENSORS) -> dict[str, Place]:
    """Return the places that hold a `wanted` value by their paths, with outer ones first."""
    flat = trees.flatten(tree, trees.own_readers, whole=wanted is not _TENSORS, ties_in=())
    return {
        flat.path(n): Place(flat.values[flat.owners[n]] if n else None, flat.keys[n], value)
        for n, value in enumerate(flat.values)
        if isinstance(value, wanted) and n not in flat.repeats
    }
