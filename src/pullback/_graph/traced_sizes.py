"""Sizes as a traced function sees them: they pass for integers, and every answer is a condition."""

import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback._base.source import library_files
from pullback._graph.sizes import Size, Sizes, call, decided, hint_of, is_size


def _arithmetic(function: Callable[..., Any], exact: Any = None, is_reversed: bool = False) -> Any:
    """Integers make `exact` polynomials. Anything else is computed as written, once it is known."""

    def method(self: Size, other: Any) -> Any:
        if not is_size(other) and isinstance(other, np.integer):
            other = int(other)
        if type(hint_of(other)) not in (int, bool, float):
            return NotImplemented
        if exact and float not in (type(self.hint), type(hint_of(other))):
            return exact(self, other)
        return call(function, other, self) if is_reversed else call(function, self, other)

    return method


def _fixing(function: Callable[..., Any]) -> Any:
    return lambda self, *others: function(decided(self), *others)


class TracedSize(Size):
    """It may also be a float, such as `1 / size`. What needs its value fixes it at its hint."""

    __slots__ = ()
    __array_ufunc__ = None

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`isinstance` asks this too."""
        return type(self.hint)

    __add__ = _arithmetic(operator.add, Size.__add__)
    __radd__ = _arithmetic(operator.add, Size.__add__, True)
    __sub__ = _arithmetic(operator.sub, Size.__sub__)
    __rsub__ = _arithmetic(operator.sub, Size.__rsub__, True)
    __mul__ = _arithmetic(operator.mul, Size.__mul__)
    __rmul__ = _arithmetic(operator.mul, Size.__mul__, True)
    __floordiv__ = _arithmetic(operator.floordiv, Size.__floordiv__)
    __rfloordiv__ = _arithmetic(operator.floordiv, Size.__rfloordiv__, True)
    __mod__ = _arithmetic(operator.mod, Size.__mod__)
    __rmod__ = _arithmetic(operator.mod, Size.__rmod__, True)
    __truediv__ = _arithmetic(operator.truediv)
    __rtruediv__ = _arithmetic(operator.truediv, None, True)
    __pow__ = _arithmetic(operator.pow)
    __rpow__ = _arithmetic(operator.pow, None, True)

    __index__, __int__, __float__ = _fixing(operator.index), _fixing(int), _fixing(float)
    __round__, __format__ = _fixing(round), _fixing(format)

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        if not isinstance(other, int | float | np.number):
            return NotImplemented
        return bool(decided(call(operator.eq, self, other)))

    def __bool__(self) -> bool:
        return not self == 0  # noqa: SIM201

    def __hash__(self) -> int:
        """A miss in one of our caches is harmless. In the user's set or dict it is an answer."""
        return id(self) if _is_asked_by_us() else hash(decided(self))

    def __repr__(self) -> str:
        return self.sizes.text(self) if _is_asked_by_us() else repr(decided(self))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(decided(self), dtype)


def _is_asked_by_us() -> bool:
    file = sys._getframe(2).f_code.co_filename
    return library_files[file] or file == "<string>"  # Dataclasses have their methods there.


class TracedSizes(Sizes):
    kind = TracedSize
