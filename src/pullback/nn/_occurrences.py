"""Every path through a model. Unlike `leaves`, a tied tensor is listed under each of its names."""

from typing import Any, NamedTuple

from pullback._base import trees
from pullback._tensor.tensor import Tensor
from pullback.nn._deferred import Deferred

_TENSORS = Tensor | Deferred


class Occurrence(NamedTuple):
    owner: Any
    key: Any
    value: Any


def occurrences(tree: Any, wanted: Any = _TENSORS) -> dict[str, Occurrence]:
    """Return the occurrences of a `wanted` value by their paths, with outer ones first."""
    flat = trees.flatten(tree, trees.own_readers, whole=wanted is not _TENSORS, ties_in=())
    return {
        flat.path(n): Occurrence(flat.values[flat.owners[n]] if n else None, flat.keys[n], value)
        for n, value in enumerate(flat.values)
        if isinstance(value, wanted) and n not in flat.repeats
    }
