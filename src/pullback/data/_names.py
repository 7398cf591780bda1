"""What the columns and the class numbers of an array stand for.

A table hands out plain NumPy arrays, which have no room for that. So it is kept here, for as long
as each of them lives.
"""

import weakref
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pullback._graph.types import Array

Categories = tuple[Any, ...]
# The columns of a matrix or the one of a vector, each with its categories if it is encoded.
Columns = Mapping[str, Categories | None]

_ROWS_CHECKED = 256


class Names(NamedTuple):
    columns: Columns
    checksum: int

    def still_fit(self, array: Array) -> bool:
        """Say whether the array seems to be as it was when it got these names."""
        return _checksum(array) == self.checksum


_known: dict[int, Names] = {}


def named(array: Array, columns: Columns) -> Array:
    _known[id(array)] = Names(columns, _checksum(array))
    weakref.finalize(array, _known.pop, id(array), None).atexit = False
    return array


def names_of(array: Any) -> Names | None:
    return _known.get(id(array))


def rows_with_names(array: Array, rows: Array) -> Array:
    """Return `array[rows]`, which has the array's names."""
    return _with_names_of(array, array[rows])


def stacked_with_names(arrays: list[Array]) -> Array:
    """Return the rows of arrays that agree with the first, with its names."""
    return _with_names_of(arrays[0], np.concatenate(arrays))


def _with_names_of(array: Array, result: Array) -> Array:
    if (names := names_of(array)) is not None:
        named(result, names.columns)
        if not names.still_fit(array):
            _known[id(result)] = names
    return result


def positions(categories: Categories, among: Categories) -> list[int | None]:
    """Find each category. A number also finds the text that spells it, and the other way round."""
    places = {str(each): place for place, each in enumerate(among)}
    exact = {each: place for place, each in enumerate(among)}
    return [exact.get(each, places.get(str(each))) for each in categories]


def _checksum(array: Array) -> int:
    return zlib.crc32(array[:: len(array) // _ROWS_CHECKED + 1].tobytes())
