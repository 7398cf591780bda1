"""Cutting the lines of a CSV file into rows and cells."""

import collections
import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pullback.data._errors import DataError

SPACE = " \t\u00a0\0"  # Exports of fixed width pad with the last.
_QUOTED = re.compile(r' *"((?:[^"]|"")*)" *')


class Row(NamedTuple):
    number: int  # As a spreadsheet shows it.
    cells: list[str]  # Up to the last that is not empty.
    width: int  # With the empty cells at the end.


def rows_of(lines: list[str], delimiter: str, path: Path, strict: bool = True) -> Iterator[Row]:
    """Yield the rows that are not empty. If not `strict`, end where the quotes go wrong."""
    records = _tab_separated(lines) if delimiter == "\t" else _reader(iter(lines), delimiter)
    number = 0
    try:
        for number, cells in enumerate(records, 1):
            width = len(cells)
            while cells and not cells[-1].strip(SPACE):
                cells.pop()
            if cells:
                yield Row(number, cells, width)
    except csv.Error as error:
        if strict:
            raise DataError(
                f"Cannot read row {number + 1} of {path}: {error}.",
                hint="Look there for a quote that is not closed, or text after a closing quote.",
            ) from None


def _reader(lines: Iterator[str], delimiter: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _tab_separated(lines: list[str]) -> Iterator[list[str]]:
    """Spreadsheets quote cells in these files, but to most other writers a quote is plain text.

    So quotes count unless they are malformed, or would join or narrow lines that are whole rows.
    """
    counts = collections.Counter(line.count("\t") for line in lines if "\t" in line)
    # A title may have fewer than the header, and so may the lines of a cell that has several.
    tabs = max(next(iter(counts), 0), max(counts, key=counts.__getitem__, default=0))
    start = 0
    while start < len(lines):
        cells, taken = lines[start].removesuffix("\n").split("\t"), 1
        if '"' in lines[start]:
            rest = iter(range(start, len(lines)))
            try:
                quoted = next(_reader(map(lines.__getitem__, rest), "\t"))
            except csv.Error:
                quoted = None
            end = next(rest, len(lines))
            if quoted and not tabs and end > start + 1:
                raise csv.Error("its quote may open a cell of several lines, or be plain text")
            is_whole = lines[start].count("\t") == lines[end - 1].count("\t") == tabs
            if quoted and not is_whole:
                cells, taken = quoted, end - start
            else:
                cells = [_unquoted(cell) for cell in cells]
        yield cells
        start += taken


def _unquoted(cell: str) -> str:
    return found[1].replace('""', '"') if (found := _QUOTED.fullmatch(cell)) else cell
