"""Turning a CSV file into columns.

DuckDB's own detection loses rows: it takes all that precedes a long row for a title, and a file
with a short row for one column. So the rows are evened out and numbered here, and DuckDB turns
that copy into columns.
"""

import csv
import itertools
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pullback._base.errors import ArgumentError
from pullback.data._column import Column, Origin
from pullback.data._csv import layout
from pullback.data._csv.numbers import decimal_marks, parsed_column
from pullback.data._csv.rows import SPACE, Row, rows_of
from pullback.data._database import connection
from pullback.data._errors import DataError

_HEAD = 200  # The layout is found from this many lines that are not empty.


def read_csv(
    path: Path,
    *,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: int | None = None,
    footer: int | None = None,
    names: Sequence[str] | None = None,
    encoding: str = "utf-8",
) -> dict[str, Column]:
    if delimiter is not None and len(delimiter) != 1:
        raise ArgumentError(f"delimiter must be one character, not {delimiter!r}.")
    if decimal not in (None, ".", ","):
        raise ArgumentError(f"decimal must be '.' or ',', not {decimal!r}.")
    with tempfile.TemporaryDirectory() as folder, connection(str(path)) as database:
        lines, count = _lines(path, encoding), _HEAD + (header or 0)
        if delimiter is None:
            head = list(itertools.islice(filter(str.strip, lines), count))
            delimiter = layout.delimiter_of(head, path)
            first = list(itertools.islice(rows_of(lines, delimiter, path, strict=False), count))
            if layout.is_one_column(lines, first, delimiter, header, names):
                delimiter = layout.NO_DELIMITER
        if names is None:
            first = list(itertools.islice(rows_of(lines, delimiter, path), count))
            header, names = layout.header_of(first, header, path)
        below = (row for row in rows_of(lines, delimiter, path) if row.number > (header or 0))
        _write_evenly(
            _without_last(below, footer or 0), len(names), body := Path(folder, "body.csv"), path
        )
        del lines
        _load(database, body, len(names))
        marks = decimal_marks(database, names, delimiter, decimal, path)
        columns = _columns(database, names, marks, path)
    if footer is None:
        layout.require_no_totals(columns)
    return columns


def _lines(path: Path, encoding: str) -> list[str]:
    import fsspec

    try:
        if path.suffix.lower() == ".zip":
            _require_one_member(path)
        local = fsspec.filesystem("file")
        with local.open(str(path.absolute()), "rt", compression="infer", encoding=encoding) as file:
            lines: list[str] = file.readlines()
        if lines and "\0" in lines[0]:  # As UTF-16 does, if it has no byte order mark.
            raise UnicodeError("it holds null bytes")
    except UnicodeError as error:
        raise DataError(
            f"{path} is not {encoding} text: {error}.",
            hint="Save it as CSV in UTF-8, or pass its encoding, such as 'cp1252' or 'utf-16'.",
        ) from None
    except Exception as error:  # Each kind of compression has errors of its own.
        raise DataError(f"Cannot read {path}: {error}.") from None
    lines[:1] = [line.removeprefix("\ufeff") for line in lines[:1]]
    return lines


def _require_one_member(path: Path) -> None:
    """fsspec would read the first and ignore the others."""
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
    if len(members) != 1:
        raise ValueError(f"it holds {members!r:.200} and not one file, so unpack it first")


def _without_last(rows: Iterable[Row], count: int) -> Iterator[Row]:
    behind, ahead = itertools.tee(rows)
    return (row for _, row in zip(itertools.islice(ahead, count, None), behind, strict=False))


def _write_evenly(rows: Iterable[Row], width: int, body: Path, path: Path) -> None:
    with body.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        for number, cells, _ in rows:
            if len(cells) > width:
                raise DataError(
                    f"Row {number} of {path} has {len(cells)} cells, but the header has {width}.",
                    hint="Put quotes around a cell that holds the delimiter, or name every column.",
                )
            writer.writerow(
                [number, *[x.strip(SPACE) for x in cells], *[""] * (width - len(cells))]
            )
        if not file.tell():
            raise DataError(f"{path} has no rows below its header.")


def _load(database: Any, body: Path, width: int) -> None:
    """Fill the table `cells` with each row's `number`, and its trimmed text in c0, c1, ..."""
    columns = {"number": "BIGINT"} | {f"c{place}": "VARCHAR" for place in range(width)}
    database.execute(
        """CREATE TABLE cells AS
        SELECT number, COLUMNS('^c') FROM read_csv(
            $body, columns = $columns, delim = ',', quote = '"', escape = '"', new_line = '\\r\\n',
            header = false, auto_detect = false
        )""",
        {"body": str(body), "columns": columns},
    )


def _columns(
    database: Any, names: Sequence[str], marks: Sequence[str], path: Path
) -> dict[str, Column]:
    numbers = database.execute("SELECT number FROM cells").fetchnumpy()["number"]
    origin = replace(Origin.of(str(path), len(numbers)), rows=numbers)
    columns = {}
    for place, (given, mark) in enumerate(zip(names, marks, strict=True)):
        column = parsed_column(database, f"c{place}", mark, origin)
        if (name := given or f"column {place + 1}") in columns:
            raise DataError(
                f"{path} has two columns named {name!r}.",
                hint="Rename one, or pass names=[...] and header=, the number of the header's row.",
            )
        if given or not column.missing().all():
            columns[name] = column
    return columns
