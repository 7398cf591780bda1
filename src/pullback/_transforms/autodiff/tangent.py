"""Arranging gradients in the shape of their trees, and taking such tangents apart."""

from collections.abc import Mapping
from typing import Any

from pullback._base import trees
from pullback._base.errors import ShapeError
from pullback._graph.node import Node
from pullback._tensor.creation import asarray, astype
from pullback._tensor.leaves import aligned, leaves
from pullback._tensor.tensor import Tensor
from pullback._tensor.weak import WeakFloat
from pullback._transforms.autodiff.charts import Chart
from pullback._transforms.autodiff.structs import field_readers, layout_of, parameters_of

_BUILT_IN = (tuple, list, dict)
_readers = trees.Readers(
    lambda kind: (lambda _: {}) if layout_of(kind).has_own_tangent else field_readers[kind]
)


def tangent_of(tree: Any, gradients: dict[int, Tensor], at: Mapping[Tensor, Node] = {}) -> Any:
    """Arrange gradients, which are given by the ids of their tensors, in the shape of `tree`.

    `at` has the values at which they were taken, for tensors that may have changed since.
    """
    flat, done = (
        trees.flatten(tree, _readers, whole=trees.outside_structs),
        dict[int, Any](gradients),
    )
    values, in_struct = flat.values, {-1: False}
    for n in flat.contents:
        in_struct[n] = in_struct[flat.owners[n]] or not isinstance(values[n], _BUILT_IN)
    if WeakFloat in map(type, values):
        floats = [x for x in values if type(x) is WeakFloat and id(x) in done]
        done |= {id(x): astype(done[id(x)], x.dtype) for x in floats}
    result: Any
    # A link back to an owner finds nothing yet, and so has no gradient of its own.
    for n in flat.inner_first:
        value, layout = values[n], layout_of(type(values[n]))
        parts = {key: done.get(id(child)) for key, child in flat.contents[n].items()}
        if layout.has_own_tangent:
            result = done[id(value)] if id(value) in done else _own_tangent(value, done, at)
        elif not isinstance(value, _BUILT_IN):
            result = object.__new__(layout.tangent)
            if layout.constants or getattr(value, "_computed", None):
                parts = dict.fromkeys(trees.children(value)) | parts
            if isinstance(result, trees.Struct):
                vars(result).update(parts)
            else:
                trees.update(result, {}, parts)
        elif in_struct[n] and all(part is None for part in parts.values()):
            result = None
        elif isinstance(value, tuple):
            result = trees.like_tuple(value, parts.values())
        else:
            result = parts if isinstance(value, dict) else list(parts.values())
        done[id(value)] = result
    return done.get(id(tree))


def _own_tangent(struct: Any, gradients: dict[int, Tensor], at: Mapping[Tensor, Node]) -> Any:
    fields = parameters_of(struct).items()
    seeds = {
        path: asarray(gradients[id(x)], dtype=x.dtype) for path, x in fields if id(x) in gradients
    }
    return Chart(struct, at).tangent_for(seeds) if seeds else None


def cotangents_in(value: Any, tangent: Any, noun: str = "seed") -> list[tuple[Tensor, Tensor]]:
    """Pair the tensors of a value with the parts of its tangent.

    A tensor that the value holds twice gets both parts, and None is zero.
    """
    flat, pairs = trees.flatten(value, field_readers, ties_in=()), list[tuple[Tensor, Tensor]]()

    def parts_of(position: int, part: Any) -> trees.Children:
        container, ours = flat.values[position], flat.contents[position]
        layout = layout_of(type(container))
        if layout.has_own_tangent and not isinstance(part, dict):
            pairs.extend(Chart(container).cotangents_for(part))
            return {}
        theirs = {
            key: x for key, x in trees.own_children(part).items() if key not in layout.constants
        }
        if isinstance(container, tuple) and isinstance(part, tuple | list):
            theirs = dict(
                zip(ours, part, strict=True) if len(ours) == len(part) else enumerate(part)
            )
        if theirs.keys() != ours.keys():
            needed = {key for key, x in ours.items() if isinstance(key, int) or leaves(x)}
            if not needed <= theirs.keys() <= ours.keys():
                raise ShapeError(
                    f"The value has the parts {list(ours)}, but the {noun} has {list(theirs)}."
                )
        return theirs

    for x, part in zip(flat.values, aligned(flat, tangent, parts_of), strict=True):
        if isinstance(x, Tensor) and part is not None:
            pairs.append((x, seed := asarray(part, dtype=x.dtype)))
            if seed.shape != x.shape:
                raise ShapeError(
                    f"A value of shape {x.shape} cannot take a {noun} of {seed.shape}."
                )
    return pairs
