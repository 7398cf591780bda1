"""Finding the table that an array was computed from.

`np.asarray(table)` has to be a plain array, so whatever NumPy makes of it has no names. A sketch of
each one that a table hands out is therefore kept. Where two sketches have the same columns in
another order or with other codes, arrays without names are traced back to them by their contents.
"""

import collections
import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from pullback._graph.types import Array
from pullback.data._errors import DataError
from pullback.data._fields import holds_numbers
from pullback.data._names import Categories, Names, name, named, names_of, positions

_MOST_CELLS, _MOST_LAYOUTS, _MOST_ALIKE = 2**18, 32, 4
# So many rows in a row identify a slice, and so many are compared at most.
_FEWEST_ROWS, _MOST_ROWS = 16, 256

_count = itertools.count()


@dataclasses.dataclass(eq=False)
class _Sketch:
    columns: Mapping[str, Categories | None]
    length: int
    head: Array  # The first rows.
    age: int

    def may_give(self, matrix: Array) -> bool:
        if len(matrix) > self.length or matrix.shape[1] != len(self.columns):
            return False
        pairs = zip(matrix[:_MOST_ROWS].T, self.columns.values(), strict=True)
        return all(
            not categories or len(set(x.tolist())) <= len(categories) for x, categories in pairs
        )

    def has_rows_of(self, matrix: Array) -> bool:
        """Whether rows were picked from it. Those of one column would be found anywhere."""
        if len(self.columns) < 2 or not self.may_give(matrix):
            return False
        ours = {row.tobytes() for row in _rounded(matrix[:_MOST_ROWS])}
        needed = len(ours) if len(self.head) == self.length else min(len(ours), _FEWEST_ROWS)
        return len(ours.intersection(row.tobytes() for row in self.head)) >= needed


_Origin = tuple[Mapping[str, Any], Names]  # A table's columns, and the names that an array gets.

# By the names and categories, in order, and oldest first.
_sketches: dict[Any, collections.deque[_Sketch]] = {}


def handed_out(array: Array, columns: Mapping[str, Categories | None]) -> Array:
    """Name an array that a table has made, and keep its sketch."""
    matrix, layout = array.reshape(len(array), len(columns)), _layout(columns)
    head = _rounded(matrix[: max(_MOST_CELLS // len(columns), _FEWEST_ROWS)])
    alike = _sketches[layout] = _sketches.pop(layout, collections.deque(maxlen=_MOST_ALIKE))
    alike.append(_Sketch(columns, len(array), head, next(_count)))
    if len(_sketches) > _MOST_LAYOUTS:
        del _sketches[next(iter(_sketches))]
    return named(array, columns)


def trace(array: Any, training: Any) -> None:
    """If two arrays come from tables that differ, name them if their values are still the tables'.

    Otherwise they cannot be put right, and it is an error. Both are left alone unless one is
    recognised, and every table that the other may come from differs from its table.
    """
    pair = array, training
    if all(map(names_of, pair)) or not all(holds_numbers(x) and x.size for x in pair):
        return
    layouts = [each[-1].columns for each in _sketches.values()]
    if not any(itertools.starmap(_conflict, itertools.combinations(layouts, 2))):
        return
    sketches = sorted(itertools.chain(*_sketches.values()), key=lambda sketch: -sketch.age)
    first, second = (_origins(x, sketches) for x in pair)
    options = list(
        itertools.product(
            first or _suspects(array, training, second, sketches),
            second or _suspects(training, array, first, sketches),
        )
    )
    if not options or not all(
        _conflict(ours, theirs) and _conflict(own.columns, other.columns, any_width=True)
        for (ours, own), (theirs, other) in options
    ):
        return
    (ours, own), (theirs, other) = options[0]
    if own.checksum is None or other.checksum is None:
        raise DataError(
            "This data and the training data seem to be computed from two tables that differ: "
            f"one has {_described(ours)!s:.300}, and the other {_described(theirs)!s:.300}.",
            hint="Before you make arrays of them, choose the columns in one order, with "
            "table[training.columns], and give them the same codes, with "
            "table.encode(name, training.categories(name)).",
        )
    name(array, own)
    name(training, other)


def _described(columns: Mapping[str, Categories | None]) -> str:
    return ", ".join(repr(x) + (f" of {list(y)}" if y else "") for x, y in columns.items())


def _origins(array: Array, sketches: list[_Sketch]) -> list[_Origin]:
    """Return the tables in which an array is recognised."""
    if names := names_of(array):
        return [(names.columns, names)]
    matrix = array.reshape(len(array), -1)
    if not (found := [(x, match) for x in sketches if (match := _match(matrix, x))]):
        return [(x.columns, Names(x.columns, None)) for x in sketches if x.has_rows_of(matrix)]
    # Of equally good ones, `max` takes the first, which is the latest.
    sketch, (columns, is_exact) = max(found, key=lambda x: (x[1][1], x[0].may_give(matrix)))
    chosen = {each: sketch.columns.get(each) for each in columns}
    names = Names.of(array, chosen) if is_exact and array.ndim <= 2 else Names(chosen, None)
    return [(sketch.columns, names)]


def _suspects(
    array: Array, other: Array, origins: list[_Origin], sketches: list[_Sketch]
) -> list[_Origin]:
    """Return the tables with the columns of a recognised array that may have given another."""
    matrix, others = (x.reshape(len(x), -1) for x in (array, other))
    return [
        (x.columns, Names(x.columns, None))
        for x in sketches
        if any(x.columns.keys() == columns.keys() for columns, _ in origins) and x.may_give(matrix)
        if len(matrix) + len(others) <= x.length or not (x.has_rows_of(others) or _match(others, x))
    ]


def _match(matrix: Array, sketch: _Sketch) -> tuple[list[str], bool] | None:
    """Find rows in a row, by where each column rises and falls, which scaling does not change.

    Return the name of each column, and whether all the values are still the table's.
    """
    if len(matrix) > sketch.length or len(matrix) < min(_FEWEST_ROWS, sketch.length):
        return None
    ours, names = _rounded(matrix[: min(_MOST_ROWS, len(sketch.head))]), list(sketch.columns)
    own, theirs = _slopes(ours), _slopes(sketch.head)
    # A constant column would be found anywhere.
    telling = sorted((x for x in own if any(x)), key=lambda x: x.count(0))
    starts = {column.find(x) for x in telling[:3] for column in theirs} - {-1}
    best = None
    for start in sorted(starts | {0})[:_FEWEST_ROWS]:
        part = sketch.head[start : start + len(ours)]
        places = _places([x.tobytes() for x in ours.T], [x.tobytes() for x in part.T])
        if None not in places:
            return [names[n] for n in places if n is not None], True
        places = _places(own, [x[start : start + len(ours) - 1] for x in theirs])
        known = [n for n, x in zip(places, own, strict=True) if n is not None and any(x)]
        if best is None and 2 * len(known) > min(len(telling), len(names)):
            best = [f"(column {k})" if n is None else names[n] for k, n in enumerate(places)]
    # A few numbers rise and fall alike by chance.
    return (best, False) if best and ours.size >= _FEWEST_ROWS else None


def _places(ours: list[bytes], theirs: list[bytes]) -> list[int | None]:
    """Find each column. Equal ones are taken in their order."""
    free = collections.defaultdict(list)
    for place, column in reversed(list(enumerate(theirs))):
        free[column].append(place)
    return [free[column].pop() if free[column] else None for column in ours]


def _slopes(matrix: Array) -> list[bytes]:
    signs = (matrix[1:] > matrix[:-1]).astype(np.int8) - (matrix[1:] < matrix[:-1])
    return [column.tobytes() for column in signs.T]


def _rounded(matrix: Array) -> Array:
    with np.errstate(over="ignore"):
        return matrix.astype(np.float32)


def _layout(columns: Mapping[str, Categories | None]) -> Any:
    return tuple(columns.items())


def _conflict(ours: Mapping[str, Any], theirs: Mapping[str, Any], any_width: bool = False) -> bool:
    """Whether a column that both have is in another place, or has other codes."""
    places = {each: place for place, each in enumerate(theirs)}
    for place, (each, categories) in enumerate(ours.items()):
        if each not in places:
            continue
        if places[each] != place and (any_width or len(ours) == len(theirs)):
            return True
        if (
            categories
            and theirs[each]
            and positions(categories, theirs[each]) != [*range(len(categories))]
        ):
            return True
    return False
