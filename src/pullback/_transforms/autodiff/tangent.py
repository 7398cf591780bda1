"""Arranging gradients in the shape of their trees, and taking such tangents apart."""

from collections.abc import Mapping
from typing import Any

from pullback._base import trees
from pullback._base.errors import ShapeError
from pullback._graph.node import Node
from pullback._tensor.creation import asarray
from pullback._tensor.leaves import leaves
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.charts import Chart
from pullback._transforms.autodiff.structs import layout_of, parameters_of


def tangent_of(tree: Any, gradients: dict[int, Tensor], at: Mapping[Tensor, Node] = {}) -> Any:
    """Arrange gradients, which are given by the ids of their tensors, in the shape of `tree`.

    `at` has the values at which they were taken, for tensors that may have changed since.
    """
    return _arranged(tree, dict(gradients), at, in_struct=False)


def _arranged(value: Any, done: dict[int, Any], at: Mapping[Tensor, Node], in_struct: bool) -> Any:
    reader = trees.readers[type(value)]
    if reader is None or id(value) in done:
        return done.get(id(value))
    layout, is_struct = layout_of(type(value)), not isinstance(value, tuple | list | dict)
    if layout.has_own_tangent:
        seeds = {path: done[id(x)] for path, x in parameters_of(value).items() if id(x) in done}
        done[id(value)] = Chart(value, at).tangent_for(seeds) if seeds else None
        return done[id(value)]
    done[id(value)] = None  # A link back to an owner has no gradient of its own.
    parts = {
        key: None if key in layout.constants else _arranged(child, done, at, in_struct or is_struct)
        for key, child in trees.children(value).items()
    }
    result: Any
    if is_struct:
        result = object.__new__(layout.tangent)
        for key, part in parts.items():
            trees.set_child(result, key, part)
    elif in_struct and all(part is None for part in parts.values()):
        result = None
    elif isinstance(value, tuple):
        result = trees.like_tuple(value, parts.values())
    else:
        result = parts if isinstance(value, dict) else list(parts.values())
    done[id(value)] = result
    return result


def cotangents_in(value: Any, tangent: Any, noun: str = "seed") -> list[tuple[Tensor, Tensor]]:
    """Pair the tensors of a value with the parts of its tangent.

    A tensor that the value holds twice gets both parts, and None is zero.
    """
    if tangent is None:
        return []
    if isinstance(value, Tensor):
        tensor = asarray(tangent, dtype=value.dtype)
        if tensor.shape != value.shape:
            raise ShapeError(
                f"A value of shape {value.shape} cannot take a {noun} of {tensor.shape}."
            )
        return [(value, tensor)]
    layout = layout_of(type(value))
    if layout.has_own_tangent and not isinstance(tangent, dict):
        return Chart(value).cotangents_for(tangent)
    ours, theirs = (
        {key: part for key, part in trees.children(tree).items() if key not in layout.constants}
        for tree in (value, tangent)
    )
    if isinstance(value, tuple) and isinstance(tangent, tuple | list):
        ours, theirs = dict(enumerate(value)), dict(enumerate(tangent))
    needed = {key for key, part in ours.items() if isinstance(key, int) or leaves(part)}
    if not needed <= theirs.keys() <= ours.keys():
        raise ShapeError(
            f"The value has the parts {list(ours)}, but the {noun} has {list(theirs)}."
        )
    return [pair for key in theirs for pair in cotangents_in(ours[key], theirs[key], noun)]
