"""Moving a value along a tangent, in place."""

import contextlib
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pullback._autodiff.algebra import mapped
from pullback._autodiff.structs import (
    REAL,
    Differentiable,
    layout_of,
    parameters_of,
    varying_readers,
)
from pullback._autodiff.tangent import call_move, tangent_of, zero_tangent_of
from pullback._errors import ArgumentTypeError, ShapeError
from pullback._tensor import trees
from pullback._tensor.creation import as_tensor, asarray, zeros_like
from pullback._tensor.tensor import Tensor, assign


def move(tree: Any, by: Any) -> None:
    """Add a tangent to a tensor, a struct, a module or any tree of those, in place.

    A float becomes a scalar tensor, and a struct with a `move` of its own is moved by that.
    Buffers, frozen parameters and parts for which `by` holds None stay as they are.
    """
    if by is None:
        raise ArgumentTypeError("move needs a tangent, but got None.")
    for target, step in _Targets(tree, by).found.values():
        if isinstance(target, Tensor):
            target += step
        else:
            call_move(target, step)


@contextlib.contextmanager
def moving(tree: Any, tangent: Any) -> Iterator[dict[str, tuple[Tensor, Tensor]]]:
    """Yield by path each parameter and its part of `tangent`. The block changes the parameters.

    A struct with a `move` of its own is represented by zeros in the shape of its tangent. What the
    block makes of those is passed to `move`.
    """
    pairs, steps = _coordinates(tree, tangent)
    yield pairs
    for struct, step in steps:
        before = trees.children(struct)
        call_move(struct, step)
        # A change in place keeps ties, and a step that fails can undo it.
        for key, new in trees.children(struct).items():
            old = before.get(key)
            are_tensors = isinstance(old, Tensor) and isinstance(new, Tensor)
            if are_tensors and new is not old and new._node.type == old._node.type:
                trees.set_child(struct, key, assign(old, new))


def by_path(tree: Any, tangent: Any) -> dict[str, Tensor]:
    """Return the parts of a tangent, under the paths that `moving` gives them."""
    return {path: part for path, (_, part) in _coordinates(tree, tangent)[0].items()}


def from_paths(tree: Any, parts: Mapping[str, Tensor]) -> Any:
    """Put together the tangent that `by_path` took apart."""
    structs = trees.walk(tree, Differentiable, varying_readers).values()
    zeros = {id(x): zero_tangent_of(x) for x in structs if layout_of(type(x)).has_own_tangent}
    flat = trees.transform(tree, lambda leaf: leaf, zeros)
    return tangent_of(flat, {id(x): parts[k] for k, x in parameters_of(flat).items() if k in parts})


def _coordinates(
    tree: Any, tangent: Any
) -> tuple[dict[str, tuple[Tensor, Tensor]], list[tuple[Any, Any]]]:
    pairs, steps = {}, []
    for path, (target, part) in _Targets(tree, tangent).found.items():
        if isinstance(target, Tensor):
            pairs[path] = target, part
            continue
        steps.append((target, step := mapped(zeros_like, part)))
        for inner, zero, gradient in trees.counterparts(step, part):
            pairs[trees.joined(path, inner) if inner else path] = zero, gradient
    return pairs, steps


class _Targets:
    """The parameters, and the structs that move themselves, each with its part of a tangent."""

    def __init__(self, tree: Any, tangent: Any) -> None:
        self.found: dict[str, tuple[Any, Any]] = {}
        self._seen: set[int] = set()
        if tangent is not None:
            self._visit("", (), None, tree, tangent, 0)

    def _visit(self, path: str, owner: Any, key: Any, value: Any, part: Any, depth: int) -> None:
        name = repr(path) if path else "The value"
        if isinstance(value, REAL):
            if isinstance(owner, tuple):
                raise ArgumentTypeError(
                    f"{name} is a {type(value).__name__}, which cannot be moved in place.",
                    hint="Make it a tensor with pb.asarray, or keep it in a struct or a list.",
                )
            trees.set_child(owner, key, value := asarray(value))
        if id(value) in self._seen:
            return
        if isinstance(value, Tensor):
            self._seen.add(id(value))
            if value._is_parameter:
                self.found[path] = value, _fitting(name, value, part)
        elif reader := varying_readers[type(value)]:
            self._seen.add(id(value))
            items = reader(value)
            if layout_of(type(value)).has_own_move:
                if trees.leaves(part := mapped(operator.pos, part)):
                    self.found[path] = value, part
                return
            if isinstance(part, Tensor | int | float | np.ndarray):
                raise ArgumentTypeError(
                    f"{name} is a {type(value).__name__}, but its tangent a {type(part).__name__}."
                )
            for key, child, inner in trees.matched(path, items, part):
                self._visit(trees.joined(path, key), value, key, child, inner, trees.deeper(depth))
        elif not path or isinstance(part, Tensor):
            raise ArgumentTypeError(f"{name} is a {type(value).__name__}, which cannot be moved.")


def _fitting(name: str, parameter: Tensor, part: Any) -> Tensor:
    step = asarray(part, dtype=parameter.dtype) if isinstance(part, float) else as_tensor(part)
    if step.shape != parameter.shape:
        raise ShapeError(f"{name} has shape {parameter.shape}, but its gradient {step.shape}.")
    return step
