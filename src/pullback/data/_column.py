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
from pullback.data._names import Categories, positions

# How a missing number is written, in lower case. Among text, these are words like any other.
MISSING_MARKS = (
    *("na", "n/a", "nan", "null", "none", "?", "-", "\u2013", "\u2014"),
    *("#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"),
)
_STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")
# Short texts take 16 bytes each in this, and about 60 as Python's strings.
_TEXT = np.dtypes.StringDType(na_object=None)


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

    `numbers` counts where `is_number` is true. `text` has each cell as it was written, or None for
    an empty one, and is itself None if the numbers never were text. The numbers of an encoded
    column are positions in `categories`.
    """

    numbers: Array
    is_number: Array
    text: Array | None
    is_text: bool
    origin: Origin
    categories: Categories | None = None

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
        column = Column(numbers, is_number, text.astype(_TEXT), False, origin)
        words = np.count_nonzero(~is_number & ~column.missing())
        return replace(column, is_text=bool(words > np.count_nonzero(is_number)))

    def missing(self) -> Array:
        missing = ~self.is_number
        if self.text is not None:
            marks = () if self.is_text else MISSING_MARKS
            missing[missing] = [
                x is None or x.lower() in marks for x in self.text[missing].tolist()
            ]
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

    def labels(self, name: str) -> tuple[list[Any], list[Any]]:
        """Return each cell as a category, and the distinct ones in order.

        They are numbers if that loses nothing of how the cells are written, and otherwise text.
        """
        self._require(~self.missing(), name, slice(None))
        if self.text is None:
            cells = self.as_numbers(name).tolist()
            return cells, sorted(set(cells))
        cells, values = self.text.tolist(), self.values_by_text()
        if self.is_text:
            return cells, sorted(values)
        if all(_is_plain(*each) for each in values.items()):
            numbers = {text: int(x) if text.isdecimal() else x for text, x in values.items()}
            spellings = {text.lower() for text in values}
            if len(set(numbers.values())) == len(spellings):
                return [numbers[text] for text in cells], sorted(set(numbers.values()))
        return cells, sorted(values, key=lambda x: (values[x] is None, values[x] or 0, x))

    def values_by_text(self) -> dict[str, Any]:
        """Return each distinct text with its number, or with None if it is a word."""
        numbers = np.where(self.is_number, self.numbers.astype(object), np.array(None))
        return dict(zip(self._all_text().tolist(), numbers.tolist(), strict=True))

    def encoded(self, name: str, categories: Sequence[Any] | None) -> Column:
        """Among `categories`, a text stands for cells written so, and a number for its value."""
        cells, own = self.labels(name)
        if categories is None:
            warn_of_lookalikes(name, own)
        known = tuple(own if categories is None else categories)
        codes = {category: code for code, category in enumerate(known)}
        if categories is None:
            found = [codes[cell] for cell in cells]
        else:
            values = self.values_by_text()
            by_text = {text: codes.get(text, codes.get(x, -1)) for text, x in values.items()}
            found = [by_text[text] for text in self._all_text().tolist()]
        if -1 in found:
            raise DataError(
                f"Column {name!r} holds {cells[(row := found.index(-1))]!r} in "
                f"{self.origin.place(row)}, which is not among {list(codes)!r:.200}."
            )
        return Column(
            np.array(found, np.int64), np.ones(len(found), bool), None, False, self.origin, known
        )

    def recoded(self, categories: Categories) -> Column:
        """Number an encoded column's categories as these are, and any others after them."""
        assert self.categories is not None
        pairs = zip(self.categories, positions(self.categories, categories), strict=True)
        categories += tuple(own for own, place in pairs if place is None)
        codes = np.array(positions(self.categories, categories))
        return replace(self, numbers=recode(self.numbers, codes), categories=categories)

    def filled(self, value: float | str, name: str) -> Column:
        missing = self.missing()
        if not missing.any():
            return self
        if self.is_text != isinstance(value, str):
            kind = "text" if self.is_text else "numbers"
            raise DataError(f"Column {name!r} holds {kind}, so it cannot be filled with {value!r}.")
        text = None
        if self.text is not None:
            alike = (
                self.text[:0]
                if self.is_text
                else self.text[self.is_number & (self.numbers == value)]
            )
            text = np.where(
                missing, np.array(alike[0] if len(alike) else str(value), _TEXT), self.text
            )
        if self.is_text:
            return replace(self, text=text)
        numbers = np.where(missing, np.array(value), self.numbers)  # As an array, it widens them.
        return replace(self, numbers=numbers, is_number=self.is_number | missing, text=text)

    def _all_text(self, rows: slice = slice(None)) -> Array:
        if self.text is not None:
            return self.text[rows].astype(object)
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
                    "In a CSV file, it must have the decimal mark of its column. If it is stored "
                    f"as text, convert it with table.text({name!r}).astype(float)."
                )
            elif not self.is_text:
                mend = (
                    "Write it as a plain number, such as -1.5. If the row is a note or gives "
                    f"units, leave it out. {mend}"
                )
        others = np.count_nonzero(~good) - 1
        raise DataError(
            f"Column {name!r} {fault} in {self.origin.place(row)}."
            + (f" Bad cells in later rows: {others}." if others else ""),
            hint=mend,
        )


def _is_plain(text: str, number: float | None) -> bool:
    if number is None or text.lower() in ("true", "false"):
        return number is not None
    return text == str(number) or (
        float(number).is_integer() and text in (f"{int(number)}", f"{int(number)}.0")
    )


def recode(numbers: Array, codes: Array) -> Array:
    """Replace each number by its entry in `codes`. A filling, such as -1, has none and stays."""
    is_code = np.isin(numbers, np.arange(len(codes)))
    return np.where(is_code, codes[np.where(is_code, numbers, 0).astype(int)], numbers).astype(
        numbers.dtype
    )


def warn_of_lookalikes(name: str, categories: Sequence[Any]) -> None:
    """Single letters of another case, as in a set of handwriting, are meant to differ."""
    seen: dict[str, str] = {}
    for text in (each for each in categories if isinstance(each, str)):
        plain = unicodedata.normalize("NFKC", text).translate(_STRAIGHT).rstrip(".")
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
            column.categories,
        )
        for name, column in columns.items()
    }


def concatenate(tables: Sequence[dict[str, Column]]) -> dict[str, Column]:
    origins: dict[tuple[Origin, ...], Origin] = {}
    result = {}
    for name in tables[0]:
        parts, categories = [table[name] for table in tables], None
        for place, part in enumerate(parts):
            if part.categories is not None:
                parts[place] = part.recoded(categories or ())
                categories = parts[place].categories
        if (theirs := tuple(part.origin for part in parts)) not in origins:
            origins[theirs] = Origin(
                np.concatenate([each.sources for each in theirs]),
                np.concatenate([each.rows for each in theirs]),
            )
        has_text = any(part.text is not None for part in parts)
        result[name] = Column(
            np.concatenate([part.numbers for part in parts]),
            np.concatenate([part.is_number for part in parts]),
            np.concatenate([part._all_text() for part in parts]).astype(_TEXT)
            if has_text
            else None,
            any(part.is_text for part in parts),
            origins[theirs],
            categories,
        )
    return result


def join_keys(ours: Column, theirs: Column, name: str) -> tuple[list[Any], list[Any]]:
    """Return the cells of two columns in a form that is equal where they mean the same."""
    if ours.categories is not None and theirs.categories is not None:
        theirs = theirs.recoded(ours.categories)
    (our_cells, our_labels), (their_cells, their_labels) = ours.labels(name), theirs.labels(name)
    if not any(isinstance(each, str) for each in our_labels[:1] + their_labels[:1]):
        return our_cells, their_cells
    spellings = [{x: text for text, x in each.values_by_text().items()} for each in (ours, theirs)]
    has_codes = len(spellings[0]) < len(our_labels) or len(spellings[1]) < len(their_labels)
    if has_codes or any(None in each for each in spellings):
        return ours._all_text().tolist(), theirs._all_text().tolist()
    if ours.text is not None and theirs.text is not None:
        for number, text in spellings[0].items():
            other = spellings[1].get(number, text)
            if other != text and not (_is_plain(text, number) and _is_plain(other, number)):
                raise DataError(
                    f"Column {name!r} has {text!r} in one table and {other!r} in the other, which "
                    "may be one number or two codes.",
                    hint=f"In both, assign the column table[{name!r}] to join by number, or "
                    f"table.text({name!r}) to join by text.",
                )
    return ours.numbers.tolist(), theirs.numbers.tolist()


def with_empty_row(columns: dict[str, Column]) -> dict[str, Column]:
    """Add the row that a left join takes where nothing matches."""
    nowhere = Origin(np.array([""], object), np.array([0]))
    empty = Column(np.zeros(1, bool), np.zeros(1, bool), None, False, nowhere)
    return concatenate([columns, dict.fromkeys(columns, empty)])
