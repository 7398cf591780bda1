"""The arithmetic of tangents."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback._base import trees
from pullback._base.errors import ArgumentError, ShapeError
from pullback._tensor.creation import as_float
from pullback._tensor.leaves import aligned
from pullback._tensor.sparse import SparseGradient, whole_in
from pullback._tensor.tensor import Tensor

_NUMERIC = (Tensor, int, float, np.ndarray, np.number)
_PARTS = (*_NUMERIC, SparseGradient)
_readers = whole_in(trees.readers)

_Function = Callable[[Any, Any], Any]


def mapped(function: Callable[[Tensor], Any], tangent: Any) -> Any:
    """Apply a function to each part of a tangent. One made by hand may hold numbers and arrays."""
    flat = trees.flatten(tangent, _readers, whole=True)
    parts = {n: x for n in flat.leaves() if isinstance(x := flat.values[n], _PARTS)}
    distinct = {id(x): x for x in parts.values() if isinstance(x, SparseGradient)}
    tied = {key: function(x) for key, x in distinct.items()}  # type: ignore[arg-type]
    return flat.unflatten(
        {n: tied[id(x)] if id(x) in tied else function(_as_part(x)) for n, x in parts.items()}
    )


def _as_part(value: Any) -> Any:
    return value if isinstance(value, SparseGradient) else as_float(value)


def _zipped(function: _Function, left: Any, right: Any) -> Any:
    """Combine two tangents part by part. None is zero."""
    flat, new, done = trees.flatten(left, _readers, whole=True, ties_in=()), {}, dict[Any, Tensor]()
    for n, (ours, theirs) in enumerate(zip(flat.values, aligned(flat, right), strict=True)):
        if ours is None:
            if theirs is not None and id(theirs) not in done:
                done[id(theirs)] = mapped(lambda x: function(0, x), theirs)
            new[n] = done.get(id(theirs))
        elif theirs is not None and isinstance(ours, _PARTS) != isinstance(theirs, _PARTS):
            raise ArgumentError(f"The tangents differ: only one has a tensor at {flat.path(n)!r}.")
        elif isinstance(ours, _PARTS):
            x, y = _as_part(ours), None if theirs is None else _as_part(theirs)
            if y is not None and x.shape != y.shape:
                raise ShapeError(
                    f"The tangents differ: {flat.path(n)!r} has shapes {x.shape} and {y.shape}."
                )
            if (x, y) not in done:  # This keeps ties.
                done[x, y] = function(x, 0 if y is None else y)
            new[n] = done[x, y]
    return flat.unflatten(new)


def _operators(function: _Function) -> tuple[_Function, _Function]:
    def forward(tangent: Any, other: Any) -> Any:
        if isinstance(other, _NUMERIC):
            return mapped(lambda x: function(x, other), tangent)
        if isinstance(other, Tangent | type(tangent)):
            return _zipped(function, tangent, other)
        return NotImplemented

    def reflected(tangent: Any, other: Any) -> Any:
        if isinstance(other, _NUMERIC):
            return mapped(lambda x: function(other, x), tangent)
        return NotImplemented

    return forward, reflected


class Algebra:
    """`+`, `-`, `*` and `/` for a tree, with another of its shape or with a scalar."""

    __array_ufunc__ = None  # Makes NumPy's scalars leave `scalar * tangent` to us.

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)

    def __neg__(self) -> Any:
        return mapped(operator.neg, self)


class Tangent(Algebra, trees.Struct):
    """A gradient with the attributes of its module or struct, and with `+`, `-`, `*` and `/`.

    An attribute without a derivative, such as a buffer or a frozen parameter, is None.
    """

    def __getitem__(self, index: int) -> Any:
        """Return the gradient of one layer of a `Sequential`."""
        return [value for name, value in vars(self).items() if name.isdecimal()][index]

    def __repr__(self) -> str:
        fields = (f"{name}={value!r}" for name, value in vars(self).items() if value is not None)
        return f"{type(self).__qualname__}({', '.join(fields)})"
