"""A table's column, which remembers where each cell came from so that an error can name it."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pullback._base.errors import ShapeError, warn
from pullback._graph.types import Array
from pullback._tensor import dtypes
from pullback.data._errors import DataError

# How a missing number is written, in lower case. Among text, these are words like any other.
MISSING_MARKS = ("na", "n/a", "#n/a", "nan", "null", "none", "?", "-")


@dataclass(frozen=True, eq=False)
class Origin:
    """For each cell, the name of its source and its row there, from 1. Row 0 means none."""

    sources: Array
    rows: Array

    @staticmethod
    def of(source: str, count: int) -> Origin:
        return Origin(np.broadcast_to(np.array(source, object), count), np.arange(1, count + 1))

    def take(self, rows: Array) -> Origin:
        return Origin(self.sources[rows], self.rows[rows])

    def place(self, row: int) -> str:
        return f"row {self.rows[row]} of {self.sources[row]}"


@dataclass(frozen=True, eq=False)
class Column:
    """Numbers or text. A bad cell is an error only when it is used, so it can be dropped first.

    `numbers` counts where `is_number` is true. `text` holds None for an empty cell, and is itself
    None if the column has nothing but numbers and empty cells.
    """

    numbers: Array
    is_number: Array
    text: Array | None
    is_text: bool
    origin: Origin

    @staticmethod
    def of(values: Any, name: str, origin: Origin) -> Column:
        """Make a column of an array or sequence, in which None, NaN and masked cells are empty."""
        ragged = isinstance(values, list | tuple) and not all(np.isscalar(x) for x in values)
        mixed = isinstance(values, list | tuple) and any(isinstance(x, str) for x in values)
        cells = np.fromiter(values, object) if ragged or mixed else np.array(values)
        if cells.shape != origin.rows.shape:
            raise ShapeError(
                f"Column {name!r} has shape {cells.shape}, but needs one value for each of "
                f"{len(origin.rows)} rows."
            )
        empty = np.ma.getmaskarray(values) if np.ma.isMA(values) else np.zeros(len(cells), bool)
        if cells.dtype.kind in "biuf":
            return Column(cells, ~empty & ~np.isnan(cells), None, False, origin)
        empty = empty | np.array([x is None or (np.isscalar(x) and x != x) for x in cells], bool)
        kinds = int | float | np.integer | np.floating | np.bool
        is_number = ~empty & np.array([isinstance(x, kinds) for x in cells], bool)
        numbers = [x if good else 0 for x, good in zip(cells, is_number, strict=True)]
        text = [None if gone else str(x) for x, gone in zip(cells, empty, strict=True)]
        return Column.of_text(np.array(text, object), np.array(numbers), is_number, origin)

    @staticmethod
    def of_text(text: Array, numbers: Array, is_number: Array, origin: Origin) -> Column:
        """A column is text if it has more words than numbers. If not, its words are mistakes."""
        column = Column(numbers, is_number, text, False, origin)
        words = np.count_nonzero(~is_number & ~column.missing())
        return replace(column, is_text=bool(words > np.count_nonzero(is_number)))

    def missing(self) -> Array:
        missing = ~self.is_number
        if self.text is not None:
            marks = () if self.is_text else MISSING_MARKS
            missing[missing] = [x is None or x.lower() in marks for x in self.text[missing]]
        return missing

    def as_numbers(self, name: str, rows: slice = slice(None)) -> Array:
        numbers, good = self.numbers[rows], self.is_number[rows]
        if numbers.dtype.kind == "f":
            good = good & (np.abs(numbers) <= np.finfo(dtypes.default_float()).max)
        self._require(good, name, rows)
        return numbers.copy()

    def as_text(self, name: str, rows: slice = slice(None)) -> Array:
        text = self._all_text(rows)
        self._require(text != np.array(None), name, rows)
        return text.astype(np.dtypes.StringDType())

    def values(self, name: str, rows: slice = slice(None)) -> Array:
        return self.as_text(name, rows) if self.is_text else self.as_numbers(name, rows)

    def filled(self, value: float | str, name: str) -> Column:
        missing = self.missing()
        if not missing.any():
            return self
        if self.is_text != isinstance(value, str):
            kind = "text" if self.is_text else "numbers"
            raise DataError(f"Column {name!r} holds {kind}, so it cannot be filled with {value!r}.")
        text = None if self.text is None else np.where(missing, str(value), self.text)
        if self.is_text:
            return replace(self, text=text)
        numbers = np.where(missing, np.array(value), self.numbers)  # As an array, it widens them.
        return replace(self, numbers=numbers, is_number=self.is_number | missing, text=text)

    def _all_text(self, rows: slice = slice(None)) -> Array:
        if self.text is not None:
            return self.text[rows]
        return np.where(
            self.is_number[rows], self.numbers[rows].astype(str).astype(object), np.array(None)
        )

    def _require(self, good: Array, name: str, rows: slice) -> None:
        if good.all():
            return
        row = (rows.start or 0) + int(np.argmin(good))
        mend = "Mend it, or use table.drop_missing() or table.fill_missing(value)."
        if self.origin.rows[row] == 0:
            raise DataError(
                f"Column {name!r} has no value in row {row + 1}: the join found no match for it.",
                hint=mend,
            )
        text = None if self.text is None else self.text[row]
        if self.is_number[row]:
            fault, mend = f"holds {self.numbers[row]}, beyond {dtypes.default_float()},", ""
        elif self.missing()[row]:
            fault = "is empty" if text is None else f"holds {text!r}, a missing value,"
        else:
            fault = f"holds {text!r:.80}, which is not a number,"
            mend = f"If it is meant as text, use table.encode({name!r}) or table.drop({name!r})."
            if text and text.lstrip("+-").replace(",", "").replace(".", "").isdecimal():
                mend = (
                    "In a CSV file, remove thousands separators or pass decimal=. If it is stored "
                    f"as text, convert it with table.text({name!r}).astype(float)."
                )
        others = np.count_nonzero(~good) - 1
        raise DataError(
            f"Column {name!r} {fault} in {self.origin.place(row)}."
            + (f" Bad cells in later rows: {others}." if others else ""),
            hint=mend,
        )


def warn_of_lookalikes(name: str, categories: Sequence[str]) -> None:
    """Single letters of another case, as in a set of handwriting, are meant to differ."""
    seen: dict[str, str] = {}
    for text in categories:
        plain = unicodedata.normalize("NFKC", text).rstrip(".")
        other = seen.setdefault(plain.casefold() if len(plain) > 1 else plain or text, text)
        if other != text:
            warn(
                f"Column {name!r} has both {other!a} and {text!a}, which count as two categories. "
                "If they are one, spell them alike. If not, pass categories= to encode."
            )
            return


def take(columns: dict[str, Column], rows: Array) -> dict[str, Column]:
    # Columns from one source share their origin, and go on sharing it.
    origins = {each: each.take(rows) for each in {column.origin for column in columns.values()}}
    return {
        name: Column(
            column.numbers[rows],
            column.is_number[rows],
            None if column.text is None else column.text[rows],
            column.is_text,
            origins[column.origin],
        )
        for name, column in columns.items()
    }


def concatenate(tables: Sequence[dict[str, Column]]) -> dict[str, Column]:
    origins: dict[tuple[Origin, ...], Origin] = {}
    result = {}
    for name in tables[0]:
        parts = [table[name] for table in tables]
        if (theirs := tuple(part.origin for part in parts)) not in origins:
            origins[theirs] = Origin(
                np.concatenate([each.sources for each in theirs]),
                np.concatenate([each.rows for each in theirs]),
            )
        has_text = any(part.text is not None for part in parts)
        result[name] = Column(
            np.concatenate([part.numbers for part in parts]),
            np.concatenate([part.is_number for part in parts]),
            np.concatenate([part._all_text() for part in parts]) if has_text else None,
            any(part.is_text for part in parts),
            origins[theirs],
        )
    return result


def with_empty_row(columns: dict[str, Column]) -> dict[str, Column]:
    """Add the row that a left join takes where nothing matches."""
    nowhere = Origin(np.array([""], object), np.array([0]))
    empty = Column(np.zeros(1, bool), np.zeros(1, bool), None, False, nowhere)
    return concatenate([columns, dict.fromkeys(columns, empty)])
