"""What is true of an integer size whatever its variables are, given that none is below 1."""

import collections
import math
from fractions import Fraction
from typing import Any

from pullback._graph.sizes import Atom, is_size, quotient

_Terms = dict[tuple[int, ...], Any]
# Past these it gives up: the `min`s and `max`es that are tried both ways, and the terms at a time.
_MOST_CASES, _MOST_TERMS = 6, 1024


def lower_bound(size: Any) -> float:
    """Return a number that a traced size is never below, which may be minus infinity."""
    if not is_size(size):
        return size  # type: ignore[no-any-return]
    known: dict[int, float] = size.sizes.lower_bounds
    if id(size) not in known:
        known[id(size)] = _least(size.terms, size.sizes.atoms, frozenset(), _MOST_CASES)
    return known[id(size)]


def _least(terms: _Terms, atoms: list[Atom], done: frozenset[int], cases: int) -> float:
    """Replace the atoms from the last to the first, since one is made of those before it."""
    while left := {number for monomial in terms for number in monomial} - done:
        done |= {number := max(left)}
        atom = atoms[number]
        is_alone = all(monomial == (number,) for monomial in terms if number in monomial)
        if is_alone and cases and atom.function in (min, max):
            each = [_replaced(terms, number, argument) for argument in atom.arguments]
            pick = min if (atom.function is min) == (terms[number,] > 0) else max
            return pick(_least(case, atoms, done, cases - 1) for case in each)
        if is_alone and has_fixed_divisor(atom):
            # `a // b` lies between `(a - b + 1) / b` and `a / b`. Take whichever gives less.
            dividend, divisor = atom.arguments
            lost = divisor - 1 if terms[number,] > 0 else 0
            terms = _replaced(terms, number, dividend - lost, Fraction(1, divisor))
        elif (lowest := _of_atom(atom)) > -math.inf and len(terms) <= _MOST_TERMS:
            terms = _shifted(terms, number, lowest)
        else:
            return -math.inf
    if any(factor < 0 for monomial, factor in terms.items() if monomial):
        return -math.inf
    return math.ceil(terms.get((), 0))  # type: ignore[no-any-return]


def has_fixed_divisor(atom: Atom) -> bool:
    return atom.function is quotient and type(atom.arguments[1]) is int and atom.arguments[1] > 0


def _of_atom(atom: Atom) -> float:
    if atom.function is None:
        return min(int(atom.hint), 1)
    if type(atom.hint) is not int or atom.function not in (quotient, min, max):
        return -math.inf
    one, other = map(lower_bound, atom.arguments)
    if atom.function is not quotient:
        return atom.function(one, other)  # type: ignore[no-any-return]
    if has_fixed_divisor(atom) and one > -math.inf:
        return one // other
    return 0 if min(one, other) >= 0 else -math.inf


def _replaced(terms: _Terms, number: int, size: Any, scale: Any = 1) -> _Terms:
    """Put `size * scale` for an atom that has a term to itself."""
    total = collections.Counter[tuple[int, ...]](terms)
    scale *= total.pop((number,))
    for monomial, factor in size.terms.items() if is_size(size) else [((), size)]:
        total[monomial] += factor * scale
    return {monomial: factor for monomial, factor in total.items() if factor}


def _shifted(terms: _Terms, number: int, lowest: float) -> _Terms:
    """Let an atom stand for its excess over `lowest`, which is not negative."""
    total = collections.Counter[tuple[int, ...]]()
    for monomial, factor in terms.items():
        rest, power = [n for n in monomial if n != number], monomial.count(number)
        for kept in range(power + 1):
            key = tuple(sorted(rest + [number] * kept))
            total[key] += factor * math.comb(power, kept) * lowest ** (power - kept)
    return {monomial: factor for monomial, factor in total.items() if factor}
