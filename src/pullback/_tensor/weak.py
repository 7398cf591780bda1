"""Weakly typed floats: what a Python float becomes when a transform needs it as a tensor."""

import weakref
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from pullback._graph import ops
from pullback._graph.node import Node
from pullback._graph.types import Dtype, float64, is_float
from pullback._runtime.context import context, node_of, rebind
from pullback._tensor import dtypes
from pullback._tensor.applying import apply, from_array
from pullback._tensor.tensor import Tensor


class Unrounded(Tensor):
    """The value within a weak float. It is float64, except in a graph that has no float64."""

    __slots__ = ()


class WeakFloat(Tensor):
    """A scalar with a Python float's precision, which takes the dtype of a tensor that it meets.

    Its node is that value rounded to its own dtype, which any other use sees. Before `round_to`,
    or once something else has changed its node, it is an ordinary tensor.
    """

    __slots__ = ("_rounded", "_unrounded")

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._rounded: Node | None = None

    def round_to(self, dtype: Dtype) -> Self:
        exact = unrounded(self)
        self._unrounded: Tensor = Unrounded(self) if exact is None else exact
        rounded = self._unrounded
        if dtype != rounded.dtype:
            rounded = apply(ops.convert, rounded, dtype=dtype)
        self._node = self._rounded = node_of(rounded)
        context.pending.append(weakref.ref(self))
        return self

    def item(self) -> Any:
        exact = unrounded(self)
        return super().item() if exact is None else exact.item()

    def tolist(self) -> Any:
        return super().tolist() if self.shape else self.item()

    def __copy__(self) -> Self:
        duplicate = super().__copy__()
        if (exact := unrounded(self)) is not None:
            duplicate._rounded, duplicate._unrounded = duplicate._node, Unrounded(exact)
        return duplicate

    def __pos__(self) -> Tensor:
        return super().__pos__() if unrounded(self) is None else self.__copy__()

    def __repr__(self) -> str:
        return repr(Tensor(self))


def unrounded(value: Any) -> Tensor | None:
    """Return the unrounded value of a weak float, and None for anything else."""
    is_weak = type(value) is WeakFloat and value._node is value._rounded
    return value._unrounded if is_weak else None


def is_weak(value: Any) -> bool:
    return isinstance(value, float) or unrounded(value) is not None


def split(value: Any) -> tuple[Tensor, Dtype]:
    """Return a float, weak or not yet a tensor, as float64, and the dtype that it has by itself."""
    if (exact := unrounded(value)) is not None:
        return exact.astype(float64), value.dtype
    dtype = dtypes.as_dtype(getattr(value, "dtype", float))
    return from_array(np.array(value, float64)), dtype


def weak(exact: Tensor, dtype: Dtype) -> WeakFloat:
    return WeakFloat(exact).round_to(dtype)


def _operator(name: str) -> Callable[..., Any]:
    """Among numbers, compute without rounding, as Python does."""

    def method(x: WeakFloat, *others: Any) -> Any:
        operands = [y if isinstance(y, int | float) else unrounded(y) for y in (x, *others)]
        if any(y is None for y in operands):
            return getattr(Tensor, name)(x, *others)
        result = getattr(Tensor, name)(*operands)
        dtype = max((y.dtype for y in (x, *others) if isinstance(y, Tensor)), key=_width)
        return weak(result, dtype) if is_float(result.dtype) else result

    return method


def _in_place(name: str) -> Callable[..., Any]:
    """A float that meets a tensor of another type gives way to the result, as in Python."""

    def method(x: WeakFloat, y: Any) -> Any:
        if unrounded(x) is None:
            return getattr(Tensor, f"__i{name}__")(x, y)
        result = getattr(x, f"__{name}__")(y)
        if result is NotImplemented or result._node.type != x._node.type:
            return result
        rebind(x, node_of(result))
        if (exact := unrounded(result)) is not None:
            x._rounded, x._unrounded = x._node, exact
        return x

    return method


def _width(dtype: Dtype) -> int:
    return dtype.itemsize


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(WeakFloat, f"__{_name}__", _operator(f"__{_name}__"))
    setattr(WeakFloat, f"__r{_name}__", _operator(f"__r{_name}__"))
    setattr(WeakFloat, f"__i{_name}__", _in_place(_name))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs"):
    setattr(WeakFloat, f"__{_name}__", _operator(f"__{_name}__"))
