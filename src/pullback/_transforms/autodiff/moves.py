"""Moving a value along a tangent, in place."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

from pullback._base import trees
from pullback._base.errors import ArgumentTypeError, ShapeError
from pullback._tensor.applying import assign
from pullback._tensor.creation import as_tensor, asarray, zeros_like
from pullback._tensor.leaves import aligned, counterparts, leaves, matching_children
from pullback._tensor.sparse import SparseGradient
from pullback._tensor.tensor import Tensor
from pullback._tensor.weak import WeakFloat
from pullback._transforms.autodiff.algebra import mapped
from pullback._transforms.autodiff.charts import call_move, require_tangent_of, zero_tangent_of
from pullback._transforms.autodiff.structs import (
    INEXACT,
    Differentiable,
    field_readers,
    layout_of,
    parameters_of,
    varying_readers,
)
from pullback._transforms.autodiff.tangent import tangent_of

_readers = trees.Readers(
    lambda kind: (lambda _: None) if layout_of(kind).has_own_move else field_readers[kind]
)


def move(tree: Any, by: Any) -> None:
    """Add a tangent to a tensor, a struct, a module or any tree of those, in place.

    A float becomes a scalar tensor, and a struct with a `move` of its own is moved by that.
    Buffers, frozen parameters and parts for which `by` holds None stay as they are.
    """
    if by is None:
        raise ArgumentTypeError("move needs a tangent, but got None.")
    for target, step in _targets(tree, by).values():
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
                given[id(struct)] = trees.replaced(zero, found)
    return tangent_of(tree, given)


def _below(path: str, inner: str) -> str:
    return trees.joined(path, inner) if inner else path


def _coordinates(
    tree: Any, tangent: Any
) -> tuple[dict[str, tuple[Tensor, Tensor]], list[tuple[Any, Any]]]:
    pairs, steps = {}, []
    for path, (target, part) in _targets(tree, tangent).items():
        if isinstance(target, Tensor):
            pairs[path] = target, part
            continue
        steps.append((target, step := mapped(zeros_like, part)))
        for inner, zero, gradient in counterparts(step, part):
            pairs[_below(path, inner)] = zero, gradient
    return pairs, steps


def _targets(tree: Any, tangent: Any) -> dict[str, Any]:
    """Return by path the parameters, and the structs that move themselves, each with its part."""
    for whole in (False, True):
        flat = trees.flatten(tree, _readers, whole=whole)
        parts = aligned(flat, tangent, functools.partial(_parts_of, flat))
        if all(parts[n] is None for n in flat.skipped):
            break
    found: dict[str, Any] = {}
    values, contents, repeats = flat.values, flat.contents, flat.repeats
    for n, part in enumerate(parts):
        if part is None or n in contents or n in repeats:
            continue
        value, path = values[n], flat.path(n)
        if isinstance(value, INEXACT):
            if not n or isinstance(owner := values[flat.owners[n]], tuple):
                raise ArgumentTypeError(
                    f"{_name(path)} is a {type(value).__name__}, which cannot be moved in place.",
                    hint="Make it a tensor with pb.asarray, or keep it in a struct or a list.",
                )
            trees.set_child(owner, flat.keys[n], value := asarray(value))
        if isinstance(value, Tensor):
            if type(value) is WeakFloat:
                value._rounded = None  # A parameter keeps its dtype.
            if value._is_parameter:
                found[path] = value, _fitting(path, value, part)
        elif layout_of(type(value)).has_own_move:
            if leaves(part := _fitting_struct(path, value, part)):  # Unless frozen.
                found[path] = value, part
        elif not path or isinstance(part, Tensor):
            raise ArgumentTypeError(
                f"{_name(path)} is a {type(value).__name__}, which cannot be moved."
            )
    return found


def _name(path: str) -> str:
    return repr(path) if path else "The value"


def _parts_of(flat: trees.Flat, position: int, part: Any) -> trees.Children:
    if trees.readers[type(part)] is None:
        raise ArgumentTypeError(
            f"{_name(flat.path(position))} is a {type(flat.values[position]).__name__}, "
            f"but its tangent a {type(part).__name__}."
        )
    return matching_children(flat, position, part)


def _fitting_struct(path: str, struct: Any, part: Any) -> Any:
    """Check the tangent of a struct that moves itself, and return it as tensors."""
    parameters_of(struct)
    part = mapped(operator.pos, part)
    if layout_of(type(struct)).has_own_tangent:
        require_tangent_of(struct, part)
    else:
        flat = trees.flatten(struct, field_readers)
        fields, parts = flat.contents[0], _parts_of(flat, 0, part)
        _targets(*({path: each} if path else each for each in (fields, parts)))
    return part


def _fitting(path: str, parameter: Tensor, part: Any) -> Any:
    if type(part) is Tensor and part._node.type is parameter._node.type:
        return part
    step = asarray(part, dtype=parameter.dtype) if isinstance(part, float) else part
    step = step if isinstance(step, SparseGradient) else as_tensor(step)
    if step.shape != parameter.shape:
        raise ShapeError(
            f"{_name(path)} has shape {parameter.shape}, but its gradient {step.shape}."
        )
    return step
