"""What is true of an integer size whatever its variables are, given that none is below 1."""

import collections
import math
from fractions import Fraction
from typing import Any

from pullback._graph.sizes import Atom, is_size, quotient

_Terms = dict[tuple[int, ...], Any]


def lower_bound(size: Any) -> float:
    """Return a number that a size is never below, which may be minus infinity.

    The atoms are replaced from the last to the first, since one is made of those before it.
    """
    if not is_size(size):
        return size  # type: ignore[no-any-return]
    terms, done = dict(size.terms), set[int]()
    while left := {number for monomial in terms for number in monomial} - done:
        done.add(number := max(left))
        atom = size.sizes.atoms[number]
        is_alone = all(monomial == (number,) for monomial in terms if number in monomial)
        if is_alone and _has_fixed_divisor(atom):
            terms = _without_rounding(terms, number, *atom.arguments)
        elif (lowest := _of_atom(atom)) > -math.inf:
            terms = _shifted(terms, number, lowest)
        else:
            return -math.inf
    if any(factor < 0 for monomial, factor in terms.items() if monomial):
        return -math.inf
    return math.ceil(terms.get((), 0))  # type: ignore[no-any-return]


def _has_fixed_divisor(atom: Atom) -> bool:
    return atom.function is quotient and type(atom.arguments[1]) is int and atom.arguments[1] > 0


def _of_atom(atom: Atom) -> float:
    if atom.function is None:
        return min(int(atom.hint), 1)
    if type(atom.hint) is not int or atom.function not in (quotient, min, max):
        return -math.inf
    one, other = map(lower_bound, atom.arguments)
    if atom.function is not quotient:
        return atom.function(one, other)  # type: ignore[no-any-return]
    if _has_fixed_divisor(atom) and one > -math.inf:
        return one // other
    return 0 if min(one, other) >= 0 else -math.inf


def _without_rounding(terms: _Terms, number: int, dividend: Any, divisor: int) -> _Terms:
    """`a // b` lies between `(a - b + 1) / b` and `a / b`. Take whichever gives less."""
    total = collections.Counter[tuple[int, ...]](terms)
    share: Any = Fraction(total.pop((number,)), divisor)
    total.update({monomial: factor * share for monomial, factor in dividend.terms.items()})
    total[()] -= max(share, 0) * (divisor - 1)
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
