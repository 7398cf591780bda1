"""Sizes that vary: integer expressions that stand where a shape or an attribute has an integer.

Each has a `hint`, its value at the sizes that were met first. Code that orders sizes gets the
answer for the hints, and that answer becomes one of the `conditions`. Whatever the code made is
then right for all sizes that meet them.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from pullback._base.settings import logger

# The numbers of some atoms, in order, stand for their product.
_Monomial: TypeAlias = tuple[int, ...]
_Polynomial: TypeAlias = dict[_Monomial, int]


class NotFixedError(Exception):
    """Some code needs the value of a size that varies."""


class Atom(NamedTuple):
    """`function(*arguments)`. One with no function is the variable whose number it holds."""

    function: Callable[..., Any] | None
    arguments: tuple[Any, ...]
    hint: Any


def _ordering(function: Callable[[Any, Any], bool]) -> Callable[[Size, Any], bool]:
    def compare(self: Size, other: Any) -> bool:
        if not isinstance(other, Size | int | float):
            return NotImplemented  # type: ignore[no-any-return]
        return bool(decided(call(function, self, other)))

    return compare


class Size:
    """A polynomial in the atoms of its `sizes`. A constant one is a plain `int` instead.

    Equal polynomials are one object, so `==` and truth say only what holds at every size. Code
    that finds two sizes unequal, or one nonzero, must also be right where they are not.
    """

    __slots__ = ("hint", "sizes", "terms")

    def __init__(self, sizes: Sizes, terms: _Polynomial, hint: Any) -> None:
        self.sizes, self.terms, self.hint = sizes, terms, hint

    def __add__(self, other: Any) -> Any:
        return self.sizes.combined(_sum, self, other)

    def __mul__(self, other: Any) -> Any:
        return self.sizes.combined(_product, self, other)

    def __sub__(self, other: Any) -> Any:
        return self.sizes.combined(_difference, self, other)

    def __rsub__(self, other: Any) -> Any:
        return self.sizes.combined(_difference, other, self)

    def __floordiv__(self, other: Any) -> Any:
        return self.sizes.combined(_quotient, self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return self.sizes.combined(_quotient, other, self)

    def __mod__(self, other: Any) -> Any:
        return self.sizes.combined(_remainder, self, other)

    def __rmod__(self, other: Any) -> Any:
        return self.sizes.combined(_remainder, other, self)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __index__(self) -> int:
        raise NotFixedError(f"The size {self} is not fixed.")

    __radd__, __rmul__ = __add__, __mul__
    __lt__, __le__ = _ordering(operator.lt), _ordering(operator.le)
    __gt__, __ge__ = _ordering(operator.gt), _ordering(operator.ge)

    def __repr__(self) -> str:
        return self.sizes.text(self)


class Sizes:
    """Some variables, the expressions in them, and the answers that have been given about those."""

    kind = Size

    def __init__(self) -> None:
        self.variables: list[Any] = []
        self.names: list[str] = []
        self.atoms: list[Atom] = []
        self.conditions: dict[Size, Any] = {}  # Each expression must have this value.
        self._known: dict[Any, Any] = {}

    def variable(self, hint: int, name: str = "") -> Any:
        self.names.append(name or f"n{len(self.names)}")
        self.variables.append(self._atom(Atom(None, (len(self.variables),), hint)))
        return self.variables[-1]

    def decide(self, expression: Size) -> Any:
        return self.conditions.setdefault(expression, expression.hint)

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Size:
        key = function, *map(_key, arguments)
        if (found := self._known.get(key)) is None:
            atom = Atom(function, arguments, function(*map(hint_of, arguments)))
            found = self._known[key] = self._atom(atom)
        return found

    def combined(self, rule: Callable[..., _Polynomial], one: Any, other: Any) -> Any:
        if type(one) not in _INTEGERS and not is_size(one):
            return NotImplemented
        if type(other) not in _INTEGERS and not is_size(other):
            return NotImplemented
        key = rule, _key(one), _key(other)
        if (found := self._known.get(key)) is None:
            found = self._known[key] = self.of(rule(self, self._terms(one), self._terms(other)))
        return found

    def of(self, terms: _Polynomial) -> Any:
        terms = {monomial: factor for monomial, factor in sorted(terms.items()) if factor}
        if not any(terms):
            return terms.get((), 0)
        if (found := self._known.get(key := tuple(terms.items()))) is None:
            hint = sum(
                math.prod([self.atoms[n].hint for n in monomial], start=factor)
                for monomial, factor in terms.items()
            )
            found = self._known[key] = self.kind(self, terms, hint)
        return found

    def text(self, size: Size) -> str:
        def written(x: Any) -> str:
            return self.text(x) if is_size(x) else str(x)

        def atom(number: int) -> str:
            function, arguments, _ = self.atoms[number]
            if function is None:
                return self.names[int(arguments[0])]
            return f"{function.__name__}({', '.join(map(written, arguments))})"

        parts = [
            "*".join([str(factor)] * (factor != 1 or not monomial) + list(map(atom, monomial)))
            for monomial, factor in reversed(size.terms.items())
        ]
        return " + ".join(parts).replace("+ -", "- ")

    def _atom(self, atom: Atom) -> Size:
        self.atoms.append(atom)
        terms: _Polynomial = {(len(self.atoms) - 1,): 1}
        made = self._known[tuple(terms.items())] = self.kind(self, terms, atom.hint)
        return made

    def _terms(self, x: Any) -> _Polynomial:
        if not is_size(x):
            return {(): int(x)} if x else {}
        if x.sizes is not self:
            raise NotFixedError(f"The size {self.text(x)} is from another trace.")
        terms: _Polynomial = x.terms
        return terms


_INTEGERS = (int, bool)


def _key(x: Any) -> Any:
    return (id(x),) if is_size(x) else (type(x), x)


def _sum(_: Sizes, one: _Polynomial, other: _Polynomial) -> _Polynomial:
    total = {x: one.get(x, 0) + other.get(x, 0) for x in one | other}
    return {monomial: factor for monomial, factor in total.items() if factor}


def _difference(sizes: Sizes, one: _Polynomial, other: _Polynomial) -> _Polynomial:
    return _sum(sizes, one, {monomial: -factor for monomial, factor in other.items()})


def _product(_: Sizes, one: _Polynomial, other: _Polynomial) -> _Polynomial:
    total: _Polynomial = {}
    for ours, factor in one.items():
        for theirs, other_factor in other.items():
            monomial = tuple(sorted(ours + theirs))
            total[monomial] = total.get(monomial, 0) + factor * other_factor
    return total


def _leading(terms: _Polynomial) -> _Monomial:
    return max(terms, key=lambda monomial: (len(monomial), monomial[::-1]))


def _quotient(sizes: Sizes, dividend: _Polynomial, divisor: _Polynomial) -> _Polynomial:
    """Long division. The floor of what it leaves becomes an atom."""
    if not divisor:
        raise ZeroDivisionError("integer division or modulo by zero")
    first, whole, left = _leading(divisor), dict[_Monomial, int](), dict[_Monomial, int]()
    while dividend:
        rest, factor = list(monomial := _leading(dividend)), dividend[monomial]
        if factor % divisor[first] or any(rest.count(n) < first.count(n) for n in first):
            left = _sum(sizes, left, taken := {monomial: factor})
        else:
            for number in first:
                rest.remove(number)
            whole = _sum(sizes, whole, step := {tuple(rest): factor // divisor[first]})
            taken = _product(sizes, step, divisor)
        dividend = _difference(sizes, dividend, taken)
    if not left:
        return whole
    return _sum(sizes, whole, sizes._terms(call(quotient, sizes.of(left), sizes.of(divisor))))


def _remainder(sizes: Sizes, dividend: _Polynomial, divisor: _Polynomial) -> _Polynomial:
    whole = _quotient(sizes, dividend, divisor)
    return _difference(sizes, dividend, _product(sizes, whole, divisor))


def quotient(dividend: Any, divisor: Any) -> Any:
    """A divisor is zero only for work that is empty, and so never runs."""
    return dividend // divisor if is_size(divisor) or divisor else 0


def is_size(x: Any) -> bool:
    return issubclass(type(x), Size)


def vary(*numbers: Any) -> bool:
    return any(map(is_size, numbers))


def same(one: Any, other: Any) -> bool:
    """Whether sizes, or tuples of them, are equal at every size. It sets no condition."""
    return hash(one) == hash(other) and bool(one == other)


def hint_of(x: Any) -> Any:
    return x.hint if is_size(x) else x


def typical(x: int) -> int:
    """Return a value for choices that affect speed alone. They need no condition."""
    return hint_of(x) or 1 if is_size(x) else x


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return a pure function of sizes, which is put off while any varies."""
    for each in arguments:
        if is_size(each):
            return each.sizes.call(function, arguments)
    return function(*arguments)


def decided(x: Any) -> Any:
    """Return a size's hint, on the condition that it has that value."""
    return x.sizes.decide(x) if is_size(x) else x


def smaller(one: int, other: int) -> int:
    least: int = one if one is other else call(min, one, other)
    return least


def larger(one: int, other: int) -> int:
    most: int = one if one is other else call(max, one, other)
    return most


def ceiling(dividend: int, divisor: int) -> int:
    return (dividend + (divisor - 1)) // divisor


def common_factor(x: Any) -> int:
    """Return the greatest number that always divides a size."""
    return math.gcd(*x.terms.values()) if is_size(x) else int(x)


def by_divisibility(x: Any) -> tuple[int, int]:
    """A key that sorts each size after those that always divide it."""
    return (len(first := _leading(x.terms)), abs(x.terms[first])) if is_size(x) else (0, x)


@dataclasses.dataclass(frozen=True, slots=True)
class Span:
    """A `range` with sizes in it. Make one with `span`, and measure either with `length_of`."""

    start: int
    length: int
    step: int

    @property
    def stop(self) -> int:
        return self.start + self.length * self.step

    def __getitem__(self, index: int) -> int:
        return self.start + (index + self.length if index < 0 else index) * self.step

    def __bool__(self) -> bool:
        return bool(self.length)

    def __len__(self) -> int:
        return operator.index(self.length)

    def __iter__(self) -> Any:
        return iter(range(self.start, self.stop, self.step))


def span(*bounds: int) -> range:
    """Like `range`, but a size may be among the bounds, if they do not cross."""
    if not vary(*bounds):
        return range(*bounds)
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return counted(start, ceiling(stop - start if step > 0 else start - stop, abs(step)), step)


def counted(start: int, length: int, step: int = 1) -> range:
    if vary(start, length, step):
        return Span(start, length, step)  # type: ignore[return-value]
    return range(start, start + length * step, step)


def length_of(positions: range | Span) -> int:
    return positions.length if isinstance(positions, Span) else len(positions)


class Values:
    """What expressions come to at some values of their variables, which may be other sizes."""

    def __init__(self, sizes: Sizes, variables: list[Any]) -> None:
        self.sizes, self.variables = sizes, variables
        self._known: dict[int, Any] = {}  # By the ids of sizes, which `sizes` keeps alive.
        self._atoms: dict[int, Any] = {}

    def __call__(self, x: Any) -> Any:
        if not is_size(x) or x.sizes is not self.sizes:
            return x
        if (value := self._known.get(id(x))) is None:
            for monomial, factor in x.terms.items():
                term = math.prod(map(self._atom, monomial), start=factor)
                value = term if value is None else value + term
            self._known[id(x)] = value
        return value

    def meet_the_conditions(self) -> bool:
        """A condition is looked at only if those before it hold, as the code that set it was."""
        for expression, answer in self.sizes.conditions.items():
            if self(expression) != answer:
                text = self.sizes.text(expression)
                logger.debug("At sizes %s, %s is not %s", self.variables, text, answer)
                return False
        return True

    def _atom(self, number: int) -> Any:
        if (value := self._atoms.get(number)) is None:
            function, arguments, _ = self.sizes.atoms[number]
            if function is None:
                value = self.variables[arguments[0]]
            elif function is quotient:
                value = quotient(*map(self, arguments))
            else:
                value = call(function, *map(self, arguments))
            self._atoms[number] = value
        return value
