"""Reading the numbers in a CSV file, however they set off decimals and thousands."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pullback.data._column import Column, Origin
from pullback.data._errors import DataError

_MINUS = "\u2212\u2013"
_GAPS = " \u00a0\u2009\u202f'\u2019"  # These set off thousands beside either decimal mark.
_OTHER = {".": ",", ",": "."}


def _whole(mark: str) -> str:
    """Groups have three digits, but in India all before the last have two."""
    grouped = f"[1-9][0-9]{{0,2}}([{_GAPS}{_OTHER[mark]}][0-9]{{3}})+"
    indian = "|[1-9][0-9]?(,[0-9]{2})+,[0-9]{3}" * (mark == ".")
    return f"[+{_MINUS}-]?([0-9]+|{grouped}{indian})"


# DuckDB's casts also take 1_000 and 0x10, so these decide what is a number.
_NUMBER = {
    mark: f"({_whole(mark)}([{mark}][0-9]*)?|[+{_MINUS}-]?[{mark}][0-9]+)([eE][+{_MINUS}-]?[0-9]+)?"
    for mark in _OTHER
}


def is_number(cell: str) -> bool:
    return any(re.fullmatch(pattern, cell) for pattern in _NUMBER.values())


class _Counts(NamedTuple):
    """How many of a column's cells are numbers, by the decimal mark that they can have."""

    cells: int
    point: int
    comma: int
    whole: int  # Either, with the same value.
    doubtful: int  # Either, with different values, as 1.250 has.
    example: str  # One that is doubtful.

    @property
    def mark(self) -> str | None:
        return "." if self.point > self.comma else "," if self.comma > self.point else None

    @property
    def are_numbers(self) -> bool:
        return 2 * (self.point + self.comma + self.whole + self.doubtful) >= self.cells


def decimal_marks(
    database: Any, names: Sequence[str], delimiter: str, given: str | None, path: Path
) -> list[str]:
    """Return each column's mark: that of its numbers that have one reading, or else the file's."""
    if given:
        return [given] * len(names)
    columns = _counted(database, len(names))
    shown = {each.mark for each in columns if each.are_numbers and each.mark}
    if delimiter == "," and "." in shown:  # Then "1,2" is a list.
        return ["."] * len(names)
    marks = []
    for name, each in zip(names, columns, strict=True):
        mark = each.mark or (next(iter(shown)) if len(shown) == 1 else None)
        # A program that writes three decimals writes them for every number, and with a point.
        is_fixed_point = "." in each.example and not each.whole and delimiter != ";"
        if not mark and each.doubtful and each.are_numbers and not is_fixed_point:
            raise DataError(
                f"In column {name!r} of {path}, the mark in {each.example!r} may set off decimals "
                "or thousands.",
                hint="Pass decimal='.' or decimal=',' to say which is the decimal mark.",
            )
        marks.append(mark or ".")
    return marks


def _counted(database: Any, width: int) -> list[_Counts]:
    rows = database.execute(
        """SELECT name, count(*),
            count(*) FILTER (point AND NOT comma), count(*) FILTER (comma AND NOT point),
            count(*) FILTER (point AND comma AND NOT marked),
            count(*) FILTER (point AND comma AND marked),
            coalesce(min(cell) FILTER (point AND comma AND marked), '')
        FROM (SELECT name, cell, contains(cell, '.') OR contains(cell, ',') AS marked,
                     regexp_full_match(cell, $point) AS point,
                     regexp_full_match(cell, $comma) AS comma
              FROM cells UNPIVOT (cell FOR name IN (COLUMNS('^c'))))
        GROUP BY name""",
        {"point": _NUMBER["."], "comma": _NUMBER[","]},
    ).fetchall()
    found = {name: _Counts(*counts) for name, *counts in rows}
    return [found.get(f"c{place}", _Counts(0, 0, 0, 0, 0, "")) for place in range(width)]


def parsed_column(database: Any, cell: str, mark: str, origin: Origin) -> Column:
    written = mark + _MINUS + _OTHER[mark] + _GAPS
    # A whole number that is too long for 64 bits is an identifier, which a float would round.
    parsed = database.execute(
        f"""SELECT text,
            CASE WHEN is_whole THEN TRY_CAST(plain AS BIGINT)
                 WHEN lower(text) IN ('true', 'false') THEN (lower(text) = 'true')::BIGINT
            END AS whole,
            CASE WHEN NOT is_whole AND regexp_full_match(text, $number)
                 THEN TRY_CAST(plain AS DOUBLE)
            END AS real
        FROM (SELECT {cell} AS text, regexp_full_match({cell}, $whole) AS is_whole,
                     CASE WHEN regexp_matches({cell}, $to_translate)
                          THEN translate({cell}, $written, '.--') ELSE {cell} END AS plain
              FROM cells)""",
        {
            "number": _NUMBER[mark],
            "whole": _whole(mark),
            "written": written,  # Those with no counterpart go.
            "to_translate": f"[{written.removeprefix('.')}]",  # Translating is slow.
        },
    ).fetchnumpy()
    has_text, is_whole, is_real = (~np.ma.getmaskarray(x) for x in parsed.values())
    numbers = np.ma.filled(parsed["whole"], 0)
    if is_real.any():
        numbers = np.where(is_real, np.ma.getdata(parsed["real"]), numbers)
    text = np.where(has_text, np.ma.getdata(parsed["text"]), np.array(None))
    return Column.of_text(text, numbers, is_whole | is_real, origin)
