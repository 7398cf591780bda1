"""Arranging gradients in the shape of their trees, and taking such tangents apart."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from pullback._autodiff.algebra import mapped
from pullback._autodiff.structs import layout_of, parameters_of
from pullback._autodiff.tape import Tape
from pullback._errors import ArgumentError, ArgumentTypeError, ShapeError
from pullback._graph.node import Node
from pullback._tensor import trees
from pullback._tensor.context import node_of
from pullback._tensor.creation import asarray, zeros
from pullback._tensor.tensor import Tensor, wrap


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
        done[id(value)] = _through_move(value, done, at)
        return done[id(value)]
    done[id(value)] = None  # A link back to an owner has no gradient of its own.
    parts = {
        key: None if key in layout.constants else _arranged(child, done, at, in_struct or is_struct)
        for key, child in reader(value)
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


def _through_move(struct: Any, gradients: dict[int, Any], at: Mapping[Tensor, Node]) -> Any:
    """Return the gradient with respect to `by` in `struct.move(by)`, where `by` is zero."""
    seeds = {path: gradients.get(id(x)) for path, x in parameters_of(struct).items()}
    if all(seed is None for seed in seeds.values()):
        return None

    def as_it_was(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return wrap(at[leaf]) if leaf in at else copy.copy(leaf)

    moved, tape = trees.transform(struct, as_it_was, {}), Tape()
    zero = zero_tangent_of(moved)
    inputs = {x: tape.watch(x) for x in trees.leaves(zero).values()}
    with tape.recording():
        call_move(moved, trees.map_leaves(lambda x: wrap(inputs[x]), zero))
    after = trees.leaves(moved)
    reached = tape.backward([(node_of(after[k]), x) for k, x in seeds.items() if x is not None])
    if not any(node in reached for node in inputs.values()):
        raise ArgumentError(
            f"{type(struct).__name__}.move changes no field in a way that has a derivative.",
            hint="Write it with tensor ops, since the gradient is taken through it.",
        )
    return trees.map_leaves(lambda x: +reached.get(inputs[x], x), zero)


def call_move(struct: Any, by: Any) -> None:
    result = struct.move(by)
    if result is not None and result is not struct:
        raise ArgumentTypeError(
            f"{type(struct).__name__}.move returned a value, but must change `self` in place."
        )


def zero_tangent_of(struct: Any) -> Any:
    """Return the zero of a struct's hand-written `Tangent`, in the dtype of its parameters."""
    dtype = next((x.dtype for x in parameters_of(struct).values()), None)
    return mapped(lambda x: zeros(x.shape, dtype=dtype), _any_tangent_of(struct))


def _any_tangent_of(struct: Any) -> Any:
    if hasattr(struct, "zero_tangent"):
        return struct.zero_tangent()
    kind, stored = struct.Tangent, trees.children(struct)
    if kind is float:
        return 0.0
    parts = {}
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if field.default_factory is not dataclasses.MISSING:
            parts[field.name] = field.default_factory()
        elif field.default not in (dataclasses.MISSING, None):
            parts[field.name] = field.default
        else:
            parts[field.name] = 0.0 if field.type in (float, "float") else stored.get(field.name)
    if not parts or any(part is None for part in parts.values()):
        raise ArgumentTypeError(
            f"The shape of {type(struct).__name__}'s Tangent is not known.",
            hint="Give the struct a method zero_tangent(self) that returns one.",
        )
    return kind(**parts)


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
        raise ArgumentTypeError(
            f"The {noun} for a {type(value).__name__}, which has a Tangent of its own, must be a "
            "dict with one for each of its stored fields."
        )
    ours, theirs = (
        {key: part for key, part in trees.children(tree).items() if key not in layout.constants}
        for tree in (value, tangent)
    )
    if isinstance(value, tuple) and isinstance(tangent, tuple | list):
        ours, theirs = dict(enumerate(value)), dict(enumerate(tangent))
    needed = {key for key, part in ours.items() if isinstance(key, int) or trees.leaves(part)}
    if not needed <= theirs.keys() <= ours.keys():
        raise ShapeError(
            f"The value has the parts {list(ours)}, but the {noun} has {list(theirs)}."
        )
    return [pair for key in theirs for pair in cotangents_in(ours[key], theirs[key], noun)]
