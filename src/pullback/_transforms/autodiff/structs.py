"""Differentiable structs: declaring them, and finding what varies in them."""

import abc
import copy
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, dataclass_transform

import numpy as np

from pullback._base import trees
from pullback._base.errors import ArgumentTypeError
from pullback._tensor.creation import asarray
from pullback._tensor.leaves import tensors_in
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.algebra import Algebra, Tangent, mapped

Class = TypeVar("Class", bound=type)

# What becomes a tensor when it is differentiated or moved.
INEXACT = (float, complex, np.inexact, np.ndarray)


class Differentiable(abc.ABC):  # noqa: B024
    """The classes that `differentiable` has decorated."""


def no_derivative(**options: Any) -> Any:
    """Declare a struct's field that has no gradient. It takes `dataclasses.field`'s arguments.

    `pb.move` and optimizers leave the field alone, and a float in it stays a Python float.
    """
    metadata = {**(options.pop("metadata", None) or {}), no_derivative: True}
    return _field(**options, metadata=metadata)


@dataclass_transform(eq_default=False, field_specifiers=(no_derivative, dataclasses.field))
def differentiable(kind: Class) -> Class:
    """Make a class a dataclass whose gradient is a `Tangent` with the same fields.

    A `Tangent` supports `+`, `-`, `*` and `/` with another tangent or a scalar, and a field that is
    None or omitted is zero. The struct's methods and properties are differentiable like any other
    code. A struct can be an argument of `compile`, the state of a loop, part of a module or the
    model of a `Learner`, and it is saved in snapshots.

    For a value that cannot be updated by addition, define `move(self, by)` and a `Tangent`.
    `pb.move` and optimizers then call that method. A rotation, for example, is stored as nine
    numbers but can turn in only three ways:

    ```python
    @pb.differentiable
    class Rotation:
        matrix: pb.Tensor = pb.eye(3)

        class Tangent:
            omega: pb.Tensor = pb.zeros(3)  # The axis, times the angle.

        def move(self, by):
            x, y, z = half = by.omega / 2
            k = pb.asarray([[0, -z, y], [z, 0, -x], [-y, x, 0]])
            self.matrix = (pb.eye(3) + 2 * (k + k @ k) / (1 + half @ half)) @ self.matrix

    grad = pb.gradient(lambda rotation: rotation.matrix[2, 0], Rotation())
    assert grad.omega.tolist() == [0, -1, 0]
    ```

    - The gradient is taken through `move` at a `by` of zero, so `move` must use tensor ops and be
      smooth there. Dividing by the angle, as Rodrigues' formula does, gives NaN.
    - That zero gets its shape from the defaults of `Tangent`, or from the struct's fields of the
      same names. If the shape varies, or `Tangent = pb.Tensor`, define `zero_tangent(self)`.
    - `Tangent` becomes a dataclass, and is given any arithmetic that it does not define. With a
      `move` but no `Tangent`, the gradient is the usual one, field by field.
    - An optimizer keeps its state in the shape of the tangent, and applies no weight decay.
    - A seed for such a struct, or a custom rule's gradient for it, is a `Tangent` too. If the
      struct stores more than 256 numbers, give a dict with a gradient for each stored field.
    """
    if not isinstance(kind, type) or issubclass(kind, tuple | list | dict | Tensor):
        raise ArgumentTypeError(
            f"differentiable decorates a class with fields, not {kind!r}.",
            hint="Functions, tuples, lists and dicts are differentiable as they are.",
        )
    struct: Any = _as_dataclass(kind)
    own = getattr(struct, "Tangent", None)
    if own is None or hasattr(own, "_is_synthesised"):
        if _has_move(struct) and "by" not in inspect.signature(struct.move).parameters:
            raise ArgumentTypeError(
                f"{kind.__name__}.move must take (self, by), since optimizers call it.",
                hint="If it is for something else, rename it.",
            )
        struct.Tangent = _synthesised(struct)
    elif not isinstance(own, type) or not _has_move(struct):
        raise ArgumentTypeError(
            f"{kind.__name__} defines its own Tangent, which must be a class, and so needs "
            "move(self, by) to say what that means."
        )
    elif own not in (Tensor, float, tuple, list, dict):
        _complete(own)
    Differentiable.register(struct)
    trees.Readers.forget(struct)  # Its instances may have been met already.
    _layout_of.cache_clear()
    return kind


class Layout(NamedTuple):
    """How the instances of a container class take part in derivatives."""

    constants: frozenset[str] = frozenset()
    # The declared fields of a differentiable struct that vary, and whether each is a `float`.
    variables: dict[str, bool] = {}  # noqa: RUF012
    tangent: type = Tangent
    has_own_move: bool = False
    has_own_tangent: bool = False

    def as_real(self, key: Any, value: Any) -> Any:
        """In a field that is declared `float`, 2 means 2.0."""
        return float(value) if type(value) is int and self.variables.get(key) else value


@functools.cache
def _layout_of(kind: type) -> Layout:
    constants = _constants(kind) if dataclasses.is_dataclass(kind) else frozenset()
    if not issubclass(kind, Differentiable):
        is_tangent = issubclass(kind, Tangent) or hasattr(kind, "_is_tangent")
        return Layout(constants, tangent=kind if is_tangent else Tangent)
    struct: Any = kind
    fields = [field for field in dataclasses.fields(struct) if field.name not in constants]
    variables = {field.name: field.type in (float, "float") for field in fields}
    tangent = struct.Tangent
    return Layout(
        constants, variables, tangent, _has_move(kind), not hasattr(tangent, "_is_synthesised")
    )


# The cache's own signature asks for a Hashable, which mypy does not take a class to be.
layout_of: Callable[[type], Layout] = _layout_of


def _fields(struct: Any) -> trees.Children:
    layout = layout_of(type(struct))
    fields = trees.own_children(struct).items()
    return {key: layout.as_real(key, x) for key, x in fields if key not in layout.constants}


def _varying_fields(struct: Any) -> trees.Children:
    fields = _fields(struct)
    for name in layout_of(type(struct)).variables.keys() & fields.keys():
        if isinstance(fields[name], INEXACT):
            fields[name] = asarray(fields[name])
            trees.set_child(struct, name, fields[name])
    return fields


def _readers_with(reader: trees.Reader) -> trees.Readers:
    def choose(kind: type) -> trees.Reader | None:
        layout = layout_of(kind)
        return reader if layout.constants or layout.variables else trees.own_readers[kind]

    return trees.Readers(choose)


# These skip `no_derivative` fields. The second also turns float fields into tensors, in place.
field_readers, varying_readers = _readers_with(_fields), _readers_with(_varying_fields)


def parameters_of(tree: Any) -> dict[str, Tensor]:
    """Return the tensors that have gradients. A struct's float fields become such, in place."""
    return parameters_in(trees.flatten(tree, varying_readers))


def parameters_in(flat: trees.Flat) -> dict[str, Tensor]:
    return flat.by_path([n for n in tensors_in(flat) if flat.values[n]._is_parameter])


def _field(**options: Any) -> Any:
    if isinstance(options.get("default"), Tensor):  # Instances must not move each other's.
        options["default_factory"] = functools.partial(copy.copy, options.pop("default"))
    return dataclasses.field(**options)


def _as_dataclass(kind: type) -> type:
    if "__dataclass_fields__" in vars(kind):
        return kind
    for name in inspect.get_annotations(kind):
        if isinstance(default := vars(kind).get(name), Tensor):
            setattr(kind, name, _field(default=default))
    return dataclasses.dataclass(kind, eq=False)


def _constants(kind: type) -> frozenset[str]:
    return frozenset(x.name for x in dataclasses.fields(kind) if no_derivative in x.metadata)


def _has_move(kind: type) -> bool:
    return inspect.isfunction(getattr(kind, "move", None))


def _synthesised(struct: type) -> type:
    names, constants = [field.name for field in dataclasses.fields(struct)], _constants(struct)

    def fill(self: Tangent) -> None:
        given = {name: vars(self).pop(name, None) for name in names}
        vars(self).update(mapped(operator.pos, given))

    tangent = dataclasses.make_dataclass(
        "Tangent",
        [(name, Any, None) for name in names if name not in constants],
        bases=(Tangent,),
        namespace={"__post_init__": fill, "_is_synthesised": True},
        eq=False,
        repr=False,
    )
    tangent.__module__, tangent.__qualname__ = struct.__module__, f"{struct.__qualname__}.Tangent"
    tangent.Tangent = tangent  # type: ignore[attr-defined]
    return tangent


def _complete(tangent: type) -> None:
    """Make a hand-written tangent a tree, and give it the arithmetic that it does not define."""
    if not issubclass(tangent, tuple):
        _as_dataclass(tangent)
    inherited = [base for base in tangent.__mro__ if base.__module__ != "builtins"]
    for name, method in vars(Algebra).items():
        is_operator = inspect.isfunction(method) or name == "__array_ufunc__"
        if is_operator and not any(name in vars(base) for base in inherited):
            setattr(tangent, name, method)
    tangent._is_tangent = True  # type: ignore[attr-defined]
