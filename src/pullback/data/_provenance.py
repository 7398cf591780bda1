"""Checking arrays that were computed from tables, and so have lost the names of their columns.

An excerpt of each array that a table hands out is kept. A column of another array is recognised
only if it agrees with one of those row for row, by more than chance. Data is refused only for what
its recognised columns prove, and is never changed.
"""

import itertools
import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from pullback._base.errors import warn
from pullback._graph.types import Array
from pullback.data._errors import DataError
from pullback.data._fields import holds_numbers
from pullback.data._names import Categories, Columns, named, names_of, positions

_KEPT_ROWS, _SEARCHED_CELLS = 1024, 2**19
_MOST_EXCERPTS, _MOST_CELLS = 1024, 2**22
_EVIDENCE = 16  # So many rows, or so many turns of a column, do not agree by chance.
_RARE_VALUES = 4

_ORDER_HINT = "Before you make arrays, choose the columns in one order: table[training.columns]."
_CODES_HINT = "Give both the same codes: table.encode(name, training.categories(name))."


class _Excerpt(NamedTuple):
    columns: Columns
    length: int
    rows: Array  # Those at `_kept_rows(length)`.


class _Alignment(NamedTuple):
    """These rows of a source are those rows of the excerpts of tables with `length` rows."""

    length: int
    source_rows: Array
    excerpt_rows: Array
    is_proven: bool


class _Candidate(NamedTuple):
    """A table's column that an array's may be, with the category that each value stands for."""

    name: str
    meanings: dict[float, Any]


class _Match(NamedTuple):
    place: int
    column: _Candidate
    is_telling: bool  # Whether it turns so often that it alone shows the alignment to be right.
    rare_values: int


_excerpts: dict[Any, _Excerpt] = {}  # Oldest first.


def handed_out(array: Array, columns: Columns) -> Array:
    """Name an array that a table has made, and keep an excerpt of it."""
    rows = _matrix(array, _kept_rows(len(array)))
    key = tuple(columns.items()), len(array), zlib.crc32(rows.tobytes())
    is_new = _excerpts.pop(key, None) is None
    _excerpts[key] = _Excerpt(columns, len(array), rows)
    if is_new:
        cells = sum(each.rows.size for each in _excerpts.values())
        while len(_excerpts) > _MOST_EXCERPTS or (cells > _MOST_CELLS and len(_excerpts) > 2):
            cells -= _excerpts.pop(next(iter(_excerpts))).rows.size
    return named(array, columns)


def require_agreement(fields: Mapping[Any, Any], training: Mapping[Any, Any]) -> None:
    """Check the fields that both sources have, unless they have names to be matched by."""
    ours, theirs = (
        {key: x for key, x in each.items() if holds_numbers(x) and x.size}
        for each in (fields, training)
    )
    keys = [
        key
        for key in ours
        if key in theirs and ours[key][0].size == theirs[key][0].size
        if not (names_of(ours[key]) and names_of(theirs[key]))
    ]
    if not keys or not _excerpts:
        return
    own, other = _recognised(ours, keys), _recognised(theirs, keys)
    for key in keys:
        if any(own[key]) and any(other[key]):
            _require_one_order(own[key], other[key])
            _require_same_codes(ours[key], own[key], other[key])
        else:
            _warn_of_tables_that_differ(ours[key], theirs[key])


def _require_one_order(ours: list[list[_Candidate]], theirs: list[list[_Candidate]]) -> None:
    own, other = ([{x.name for x in column} for column in each] for each in (ours, theirs))
    in_both = set().union(*own) & set().union(*other)
    for place, (first, second) in enumerate(zip(own, other, strict=True)):
        if first and second and not first & second and (first <= in_both or second <= in_both):
            fault = (
                f"Column {place} holds {min(first)!r} in this data, but {min(second)!r} in the "
                "training data."
            )
            if not _is_shifted(own, other):
                raise DataError(fault, hint=_ORDER_HINT)
            warn(f"{fault} That is right only for a window that slides over the columns.")
            return


def _is_shifted(ours: list[set[str]], theirs: list[set[str]]) -> bool:
    """Whether the columns that both have are all the same number of places apart."""
    own, other = (
        {name: place for place, names in enumerate(each) if len(names) == 1 for name in names}
        for each in (ours, theirs)
    )
    shifts = {own[name] - other[name] for name in own.keys() & other.keys()}
    both_have_more = own.keys() - other.keys() and other.keys() - own.keys()
    return bool(both_have_more) and len(shifts) == 1 and 0 not in shifts


def _require_same_codes(
    array: Array, ours: list[list[_Candidate]], theirs: list[list[_Candidate]]
) -> None:
    for place, (own, other) in enumerate(zip(ours, theirs, strict=True)):
        if not (own and other and all(x.meanings for x in own + other)):
            continue
        used = np.unique(_rounded(array.reshape(len(array), -1)[:, place])).tolist()
        pairs = list(itertools.product(own, other))
        if not all(clashes := [_clash(used, *pair) for pair in pairs]):
            continue
        if all(_share_a_category(*pair) for pair in pairs):
            raise DataError(clashes[0], hint=_CODES_HINT)
        # They may be spelled in another way, or be new on purpose, as people to recognise are.
        warn(f"{clashes[0]} The two have no category in common.")


def _share_a_category(ours: _Candidate, theirs: _Candidate) -> bool:
    own, other = (tuple(dict.fromkeys(x.meanings.values())) for x in (ours, theirs))
    return any(place is not None for place in positions(own, other))


def _clash(values: list[float], ours: _Candidate, theirs: _Candidate) -> str:
    for value in values if ours.name == theirs.name else ():
        own, other = ours.meanings.get(value), theirs.meanings.get(value)
        if own is not None and other is not None and positions((own,), (other,)) != [0]:
            return (
                f"In column {ours.name!r}, {value:g} stands for {own!r} in this data, but for "
                f"{other!r} in the training data."
            )
    return ""


def _warn_of_tables_that_differ(array: Array, training: Array) -> None:
    """Nothing is known of these arrays, so tables that could have given them prove nothing."""
    layouts = (
        {tuple(x.columns.items()) for x in _excerpts.values() if _could_give(x, each)}
        for each in (array, training)
    )
    for ours, theirs in itertools.product(*([dict(x) for x in each] for each in layouts)):
        if ours.keys() == theirs.keys():
            is_in_order = list(ours) == list(theirs)
            if not is_in_order or any(_codes_differ(ours[x], theirs[x]) for x in ours):
                warn(
                    f"Two tables have the columns {list(ours)!r:.200} "
                    f"{'with other codes' if is_in_order else 'in another order'}. If this data "
                    "and the training data were computed from them, they do not agree. "
                    + (_CODES_HINT if is_in_order else _ORDER_HINT)
                )
                return


def _could_give(excerpt: _Excerpt, array: Array) -> bool:
    if len(array) > excerpt.length or array[0].size != len(excerpt.columns):
        return False
    pairs = zip(_matrix(array, _kept_rows(len(array))).T, excerpt.columns.values(), strict=True)
    return all(not categories or len(np.unique(x)) <= len(categories) for x, categories in pairs)


def _codes_differ(ours: Categories | None, theirs: Categories | None) -> bool:
    places = enumerate(positions(ours, theirs)) if ours and theirs else ()
    return any(place not in (None, code) for code, place in places)


def _recognised(fields: dict[Any, Array], keys: list[Any]) -> dict[Any, list[list[_Candidate]]]:
    """Return what each column of some fields may be. All fields help, as they share their rows."""
    found: dict[Any, list[list[_Candidate]]] = {
        key: [[] for _ in range(fields[key][0].size)] for key in keys
    }
    for key in keys:
        if (names := names_of(fields[key])) and names.still_fit(fields[key]):
            found[key] = [[_Candidate(x, _codes(y))] for x, y in names.columns.items()]
    unnamed = [key for key in keys if not any(found[key])]
    for alignment in _alignments(list(fields.values())) if unnamed else ():
        matches = {key: list(_matches(array, alignment)) for key, array in fields.items()}
        if alignment.is_proven or _is_beyond_chance(matches):
            for key in unnamed:
                for match in matches[key]:
                    found[key][match.place].append(match.column)
    return found


def _is_beyond_chance(matches: dict[Any, list[_Match]]) -> bool:
    """A few rows are enough if they have the same values, and those are not just small counts."""
    every = {(key, x.place): x for key, each in matches.items() for x in each}.values()
    is_telling = any(x.is_telling for each in matches.values() for x in each)
    return is_telling or sum(x.rare_values for x in every) >= _RARE_VALUES


def _alignments(arrays: list[Array]) -> Iterator[_Alignment]:
    """The rows are a whole table's, in order, or else are found by their values in a matrix."""
    count = len(arrays[0])
    if any(each.length == count for each in _excerpts.values()):
        yield _Alignment(count, _kept_rows(count), np.arange(len(_kept_rows(count))), False)
    for array in arrays:
        width = array[0].size
        alike = [
            x for x in _excerpts.values() if x.rows.shape[1] == width > 1 and x.length >= count
        ]
        if not alike:
            continue
        rows = _matrix(array, np.arange(min(count, _SEARCHED_CELLS // width + 1)))
        # With the columns shifted against each other, any row that is found is found by chance.
        shifted = np.stack([np.roll(x, place) for place, x in enumerate(rows.T)], axis=1)
        ours, by_chance = _places(rows), _places(shifted)
        for excerpt in alike:
            theirs = _places(excerpt.rows)
            shared = [row for row in theirs if row in ours]
            if len(shared) >= 2 * len(theirs.keys() & by_chance) + _EVIDENCE:
                own, other = (np.array([each[row] for row in shared]) for each in (ours, theirs))
                yield _Alignment(excerpt.length, own, other, True)


def _matches(array: Array, alignment: _Alignment) -> Iterator[_Match]:
    """Yield each place at which the array has a table's column, as it is or scaled."""
    excerpts = [x for x in _excerpts.values() if x.length == alignment.length]
    if array[0].size * len(alignment.source_rows) > _MOST_CELLS:  # Such as images.
        return
    ours, places = _matrix(array, alignment.source_rows), dict[bytes, list[int]]()
    for place, (trend, _) in enumerate(_trends(ours)):
        places.setdefault(trend, []).append(place)
    for excerpt in excerpts:
        theirs = excerpt.rows[alignment.excerpt_rows]
        columns = zip(excerpt.columns.items(), theirs.T, _trends(theirs), strict=True)
        for (name, categories), values, (trend, is_telling) in columns:
            for place in places.get(trend, ()):
                meanings = _codes(categories)
                if np.array_equal(ours[:, place], values):
                    rare = np.setdiff1d(values, np.arange(-1, max(excerpt.length, _EVIDENCE) + 1))
                    yield _Match(place, _Candidate(name, meanings), is_telling, len(rare))
                elif is_telling:
                    pairs = zip(ours[:, place].tolist(), values.tolist(), strict=True)
                    meanings = {x: meanings[code] for x, code in pairs if code in meanings}
                    yield _Match(place, _Candidate(name, meanings), True, 0)


def _trends(matrix: Array) -> list[tuple[bytes, bool]]:
    """Return where each column rises and falls, which no scale changes, and if it often turns."""
    signs = (matrix[1:] > matrix[:-1]).astype(np.int8) - (matrix[1:] < matrix[:-1])
    turns = np.count_nonzero(signs[1:] != signs[:-1], axis=0)
    return [
        (min(column.tobytes(), (-column).tobytes()), count >= _EVIDENCE)
        for column, count in zip(signs.T, turns.tolist(), strict=True)
    ]


def _codes(categories: Categories | None) -> dict[float, Any]:
    return dict(enumerate(categories or ()))


def _places(matrix: Array) -> dict[bytes, int]:
    """Return the place of each row that occurs once."""
    places: dict[bytes, int] = {}
    for place, row in enumerate(map(np.ndarray.tobytes, matrix)):
        places[row] = -1 if row in places else place
    return {row: place for row, place in places.items() if place >= 0}


def _kept_rows(length: int) -> Array:
    return np.arange(0, length, length // _KEPT_ROWS + 1)


def _matrix(array: Array, rows: Array) -> Array:
    return _rounded(array[rows].reshape(len(rows), math.prod(array.shape[1:])))


def _rounded(array: Array) -> Array:
    with np.errstate(over="ignore"):
        return array.astype(np.float32)
