"""The trees that branches and loops take and give, as flat lists of tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback._base import trees
from pullback._base.errors import ArgumentError, DtypeError, ShapeError
from pullback._graph.types import Dtype, TensorType, float64, is_float, kind_of
from pullback._tensor import dtypes, weak
from pullback._tensor.creation import asarray, full
from pullback._tensor.leaves import in_role_of
from pullback._tensor.tensor import Tensor
from pullback._transforms.control.effects import Retrace

NUMBERS = (bool, int, float, complex)
_ARRAYS = (Tensor, np.ndarray, np.generic)
_KINDS = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}


class State:
    """A tree's `leaves` by path, and the `tensors` among them.

    Arrays count as tensors. So do Python numbers, except in an object, where they may be settings.
    A tensor that two paths reach is two values, as in the state `(zero, zero)`, except in a module.
    A float is held as float64, and `floats` has the dtype that it shows.
    """

    def __init__(self, tree: Any) -> None:
        self._flat = flat = trees.flatten(tree, whole=True, ties_in=trees.Struct)
        self.leaves = flat.by_path(flat.leaves())
        self._positions = {flat.path(n): n for n in flat.leaves()}
        self.tensors: dict[str, Tensor] = {}
        self.floats: dict[str, Dtype] = {}
        for path, leaf in self.leaves.items():
            if isinstance(leaf, _ARRAYS) or (isinstance(leaf, NUMBERS) and self._is_bare(path)):
                if weak.is_weak(leaf):
                    self.tensors[path], self.floats[path] = weak.split(leaf)
                else:
                    self.tensors[path] = asarray(leaf)

    @property
    def is_wide(self) -> bool:
        """Whether it has float64 tensors. Beside those, floats come out of a loop as float64."""
        return any(
            x.dtype == float64 for path, x in self.tensors.items() if path not in self.floats
        )

    def holding(self, tensors: Sequence[Tensor] | None = None, is_wide: bool = False) -> Any:
        """Return a copy of the tree, with new tensors that have these values or its own."""
        new = {}
        values = self.tensors.values() if tensors is None else tensors
        for path, value in zip(self.tensors, values, strict=True):
            if path in self.floats:
                value = weak.weak(value, float64 if is_wide else self.floats[path])
            elif isinstance(leaf := self.leaves[path], Tensor):
                value = in_role_of(leaf, Tensor(value))
            else:
                value = Tensor(value)
            new[self._positions[path]] = value
        return self._flat.unflatten(new)

    def as_rows(self, is_wide: bool) -> "State":
        """Make this the state of a scan's outputs, in which nothing is a Python float."""
        for path, x in self.tensors.items():
            dtype = self.floats.pop(path, x.dtype)
            self.tensors[path] = x.astype(x.dtype if is_wide else dtype)
        return self

    def advanced(self, tree: Any, subject: str) -> list[Tensor]:
        """Return the tensors of the next state, of which this is the first."""
        following, retyped = State(tree), {}
        if following.leaves.keys() != self.leaves.keys():
            raise ArgumentError(
                f"{subject} takes a state with {self.parts}, "
                f"but returns one with {following.parts}."
            )
        found = {}
        for path, new in following.leaves.items():
            old, first = self.leaves[path], self.tensors.get(path)
            if first is None and type(new) is type(old) and new == old:
                continue
            if not all(isinstance(each, _ARRAYS + NUMBERS) for each in (old, new)):
                raise ArgumentError(
                    f"{subject} changes {_named(path)} from {old!r} to a {type(new).__name__}."
                )
            if first is not None and is_number(new) and can_hold(first.dtype, new):
                found[path] = full(first.shape, new, dtype=first.dtype)
                continue
            found[path] = tensor = asarray(new)
            if (
                first is not None
                and path not in self.floats
                and first._node.type == tensor._node.type
            ):
                continue
            if not (is_number(old) and can_hold(tensor.dtype, old)):
                first = asarray(old) if first is None or path in self.floats else first
                raise (DtypeError if first.shape == tensor.shape else ShapeError)(
                    f"{subject} takes {_named(path)} as {first._node.type}, "
                    f"but returns {tensor._node.type}.",
                    source=tensor._node.source,
                    hint="The state of a loop keeps its shapes and dtypes.",
                )
            # An integer that has become a float may be a Python float: the next trace will tell.
            was_integer = first is not None and not is_float(first.dtype)
            is_float_now = is_float(tensor.dtype) and not tensor.shape
            retyped[path] = (
                None if weak.is_weak(new) or (was_integer and is_float_now) else tensor._node.type
            )
        if retyped:
            raise Retrace(functools.partial(self.retype, retyped))
        return [found[path] for path in self.tensors]

    def retype(self, types: dict[str, TensorType | None]) -> None:
        """Give numbers the types that they are to have from now on. None makes a weak float."""
        for path, type in types.items():
            number = self.leaves[path]
            self.floats.pop(path, None)
            if type is None:
                self.tensors[path] = asarray(number, dtype=float64)
                self.floats[path] = dtypes.default_float()
            else:
                self.tensors[path] = full(type.shape, number, dtype=type.dtype)

    @property
    def parts(self) -> str:
        if list(self.leaves) == [""]:
            return "a single value"
        return f"the parts {list(self.leaves)}"

    def _is_bare(self, path: str) -> bool:
        above = self._flat.above(self._positions[path])
        return all(isinstance(owner, tuple | list | dict) for owner, _ in above)


def is_number(value: Any) -> bool:
    return isinstance(value, NUMBERS) or weak.is_weak(value)


def can_hold(dtype: Dtype, number: Any) -> bool:
    if isinstance(number, complex):
        return kind_of(dtype) == "c"
    kind = "f" if weak.is_weak(number) else "b" if isinstance(number, bool) else "i"
    return _KINDS[kind_of(dtype)] >= _KINDS[kind]


def _named(path: str) -> str:
    return f"part {path!r} of the state" if path else "the state"
