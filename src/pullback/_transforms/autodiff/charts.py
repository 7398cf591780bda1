"""Hand-written tangents, and how they relate to the fields that a struct stores.

`struct.move(by)` maps a tangent to the fields. Its derivative at zero translates gradients.
"""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from pullback._base import trees
from pullback._base.errors import ArgumentError, ArgumentTypeError, ShapeError
from pullback._graph.node import Node
from pullback._graph.ops import linalg
from pullback._runtime.context import node_of
from pullback._tensor.applying import apply, wrap
from pullback._tensor.creation import astype, eye, zeros
from pullback._tensor.leaves import counterparts, leaves, map_leaves
from pullback._tensor.shape import concat, stack
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.algebra import mapped
from pullback._transforms.autodiff.structs import parameters_of
from pullback._transforms.autodiff.tape import Tape

# Translating a tangent back takes a backward pass for each number that the struct stores.
_MOST_STORED = 256


class Chart:
    """The derivative of a struct's `move`. `at` has earlier values of the struct's tensors."""

    def __init__(self, struct: Any, at: Mapping[Tensor, Node] = {}) -> None:
        def as_it_was(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            return astype(wrap(at[leaf]), leaf.dtype) if leaf in at else copy.copy(leaf)

        self._struct, self._tape = struct, Tape()
        moved = trees.transform(struct, as_it_was)
        self._zero = zero_tangent_of(moved)
        self._inputs = {x: self._tape.watch(x) for x in leaves(self._zero).values()}
        with self._tape.recording():
            call_move(moved, map_leaves(lambda x: wrap(self._inputs[x]), self._zero))
        self._fields = {path: node_of(x) for path, x in leaves(moved).items()}
        if self._tape.tracked.isdisjoint(self._fields.values()):
            raise ArgumentError(
                f"{type(struct).__name__}.move changes no field in a way that has a derivative.",
                hint="Write it with tensor ops, since the gradient is taken through it.",
            )

    def tangent_for(self, cotangents: Mapping[str, Tensor]) -> Any:
        """Return the tangent that stands for the gradients of the fields, given by path."""
        found = self._tape.backward([(self._fields[path], x) for path, x in cotangents.items()])
        parts = {x: +found.get(node, x) for x, node in self._inputs.items()}
        return map_leaves(parts.__getitem__, self._zero)

    def cotangents_for(self, tangent: Any) -> list[tuple[Tensor, Tensor]]:
        """Return each field, with the smallest gradients for which `tangent` stands."""
        fields, name = parameters_of(self._struct), type(self._struct).__name__
        if sum(x.size for x in fields.values()) > _MOST_STORED:
            raise ArgumentError(
                f"A {name} that stores over {_MOST_STORED} numbers cannot take its Tangent here.",
                hint="Give a dict with a gradient for each of its stored fields.",
            )
        require_tangent_of(self._struct, tangent := mapped(copy.copy, tangent))
        if any(x.shape != y.shape for _, x, y in counterparts(self._zero, tangent)):
            raise ShapeError(f"This tangent does not have the shape of {name}'s.")
        jacobians = {path: self._jacobian(path, x) for path, x in fields.items() if x.size}
        whole = concat(list(jacobians.values()))
        target = _flat(map_leaves(lambda x, y: astype(y, x.dtype), self._zero, tangent))
        weights = apply(linalg.solve, whole.T @ whole, target[:, None])
        return [(fields[k], (x @ weights).reshape(fields[k].shape)) for k, x in jacobians.items()]

    def _jacobian(self, path: str, field: Tensor) -> Tensor:
        seeds = eye(field.size, dtype=field.dtype).reshape(field.size, *field.shape)
        return stack([_flat(self.tangent_for({path: seed})) for seed in seeds])


def _flat(tangent: Any) -> Tensor:
    return concat([x.reshape(-1) for x in leaves(tangent).values()])


def require_tangent_of(struct: Any, tangent: Any) -> None:
    """Check the class of a tangent whose numbers have been made tensors."""
    if not isinstance(tangent, Tensor if struct.Tangent is float else struct.Tangent):
        raise ArgumentTypeError(
            f"A {type(struct).__name__} needs a {struct.Tangent.__qualname__}, "
            f"not a {type(tangent).__qualname__}."
        )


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
