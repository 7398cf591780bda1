"""The sizes of a graph's free axes, and what the graph needs of them.

Pullback's own code may compare them, as it does to see that a window fits. The answer is kept as a
condition, which each call must meet. If the user's code asks, the graph would hold only the branch
that the example took, so that is an error. So is any need for a size's plain value.
"""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pullback._base.errors import ShapeError, TracingError
from pullback._base.source import Source, here, is_library
from pullback._graph import sizes as expressions
from pullback._graph import traced_sizes
from pullback._graph.bounds import has_fixed_divisor, lower_bound
from pullback._graph.sizes import Atom, Size, Values, is_size, quotient, same
from pullback._graph.traced_sizes import COMPARISONS, TracedSizes, power

RELATIONS = {">=": operator.ge, ">": operator.gt, "==": operator.eq, "!=": operator.ne}
_SYMBOLS: dict[Any, str] = {
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.truediv: "/",
    operator.floordiv: "//",
    quotient: "//",
    operator.mod: "%",
    power: "**",
    operator.lt: "<",
    operator.le: "<=",
    operator.gt: ">",
    operator.ge: ">=",
    operator.eq: "==",
}
_MACHINERY = {expressions.__file__, traced_sizes.__file__, __file__}
_MOST_TERMS, _LONGEST_TEXT = 256, 200
# Adding this to a size makes it huge, but keeps its remainder by any usual divisor.
_FAR = math.lcm(*range(1, 17)) * 2**10


class FixedSizeError(TracingError, NotImplementedError):
    """A function that depends on the value of a free size in a way that no graph can hold."""


class Condition(NamedTuple):
    """`size` must stand in `relation` to zero, for the op at `source`."""

    size: Any
    relation: str
    source: Source

    def holds(self, values: Values) -> bool:
        return bool(RELATIONS[self.relation](values(self.size), 0))

    def __str__(self) -> str:
        terms, sizes = self.size.terms, self.size.sizes
        if (atom := atom_of(self.size)) and atom.function is operator.sub:
            left, right = atom.arguments
        else:
            left = sizes.of({x: factor for x, factor in terms.items() if factor > 0 and x})
            right = left - self.size
        if is_size(left):
            return f"{left} {self.relation} {right}"
        constant = terms.get((), 0) if type(self.size.hint) is int else left
        return f"{right + constant - left} {self.relation.replace('>', '<')} {constant}"


class FreeSizes(TracedSizes):
    """`kept` holds the conditions. Every variable is also at least 1."""

    specialises = False

    def __init__(self) -> None:
        super().__init__()
        self.kept: dict[tuple[int, str], Condition] = {}
        self._refusal: FixedSizeError | None = None
        self._texts: dict[int, str] = {}

    def decide(self, expression: Size) -> Any:
        """An error waits for `require_free`, since NumPy or the function itself might catch it."""
        atom = atom_of(expression)
        if atom is None or atom.function not in COMPARISONS:
            self._refuse(expression, f"this line needs the value of `{expression}`")
        elif _is_asked_by_the_user():
            self._refuse(expression, f"this line branches on `{expression}`")
        else:
            self.keep(_condition(atom))
        return expression.hint

    def keep(self, condition: Condition) -> None:
        if condition.relation == ">=":
            condition = condition._replace(size=_without_division(condition.size))
        key = id(condition.size), condition.relation
        if key not in self.kept and not self._is_implied(condition):
            self.kept[key] = condition
            if self._fixes(condition):
                self._refuse(condition.size, f"this line needs `{condition}`", condition.source)

    def require_free(self) -> None:
        """Raise unless all that has been traced is right for other sizes too."""
        if self._refusal is not None:
            raise self._refusal
        hints = [variable.hint for variable in self.variables]
        for number, variable in enumerate(self.variables):
            near = [[*hints[:number], variable.hint + n, *hints[number + 1 :]] for n in (1, 2, -1)]
            failed = [self._broken(x) for x in (*near, [n + 1 for n in hints]) if x[number] > 0]
            if all(failed) and (first := failed[0]):
                raise self.error(f"this line needs `{first}`", first.source, variable)

    def require_met(self, values: Values) -> None:
        for condition in self.kept.values():
            if not condition.holds(values):
                given = [f"{x} is {values(x)}" for x in variables_in(condition.size)]
                raise ShapeError(
                    f"This graph needs {condition}, but {' and '.join(given)}.",
                    hint=f"The op that needs it is at {condition.source}."
                    * bool(condition.source.line or condition.source.module_path),
                )

    def error(self, reason: str, source: Source | None, size: Any = None) -> FixedSizeError:
        names = " and ".join(map(str, self.variables if size is None else variables_in(size)))
        return FixedSizeError(
            f"The size of {names} cannot stay free: {reason}.",
            hint="Compute with it in shapes, slices and tensors, as in pb.arange(n) and "
            "pb.cond(pb.asarray(n) > 4, ...), and loop over it with pb.scan.",
            source=source,
        )

    def of(self, terms: dict[tuple[int, ...], int]) -> Any:
        if len(terms) > _MOST_TERMS:
            raise ShapeError(f"A size may be a sum of {_MOST_TERMS} terms, not {len(terms)}.")
        return super().of(terms)

    def text(self, size: Size) -> str:
        """Write a size as Python would compute it."""
        if id(size) not in self._texts:
            parts = [self._term(*term) for term in sorted(size.terms.items(), key=_by_prominence)]
            text = self._atom_text(atom) if (atom := atom_of(size)) else " + ".join(parts)
            text = text.replace("+ -", "- ")
            self._texts[id(size)] = text if len(text) < _LONGEST_TEXT else f"{text[:60]}..."
        return self._texts[id(size)]

    def _term(self, monomial: tuple[int, ...], factor: int) -> str:
        parts = [self._atom_text(self.atoms[number]) for number in monomial]
        if len(parts) > 1 or (parts and factor != 1):
            parts = [
                f"({x})" if self.atoms[n].function in _SYMBOLS else x
                for n, x in zip(monomial, parts, strict=True)
            ]
        parts[:0] = [str(abs(factor))] * (abs(factor) != 1 or not parts)
        return "-" * (factor < 0) + " * ".join(parts)

    def _atom_text(self, atom: Atom) -> str:
        function, arguments, _ = atom
        if function is None:
            return self.names[int(arguments[0])]
        texts = [self.text(x) if is_size(x) else repr(x) for x in arguments]
        if function not in _SYMBOLS:
            return f"{function.__name__}({', '.join(texts)})"
        if function not in COMPARISONS:
            texts = [f"({x})" if " " in x else x for x in texts]
        return f" {_SYMBOLS[function]} ".join(texts)

    def _refuse(self, size: Any, reason: str, source: Source | None = None) -> None:
        self._refusal = self._refusal or self.error(reason, source, size)

    def _is_implied(self, condition: Condition) -> bool:
        size, relation, _ = condition
        if type(size.hint) is not int or relation == "==":
            return False
        recent = list(self.kept.values())[-32:]
        bounds = [x.size for x in recent if x.relation == ">=" and type(x.size.hint) is int]
        sides = [size] if relation == ">=" else [_without_division(x - 1) for x in (size, -size)]
        return any(lower_bound(side - bound) >= 0 for side in sides for bound in bounds)

    def _fixes(self, condition: Condition) -> bool:
        """`n // 2 == 7` does. `n % 2 == 0`, `min(n, 7) == 7` and `n == m` do not."""
        signs = {factor > 0 for monomial, factor in condition.size.terms.items() if monomial}
        far = [variable.hint + _FAR for variable in self.variables]
        return condition.relation == "==" and len(signs) == 1 and not self._holds(condition, far)

    def _broken(self, sizes: Sequence[int]) -> Condition | None:
        others = (x for x in self.kept.values() if x.relation != "==")
        return next((x for x in others if not self._holds(x, sizes)), None)

    def _holds(self, condition: Condition, sizes: Sequence[int]) -> bool:
        try:
            return condition.holds(CheckedValues(self, list(sizes)))
        except ShapeError:
            return False


class CheckedValues(Values):
    """Values that an op can take: of the kind that the example gave, and within 63 bits."""

    def __call__(self, x: Any) -> Any:
        value = super().__call__(x)
        return possible(value, x.hint) if is_size(x) else value

    def _atom(self, number: int) -> Any:
        function, arguments, _ = self.sizes.atoms[number]
        try:
            if function is quotient and same(self(arguments[1]), 0):
                raise ZeroDivisionError("division by zero")
            return possible(super()._atom(number), self.sizes.atoms[number].hint)
        except ArithmeticError as error:
            raise ShapeError(f"This graph cannot compute with these sizes: {error}.") from None


def possible(value: Any, like: Any) -> Any:
    number = value.hint if is_size(value) else value
    if type(number) is not type(like) or (type(number) is int and abs(number) >= 2**63):
        raise ShapeError("At these sizes, a number in this graph is out of range.")
    return value


def atom_of(size: Any) -> Atom | None:
    """Return the atom that a size is, if it is no more than that."""
    match list(size.terms.items()) if is_size(size) else None:
        case [((number,), 1)]:
            return size.sizes.atoms[number]  # type: ignore[no-any-return]
    return None


def variables_in(size: Any) -> list[Any]:
    sizes, seen = size.sizes, set[int]()
    waiting = [size]
    while waiting:
        new = {number for monomial in waiting.pop().terms for number in monomial} - seen
        seen |= new
        waiting += [x for number in new for x in sizes.atoms[number].arguments if is_size(x)]
    return [
        sizes.variables[sizes.atoms[n].arguments[0]]
        for n in sorted(seen)
        if not sizes.atoms[n].function
    ]


def _condition(comparison: Atom) -> Condition:
    function: Callable[..., Any] | None
    function, (left, right), answer = comparison
    if function is operator.eq:
        return Condition(left - right, "==" if answer else "!=", here())
    is_less = (function in (operator.lt, operator.le)) == answer
    size = right - left if is_less else left - right
    if (function in (operator.lt, operator.gt)) != answer:
        return Condition(size, ">=", here())
    return Condition(*((size - 1, ">=") if type(size.hint) is int else (size, ">")), here())


def _without_division(size: Any) -> Any:
    """Return a simpler size of the same sign: `a // 2 - 3 >= 0` says that `a - 6 >= 0`."""
    while is_size(size) and type(size.hint) is int:
        rest = size.terms.get((), 0)
        above, below = atom_of(size - rest), atom_of(rest - size)
        atom = above or below
        if not atom or not has_fixed_divisor(atom):
            break
        dividend, divisor = atom.arguments
        size = dividend + rest * divisor if above else (rest + 1) * divisor - 1 - dividend
    return size


def _is_asked_by_the_user() -> bool:
    frame: Any = sys._getframe()
    # A dataclass's methods are in "<string>".
    while (code := frame.f_code).co_filename in _MACHINERY or (
        code.co_filename,
        code.co_name,
    ) == ("<string>", "__eq__"):
        frame = frame.f_back
    return not is_library(code)


def _by_prominence(term: tuple[tuple[int, ...], int]) -> Any:
    monomial, factor = term
    return factor < 0, -len(monomial), monomial
