"""Finding the delimiter, the header and the footer of a CSV file.

A row is skipped as a title, or taken for the header, only if nothing suggests that it is data.
"""

import collections
import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pullback.data._column import MISSING_MARKS, Column
from pullback.data._csv.numbers import is_number
from pullback.data._csv.rows import SPACE, Row, rows_of
from pullback.data._errors import DataError

NO_DELIMITER = "\0"
_BY_SUFFIX = {".csv": ",", ".tsv": "\t", ".tab": "\t", ".psv": "|"}
_BARE_COMMA = re.compile(r"(?<!\d),(?! )|,(?![ \d])")  # Neither in a number nor in a sentence.
_FILE_NAME = re.compile(r".+(\.[a-zA-Z][a-zA-Z0-9]{2,3})")
_TOTAL = re.compile(r"(grand )?(totals?|totale|totaal|sum|summe|gesamt)\W*", re.IGNORECASE)
_MOST_CATEGORIES, _ROUNDING = 20, 5e-3


def delimiter_of(lines: list[str], path: Path) -> str:
    """Take the one that cuts most rows into equally many cells. In a tie, the suffix decides."""
    named = next(
        (_BY_SUFFIX[x] for x in map(str.lower, path.suffixes[::-1]) if x in _BY_SUFFIX), ""
    )
    even = {each: _even_rows(lines, each, path) for each in "\t;|,"}
    best = max(even, key=even.__getitem__)
    # One row among others does not show a delimiter.
    if not even[best] or even[best] == 1 < len(list(rows_of(lines, best, path, strict=False))):
        return named or ","
    if named == ",":
        # Spreadsheets also put semicolons and tabs in such a file, round cells that hold commas.
        if best == "|":
            return "," if 2 * even[","] >= even[best] else best
        return "," if even[","] == even[best] and any(map(_BARE_COMMA.search, lines)) else best
    return named if named and (even[named] or even[best] < len(lines)) else best


def _even_rows(lines: list[str], delimiter: str, path: Path) -> int:
    widths = collections.Counter(row.width for row in rows_of(lines, delimiter, path, strict=False))
    return max((count for width, count in widths.items() if width > 1), default=0)


def is_one_column(
    lines: list[str],
    rows: list[Row],
    delimiter: str,
    header: int | None,
    names: Sequence[str] | None,
) -> bool:
    """Say whether the delimiters below a header of one cell are part of the cells' text."""
    if delimiter == "\t":
        return False
    if names is not None:
        return len(names) == 1 and all(row.width == len(row.cells) for row in rows)
    rows = [row for row in rows if row.number >= (header or 0)]
    if not rows or rows[0].width > 1 or header:
        return bool(rows) and rows[0].width == 1
    place = _widest_start(rows)
    if place and _has_title(rows, place):
        return False
    # Rows that are as regular as a table's may be one under a title, which `header_of` asks about.
    is_regular = place and len({row.width for row in rows[place:]}) == 1
    return not is_regular or all(
        _is_one_value(lines[row.number - 1], delimiter) for row in rows[1:]
    )


def _is_one_value(line: str, delimiter: str) -> bool:
    """It is a number, or has a space after each delimiter and none before, as a sentence does."""
    bare = f" {re.escape(delimiter)}|{re.escape(delimiter)}(?! )"
    return is_number(line.strip()) or not re.search(bare, line)


def header_of(rows: list[Row], header: int | None, path: Path) -> tuple[int, list[str]]:
    """Return the number of the header's row, and the names of the columns."""
    if not rows:
        raise DataError(f"{path} is empty.")
    if header is None:
        place = _widest_start(rows)
        header, hint = rows[place].number, "Pass header= with the row that names the columns"
        if _is_data(rows[place:]):
            start = rows[place].cells[:5]
            raise DataError(
                f"{path} seems to have no header: row {header} begins with {start}.",
                hint=f"{hint}, or names=[...] if there is none.",
            )
        if place and not _has_title(rows, place):
            raise DataError(
                f"Row {rows[0].number} of {path} has fewer cells than row {header}, so it may be a "
                "title, or the header of cells that hold the delimiter.",
                hint=f"{hint}: header={rows[0].number} or header={header}.",
            )
    for row in rows:
        if row.number == header:
            return header, [cell.strip(SPACE) for cell in row.cells]
    raise DataError(f"header={header}, but that row of {path} is empty.")


def _widest_start(rows: list[Row]) -> int:
    """Titles and notes are narrower than the table. In a tie, the wider rows are the table."""
    counts = collections.Counter(len(row.cells) for row in rows)
    usual = max(counts, key=lambda width: (counts[width], width))
    return next(place for place, row in enumerate(rows) if len(row.cells) >= usual)


def _has_title(rows: list[Row], place: int) -> bool:
    """Say whether something sets the rows before `place` apart from a table that starts there."""
    gaps = [b.number - a.number for a, b in itertools.pairwise(rows[place - 1 : place + 2])]
    return (
        any(_names_numbers(*column) for column in _columns(rows[place:]))
        or gaps[0] > gaps[-1]
        or all(
            row.cells[0].startswith(("#", "sep=")) or len(row.cells) == 1 < row.width
            for row in rows[:place]
        )
    )


def _is_data(rows: list[Row]) -> bool:
    """Say whether the first row looks like those below it."""
    columns = _columns(rows)
    if 2 * sum(is_number(top) for top, _ in columns) >= len(columns):
        return True
    if any(_names_numbers(*column) for column in columns):
        return False
    return any(_belongs(*column) for column in columns)


def _columns(rows: list[Row]) -> list[tuple[str, list[str]]]:
    """Return each cell of the first row that is not empty, with those below it."""
    columns = itertools.zip_longest(*(row.cells for row in rows), fillvalue="")
    trimmed = ([cell.strip(SPACE) for cell in column] for column in columns)
    return [(top, list(filter(None, below))) for top, *below in trimmed if top]


def _names_numbers(top: str, below: list[str]) -> bool:
    is_word = not is_number(top) and top.lower() not in MISSING_MARKS
    below = [cell for cell in below if cell.lower() not in MISSING_MARKS]
    return is_word and 2 * sum(map(is_number, below)) > len(below)


def _belongs(top: str, below: list[str]) -> bool:
    """It is a number above numbers, one of a few categories, or a date, code or file name."""
    if top in below and len(set(below)) <= _MOST_CATEGORIES:
        return True
    form = "0" if top.lower() in MISSING_MARKS else _form(top)
    return ("0" in form or form != top) and 2 * sum(_form(cell) == form for cell in below) > len(
        below
    )


def _form(cell: str) -> str:
    if file := _FILE_NAME.fullmatch(cell):
        return file[1].lower()
    return "0" if is_number(cell) else re.sub(r"\d+", "0", cell)


def require_no_totals(columns: dict[str, Column]) -> None:
    """Refuse a last row that is labelled as a total, and has the sum of a column."""
    texts = [x.text for x in columns.values() if x.text is not None]
    # A label that other rows have too is a category.
    if not any(_TOTAL.fullmatch(str(x[-1])) and x[-1] not in x[:-1] for x in texts):
        return
    for name, column in columns.items():
        above = column.numbers[:-1][column.is_number[:-1]]
        is_sum = math.isclose(above.sum(dtype=float), column.numbers[-1], rel_tol=_ROUNDING)
        if column.is_number[-1] and is_sum and np.count_nonzero(above) > 1:
            raise DataError(
                f"In {column.origin.place(-1)}, column {name!r} is the total of the rows above.",
                hint="Pass footer=1 to leave that row out, or footer=0 if it is a sample.",
            )
