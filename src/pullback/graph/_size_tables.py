"""Free sizes as JSON: a table for each graph that has any, and polynomials in its atoms."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from pullback._base.source import Source
from pullback._graph.sizes import is_size, quotient
from pullback._graph.traced_sizes import COMPARISONS, power
from pullback._tensor.applying import MOST_AXES
from pullback.graph import _attributes
from pullback.graph._attributes import item, require
from pullback.graph._sizes import RELATIONS, CheckedValues, Condition, FreeSizes, possible

_ON_INTEGERS = (quotient, min, max)
_ROUNDING = (math.floor, math.ceil, round)
_ON_FLOATS = (operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv)
_FUNCTIONS: dict[str, Any] = {
    x.__name__: x for x in (*_ON_INTEGERS, *_ROUNDING, *_ON_FLOATS, operator.mod, power)
}
_MOST_ATOMS = 10_000


class TableWriter:
    def __init__(self, sizes: FreeSizes) -> None:
        self._sizes = sizes
        # A comparison is part of no size.
        stored = [n for n, atom in enumerate(sizes.atoms) if atom.function not in COMPARISONS]
        self._numbers = {number: position for position, number in enumerate(stored)}

    def terms(self, size: Any) -> list[list[int]]:
        require(size.sizes is self._sizes, "it holds a size from another trace")
        return [[factor, *map(self._numbers.__getitem__, x)] for x, factor in size.terms.items()]

    def table(self, place: Callable[[Source], int]) -> dict[str, Any]:
        atoms = []
        for function, arguments, hint in map(self._sizes.atoms.__getitem__, self._numbers):
            if function is None:
                atoms.append(["axis", self._sizes.names[arguments[0]], hint])
            else:
                atoms.append(
                    [function.__name__, *(_attributes.encode(x, self.terms) for x in arguments)]
                )
        kept = self._sizes.kept.values()
        conditions = [[self.terms(x.size), x.relation, place(x.source)] for x in kept]
        return {"atoms": atoms, "conditions": conditions}


class TableReader:
    def __init__(self, table: Any, places: Sequence[Source]) -> None:
        self.sizes, self._atoms = FreeSizes(), list[Any]()
        require(len(table["atoms"]) <= _MOST_ATOMS, f"a graph may have {_MOST_ATOMS:,} sizes")
        for name, *arguments in table["atoms"]:
            atom = self._axis(*arguments) if name == "axis" else self._call(name, arguments)
            self._atoms.append(possible(atom, atom.hint))
        example = CheckedValues(self.sizes, [x.hint for x in self.sizes.variables])
        for terms, relation, place in table["conditions"]:
            require(relation in RELATIONS, "a condition is malformed")
            condition = Condition(self.size(terms), relation, item(places, place, "place"))
            require(condition.holds(example), "its example breaks one of its conditions")
            self.sizes.kept[id(condition.size), relation] = condition

    def size(self, terms: Any) -> Any:
        match terms:
            case [[1, number]]:
                return item(self._atoms, number, "size")
        total: Any = 0
        for factor, *numbers in terms:
            atoms = [item(self._atoms, number, "size") for number in numbers]
            are_integers = type(factor) is int and all(type(x.hint) is int for x in atoms)
            require(are_integers and len(atoms) <= 2 * MOST_AXES, "a size is malformed")
            total += math.prod(atoms, start=possible(factor, 0))
        require(is_size(total), "a size is malformed")
        return possible(total, 0)

    def _axis(self, name: Any, example: Any) -> Any:
        is_name = type(name) is str and name.isidentifier() and name not in self.sizes.names
        require(is_name and type(example) is int and example > 0, "a free axis is malformed")
        return self.sizes.variable(example, name)

    def _call(self, name: Any, data: list[Any]) -> Any:
        require(name in _FUNCTIONS, f"a size cannot be computed by {name!r:.40}")
        function = _FUNCTIONS[name]
        arguments = tuple(_attributes.decode(each, (), (), self.size) for each in data)
        kinds = {x.__class__ for x in arguments}
        require(
            len(arguments) == (1 if function in _ROUNDING else 2)
            and any(map(is_size, arguments))
            and kinds <= ({int} if function in _ON_INTEGERS else {int, float, bool}),
            "a size is malformed",
        )
        atom = self.sizes.unsimplified(function, arguments)
        require(type(atom.hint) in (int, float), "a size is no real number")
        return atom
