"""Reading CSV files as people save them.

Left to itself, DuckDB reads a file with one uneven row as a single column, or, when told to pad
rows, drops everything after an open quote. So the rows are evened out and numbered here, and
DuckDB turns that copy into columns.
"""

import collections
import csv
import itertools
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pullback._base.errors import ArgumentError
from pullback.data._column import Column, Origin
from pullback.data._database import connection
from pullback.data._errors import DataError

_DELIMITERS = "\t;|,"  # In a tie the comma loses, because it also occurs in numbers and names.
_HEAD = 200  # The layout is found from this many rows.
_SPACE = " \t\u00a0"
_NUMBER = r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?"
_THOUSANDS = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"


# A row's number, as a spreadsheet shows it, and its cells.
Row = tuple[int, list[str]]


def read_csv(
    path: Path,
    *,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: int | None = None,
    names: Sequence[str] | None = None,
    encoding: str = "utf-8",
) -> dict[str, Column]:
    if delimiter is not None and len(delimiter) != 1:
        raise ArgumentError(f"delimiter must be one character, not {delimiter!r}.")
    if decimal not in (None, ".", ","):
        raise ArgumentError(f"decimal must be '.' or ',', not {decimal!r}.")
    with tempfile.TemporaryDirectory() as folder, connection(str(path)) as database:
        body = Path(folder, "body.csv")
        try:
            with path.open(encoding=encoding) as file:
                lines = list(itertools.islice(file, _HEAD + (header or 0)))
                lines[:1] = [line.removeprefix("\ufeff") for line in lines[:1]]
                delimiter = delimiter or max(_DELIMITERS, key=lambda each: _evenness(lines, each))
                rows = _rows(itertools.chain(lines, file), delimiter, path)
                head = list(itertools.islice(rows, _HEAD + (header or 0)))
                header, names = _header(head, header, names, path)
                below = (row for row in itertools.chain(head, rows) if row[0] > header)
                _write_evenly(below, len(names), body, path)
        except UnicodeError as error:
            raise DataError(
                f"{path} is not {encoding} text: {error}.",
                hint="Save it as CSV in UTF-8, or pass its encoding, such as 'cp1252' or 'utf-16'.",
            ) from None
        except (OSError, LookupError, csv.Error) as error:
            raise DataError(f"Cannot read {path}: {error}.") from None
        _load(database, body, len(names))
        return _columns(database, names, decimal or _decimal_mark(database, delimiter, path), path)


def _evenness(lines: list[str], delimiter: str) -> tuple[int, bool]:
    """Count the rows that the delimiter cuts into the same number of cells."""
    widths = collections.Counter(map(len, csv.reader(lines, delimiter=delimiter)))
    most = max((count for width, count in widths.items() if width > 1), default=0)
    return most, most == 0 and delimiter == ","


def _rows(lines: Iterable[str], delimiter: str, path: Path) -> Iterator[Row]:
    """Yield the rows that are not empty, each up to its last cell that is not empty."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            while cells and not cells[-1].strip(_SPACE):
                cells.pop()
            if cells:
                yield number, cells
    except csv.Error as error:
        raise DataError(
            f"Cannot read row {number + 1} of {path}: {error}.",
            hint="Look there for a quote that is not closed, or text after a closing quote.",
        ) from None


def _header(
    rows: list[Row], header: int | None, names: Sequence[str] | None, path: Path
) -> tuple[int, Sequence[str]]:
    """Return the number of the last row before the data, and the names of the columns."""
    if not rows:
        raise DataError(f"{path} is empty.")
    if names is not None:
        return header or 0, names
    trimmed = {number: [cell.strip(_SPACE) for cell in cells] for number, cells in rows}
    if header is None:
        # Titles and notes are narrower than the table. In a tie, the wider rows are the table.
        counts = collections.Counter(map(len, trimmed.values()))
        usual = max(counts, key=lambda width: (counts[width], width))
        header = next(number for number, cells in rows if len(cells) >= usual)
        named = [cell for cell in trimmed[header] if cell]
        if 2 * sum(bool(re.fullmatch(_NUMBER, cell)) for cell in named) >= len(named):
            raise DataError(
                f"{path} seems to have no header: row {header} begins with {named[:5]}.",
                hint="Pass names=[...] for its columns, or header= with the row that names them.",
            )
    if header not in trimmed:
        raise DataError(f"header={header}, but that row of {path} is empty.")
    return header, trimmed[header]


def _write_evenly(rows: Iterable[Row], width: int, body: Path, path: Path) -> None:
    with body.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        for number, cells in rows:
            if len(cells) > width:
                raise DataError(
                    f"Row {number} of {path} has {len(cells)} cells, but the header has {width}.",
                    hint="Put quotes around a cell that holds the delimiter, or name every column.",
                )
            writer.writerow([number, *cells, *[""] * (width - len(cells))])
        if not file.tell():
            raise DataError(f"{path} has no rows below its header.")


def _load(database: Any, body: Path, width: int) -> None:
    """Fill the table `cells` with each row's `number`, and its trimmed text in c0, c1, ..."""
    columns = {"number": "BIGINT"} | {f"c{place}": "VARCHAR" for place in range(width)}
    database.execute(
        """CREATE TABLE cells AS
        SELECT number, nullif(trim(COLUMNS('^c'), $space), '') FROM read_csv(
            $body, columns = $columns, delim = ',', quote = '"', escape = '"', new_line = '\\r\\n',
            header = false, auto_detect = false
        )""",
        {"body": str(body), "columns": columns, "space": _SPACE},
    )


def _decimal_mark(database: Any, delimiter: str, path: Path) -> str:
    """Take the mark of the numbers that can be read in only one way: 2,5 but not 2,500."""
    if delimiter == ",":
        return "."
    commas, points, doubtful = database.execute(
        """SELECT count(*) FILTER (contains(cell, ',') AND NOT doubtful),
                  count(*) FILTER (contains(cell, '.') AND NOT doubtful),
                  min(cell) FILTER (doubtful)
        FROM (SELECT cell, regexp_full_match(cell, $thousands) AS doubtful
              FROM (SELECT unnest([*COLUMNS('^c')]) AS cell FROM cells)
              WHERE regexp_full_match(cell, $number))""",
        {"thousands": _THOUSANDS, "number": _NUMBER},
    ).fetchone()
    if doubtful and delimiter == ";" and not (commas or points):
        raise DataError(
            f"In {path}, the mark in {doubtful!r} may set off decimals or thousands.",
            hint="Pass decimal='.' or decimal=',', or save it without thousands separators.",
        )
    return "," if commas > points else "."


def _columns(database: Any, names: Sequence[str], decimal: str, path: Path) -> dict[str, Column]:
    numbers = database.execute("SELECT number FROM cells").fetchnumpy()["number"]
    origin = replace(Origin.of(str(path), len(numbers)), rows=numbers)
    columns = {}
    for place, given in enumerate(names):
        column = _column(database, f"c{place}", decimal, origin)
        if (name := given or f"column {place + 1}") in columns:
            raise DataError(
                f"{path} has two columns named {name!r}.",
                hint="Rename one, or pass names=[...] and header=, the number of the header's row.",
            )
        if given or not column.missing().all():
            columns[name] = column
    return columns


def _column(database: Any, cell: str, decimal: str, origin: Origin) -> Column:
    # DuckDB's casts also take 1_000 and 0x10, so a pattern decides what is a number. A whole
    # number that is too long for 64 bits is an identifier, which a float would round.
    parsed = database.execute(
        f"""SELECT
            CASE WHEN regexp_full_match({cell}, '[+-]?[0-9]+') THEN TRY_CAST({cell} AS BIGINT)
                 WHEN lower({cell}) IN ('true', 'false') THEN (lower({cell}) = 'true')::BIGINT
            END AS whole,
            CASE WHEN regexp_full_match({cell}, $number)
                      AND NOT regexp_full_match({cell}, '[+-]?[0-9]+')
                 THEN TRY_CAST(replace({cell}, ',', '.') AS DOUBLE)
            END AS real,
            {cell} IS NULL AS empty
        FROM cells""",
        {"number": _NUMBER.replace("[.,]", f"[{decimal}]")},
    ).fetchnumpy()
    is_whole, is_real = (~np.ma.getmaskarray(parsed[kind]) for kind in ("whole", "real"))
    numbers, is_number = np.ma.filled(parsed["whole"], 0), is_whole | is_real
    if is_real.any():
        numbers = np.where(is_real, np.ma.getdata(parsed["real"]), numbers)
    if (is_number | parsed["empty"]).all():
        return Column(numbers, is_number, None, False, origin)
    text = database.execute(f"SELECT {cell} FROM cells").fetchnumpy()[cell]
    text = np.where(parsed["empty"], np.array(None), np.ma.getdata(text))
    return Column.of_text(text, numbers, is_number, origin)
