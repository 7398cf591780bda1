"""Tangents: what a gradient of a module or a struct is made of."""

import operator
from collections.abc import Callable
from typing import Any

from pullback._tensor import trees
from pullback._tensor.tensor import Tensor


def _arithmetic(function: Callable[[Any, Any], Any]) -> tuple[Callable[..., "Tangent"], ...]:
    def forward(tangent: "Tangent", other: Any) -> "Tangent":
        if isinstance(other, Tangent):
            return trees.map_leaves(function, tangent, other)
        return trees.map_leaves(lambda leaf: function(leaf, other), tangent)

    def reflected(tangent: "Tangent", other: Any) -> "Tangent":
        return trees.map_leaves(lambda leaf: function(other, leaf), tangent)

    return forward, reflected


class Tangent(trees.Struct):
    """A gradient with the attributes of its module or struct, and with `+`, `-`, `*` and `/`.

    An attribute without a derivative, such as a buffer or a frozen parameter, is None.
    """

    __array_ufunc__ = None  # Makes NumPy's scalars leave `scalar * tangent` to us.

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)

    def __neg__(self) -> "Tangent":
        return trees.map_leaves(operator.neg, self)

    def __getitem__(self, index: int) -> Any:
        """Return the gradient of one layer of a `Sequential`."""
        return [value for name, value in vars(self).items() if name.isdecimal()][index]

    def __repr__(self) -> str:
        fields = (f"{name}={value!r}" for name, value in vars(self).items() if value is not None)
        return f"Tangent({', '.join(fields)})"


def tangent_of(tree: Any, gradients: dict[int, Tensor]) -> Any:
    """Arrange gradients, which are given by the ids of their tensors, in the shape of `tree`."""
    return _arranged(tree, dict(gradients), in_struct=False)


def _arranged(value: Any, done: dict[int, Any], in_struct: bool) -> Any:
    reader = trees.readers[type(value)]
    if reader is None or id(value) in done:
        return done.get(id(value))
    is_struct = not isinstance(value, tuple | list | dict)
    done[id(value)] = None  # A link back to an owner has no gradient of its own.
    parts = {key: _arranged(child, done, in_struct or is_struct) for key, child in reader(value)}
    result: Any
    if is_struct:
        result = Tangent()
        vars(result).update(parts)
    elif in_struct and all(part is None for part in parts.values()):
        result = None
    elif isinstance(value, tuple):
        result = trees.like_tuple(value, parts.values())
    else:
        result = parts if isinstance(value, dict) else list(parts.values())
    done[id(value)] = result
    return result
