"""Sizes as a traced function sees them: they pass for integers, and every answer is a condition."""

import math
import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback._base.source import library_files
from pullback._graph.bounds import lower_bound
from pullback._graph.sizes import Size, Sizes, call, decided, hint_of, is_size, larger, smaller

COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq)
_DIVIDING = (operator.truediv, operator.floordiv, operator.mod)
_BEYOND_ANY_SIZE = 2**62


def _arithmetic(function: Callable[..., Any], exact: Any = None, is_reversed: bool = False) -> Any:
    """Integers make `exact` polynomials. Anything else is computed as written, once it is known."""

    def method(self: Size, other: Any) -> Any:
        if not is_size(other) and isinstance(other, np.integer):
            other = int(other)
        if isinstance(other, np.ndarray | np.generic):
            return function(other, decided(self)) if is_reversed else function(decided(self), other)
        if type(hint_of(other)) not in (int, bool, float):
            return NotImplemented
        pair = (other, self) if is_reversed else (self, other)
        if not is_free(self) and (
            function is power or (function in _DIVIDING and is_size(pair[1]))
        ):
            hints = list(map(hint_of, pair))
            decided(call(_gives, _kind_of(function, *hints), function, *pair))
            function(*hints)  # It raises if the plain call did.
        if exact and float not in (type(self.hint), type(hint_of(other))):
            return exact(self, other)
        return call(function, *pair)

    return method


def _kind_of(function: Callable[..., Any], *numbers: Any) -> type:
    """At other sizes a division may raise, and a power may be a float or a complex number."""
    try:
        return type(function(*numbers))
    except ArithmeticError as error:
        return type(error)


def _gives(kind: type, function: Callable[..., Any], *numbers: Any) -> bool:
    return _kind_of(function, *numbers) is kind


def _fixing(function: Callable[..., Any]) -> Any:
    return lambda self, *others: function(decided(self), *map(decided, others))


def _whole(function: Callable[[Any], int]) -> Any:
    return lambda self: self if type(self.hint) is int else call(function, self)


def _power(size: Size, exponent: Any) -> Any:
    if type(exponent) is int and 0 <= exponent <= 4:
        return math.prod([size] * exponent)
    return call(power, size, exponent)


def power(base: Any, exponent: Any) -> Any:
    if type(base) is type(exponent) is int and (abs(base) - 1).bit_length() * exponent > 2**20:
        raise OverflowError("a power of sizes is too large")
    return base**exponent


class TracedSize(Size):
    """It may also be a float, such as `1 / size`. What needs its value fixes it at its hint."""

    __slots__ = ()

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
    __pow__ = _arithmetic(power, _power)
    __rpow__ = _arithmetic(power, None, True)

    __index__, __int__, __float__ = _fixing(operator.index), _fixing(int), _fixing(float)
    __floor__, __ceil__ = _whole(math.floor), _whole(math.ceil)
    __trunc__ = _fixing(math.trunc)
    __and__ = __rand__ = _fixing(operator.and_)
    __or__ = __ror__ = _fixing(operator.or_)
    __lshift__, __rshift__ = _fixing(operator.lshift), _fixing(operator.rshift)
    bit_length = _fixing(int.bit_length)

    def __round__(self, digits: int | None = None) -> Any:
        return _whole(round)(self) if digits is None else round(decided(self), digits)

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any = None) -> Any:
        return self

    __copy__ = __deepcopy__

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        other = other.item() if isinstance(other, np.number) else other
        if not isinstance(other, int | float):
            return NotImplemented
        return bool(decided(call(operator.eq, self, other)))

    def __bool__(self) -> bool:
        return not self == 0  # noqa: SIM201

    def __hash__(self) -> int:
        """A miss in one of our caches is harmless. In the user's set or dict it is an answer."""
        return id(self) if _is_asked_by_us() else hash(decided(self))

    def __repr__(self) -> str:
        is_named = _is_asked_by_us() or is_free(self)
        return self.sizes.text(self) if is_named else repr(decided(self))

    def __format__(self, specification: str) -> str:
        is_named = (_is_asked_by_us() or is_free(self)) and not specification
        return self.sizes.text(self) if is_named else format(decided(self), specification)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*map(decided, inputs), **options)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(decided(self), dtype)


def _is_asked_by_us() -> bool:
    code = sys._getframe(2).f_code
    if (file := code.co_filename) == "<string>":  # Dataclasses have their methods there.
        return code.co_name in ("__hash__", "__repr__")
    return library_files[file] or file == weakref.__file__


class TracedSizes(Sizes):
    """Its first conditions are that no variable is below 1. What follows from those needs none.

    If it `specialises`, the trace makes the very choices that a plain call makes, each on a
    condition, and so rounds alike. Otherwise it takes the path that is right for the most sizes.
    """

    kind = TracedSize
    specialises = True

    def __init__(self) -> None:
        super().__init__()
        self._simplified: dict[Size, Any] = {}
        self.lower_bounds: dict[int, float] = {}  # By the ids of sizes.

    def variable(self, hint: int, name: str = "") -> Any:
        variable = super().variable(hint, name)
        self.conditions[self.unsimplified(operator.ge, (variable, min(hint, 1)))] = True
        return variable

    def unsimplified(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Size:
        return super().call(function, arguments)

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        size = self.unsimplified(function, arguments)
        if (found := self._simplified.get(size)) is None:
            found = self._simplified[size] = _simplified(size, function, arguments)
        return found


def _simplified(size: Size, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    if function is operator.mul and type(arguments[0]) is int and arguments[0] == 1:
        return arguments[1]
    if function not in (*COMPARISONS, min, max) or {x.__class__ for x in arguments} != {int}:
        return size
    one, other = arguments
    low, high = lower_bound(one - other), -lower_bound(other - one)
    if function not in COMPARISONS:
        ordered = (other, one) if low >= 0 else (one, other) if high <= 0 else None
        return size if ordered is None else ordered[function is max]
    if any(not is_size(x) and abs(x) >= _BEYOND_ANY_SIZE for x in arguments):
        return size.hint
    is_open = low <= 0 <= high and low != high if function is operator.eq else False
    return size if is_open or function(low, 0) != function(high, 0) else function(low, 0)


def shortcut(compare: Callable[[Any, Any], bool], one: int, other: int) -> bool:
    """Whether to take a path for a special case, where the general one is right as well."""
    answer = call(compare, one, other)
    return bool(answer.sizes.specialises and decided(answer) if is_size(answer) else answer)


def coincide(one: Sequence[int], other: Sequence[int]) -> bool:
    """Whether to skip an op that does nothing if these sizes are equal.

    A gradient adds up in another order without the op, so a replay must skip it where a call does.
    """
    if len(one) != len(other):
        return False
    differences = []
    for ours, theirs in zip(one, other, strict=True):
        if is_size(difference := ours - theirs):
            differences.append(difference)
        elif difference:
            return False
    return not differences or (not is_free(differences[0]) and decided(call(_zeros, *differences)))


def _zeros(*numbers: int) -> bool:
    return not any(numbers)


def is_free(size: Any) -> bool:
    """Whether a size varies in a trace that is to be right for as many sizes as it can."""
    return is_size(size) and not size.sizes.specialises


def for_choice(size: Any) -> Any:
    """Return what to compare to choose among paths that are right at every size."""
    return size.hint if is_free(size) else size


def for_rounds(size: int) -> int:
    """Return a length for which to unroll a loop that doubles its reach. More rounds do no harm."""
    return 2**31 if is_free(size) and size < 2**31 else size


def at_most(size: int, limit: int) -> int:
    if shortcut(operator.le, size, limit):
        return size
    return limit if shortcut(operator.gt, size, limit) else smaller(size, limit)


def at_least(size: int, limit: int) -> int:
    if shortcut(operator.ge, size, limit):
        return size
    return limit if shortcut(operator.lt, size, limit) else larger(size, limit)
