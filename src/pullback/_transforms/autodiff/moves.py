"""Moving a value along a tangent, in place."""

import contextlib
import operator
from collections.abc import Iterator, Mapping
from typing import Any

from pullback._base import trees
from pullback._base.errors import ArgumentTypeError, ShapeError
from pullback._tensor.applying import assign
from pullback._tensor.creation import as_tensor, asarray, zeros_like
from pullback._tensor.leaves import counterparts, leaves, matched
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.algebra import mapped
from pullback._transforms.autodiff.charts import call_move, require_tangent_of, zero_tangent_of
from pullback._transforms.autodiff.structs import (
    REAL,
    Differentiable,
    layout_of,
    parameters_of,
    varying_readers,
)
from pullback._transforms.autodiff.tangent import tangent_of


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
            if not (isinstance(old, Tensor) and isinstance(new, Tensor)):
                continue
            if new is not old and new._node.type == old._node.type:
                trees.set_child(struct, key, assign(old, new))


def by_path(tree: Any, tangent: Any) -> dict[str, Tensor]:
    """Return the parts of a tangent, under the paths that `moving` gives them."""
    return {path: part for path, (_, part) in _coordinates(tree, tangent)[0].items()}


def from_paths(tree: Any, parts: Mapping[str, Tensor]) -> Any:
    """Put together the tangent that `by_path` took apart."""
    given = {id(x): parts[path] for path, x in parameters_of(tree).items() if path in parts}
    for path, struct in trees.walk(tree, Differentiable, varying_readers).items():
        if layout_of(type(struct)).has_own_tangent:
            zero = zero_tangent_of(struct)
            paths = {id(x): _below(path, inner) for inner, x in leaves(zero).items()}
            if found := {number: parts[each] for number, each in paths.items() if each in parts}:
                given[id(struct)] = trees.transform(zero, lambda leaf: leaf, found)
    return tangent_of(tree, given)


def _below(path: str, inner: str) -> str:
    return trees.joined(path, inner) if inner else path


def _coordinates(
    tree: Any, tangent: Any
) -> tuple[dict[str, tuple[Tensor, Tensor]], list[tuple[Any, Any]]]:
    pairs, steps = {}, []
    for path, (target, part) in _Targets(tree, tangent).found.items():
        if isinstance(target, Tensor):
            pairs[path] = target, part
            continue
        steps.append((target, step := mapped(zeros_like, part)))
        for inner, zero, gradient in counterparts(step, part):
            pairs[_below(path, inner)] = zero, gradient
    return pairs, steps


class _Targets:
    """The parameters, and the structs that move themselves, each with its part of a tangent."""

    def __init__(self, tree: Any, tangent: Any, path: str = "") -> None:
        self.found: dict[str, tuple[Any, Any]] = {}
        self._seen: set[int] = set()
        if tangent is not None:
            self._visit(path, (), None, tree, tangent, 0)

    def _visit(self, path: str, owner: Any, key: Any, value: Any, part: Any, depth: int) -> None:
        if isinstance(value, REAL):
            if isinstance(owner, tuple):
                raise ArgumentTypeError(
                    f"{_name(path)} is a {type(value).__name__}, which cannot be moved in place.",
                    hint="Make it a tensor with pb.asarray, or keep it in a struct or a list.",
                )
            trees.set_child(owner, key, value := asarray(value))
        if id(value) in self._seen:
            return
        if isinstance(value, Tensor):
            self._seen.add(id(value))
            if value._is_parameter:
                self.found[path] = value, _fitting(path, value, part)
        elif trees.readers[type(value)]:
            self._seen.add(id(value))
            if layout_of(type(value)).has_own_move:
                if leaves(part := _fitting_struct(path, value, part)):  # Unless frozen.
                    self.found[path] = value, part
                return
            for key, child, inner in _matched(path, value, part):
                self._visit(trees.joined(path, key), value, key, child, inner, trees.deeper(depth))
        elif not path or isinstance(part, Tensor):
            raise ArgumentTypeError(
                f"{_name(path)} is a {type(value).__name__}, which cannot be moved."
            )


def _name(path: str) -> str:
    return repr(path) if path else "The value"


def _matched(path: str, container: Any, part: Any) -> list[tuple[Any, Any, Any]]:
    if trees.readers[type(part)] is None:
        raise ArgumentTypeError(
            f"{_name(path)} is a {type(container).__name__}, "
            f"but its tangent a {type(part).__name__}."
        )
    reader = varying_readers[type(container)]
    assert reader
    return matched(path, reader(container), part)


def _fitting_struct(path: str, struct: Any, part: Any) -> Any:
    """Check the tangent of a struct that moves itself, and return it as tensors."""
    parameters_of(struct)
    part = mapped(operator.pos, part)
    if layout_of(type(struct)).has_own_tangent:
        require_tangent_of(struct, part)
    else:
        for key, child, inner in _matched(path, struct, part):
            _Targets(child, inner, trees.joined(path, key))
    return part


def _fitting(path: str, parameter: Tensor, part: Any) -> Tensor:
    step = asarray(part, dtype=parameter.dtype) if isinstance(part, float) else as_tensor(part)
    if step.shape != parameter.shape:
        raise ShapeError(
            f"{_name(path)} has shape {parameter.shape}, but its gradient {step.shape}."
        )
    return step
