"""Tables: named columns of numbers or text."""

from __future__ import annotations

import difflib
import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pullback._base.errors import ArgumentError, ArgumentTypeError
from pullback._base.system import machine
from pullback._graph.types import Array
from pullback._tensor import dtypes
from pullback._tensor.arguments import as_integer
from pullback.data import _column
from pullback.data._column import Column, Origin
from pullback.data._csv.reader import read_csv
from pullback.data._database import read_frame, read_parquet
from pullback.data._errors import ColumnError, DataError, MissingFileError
from pullback.data._names import names_of
from pullback.data._provenance import handed_out
from pullback.data._rows import as_rows


class Table:
    """Named columns in memory, from a CSV or Parquet file, a data frame, or a dict of columns.

    A table never changes: each method returns another. A missing or non-numeric cell is an error
    that names its column and row, raised when the cell is used.

        table["age"]            # one column, as an array of numbers
        table[["age", "pay"]]   # a table of some columns
        table[:100]             # a table of some rows; also by indices or a boolean mask
        table[7]                # one row, as a dict
        np.asarray(table)       # floats of shape (rows, columns)

    The options are for CSV files. All but the encoding are found out if they are None.

    A cell is a number or a string, and dates and lists count as strings. Cells keep their original
    text, so `text`, `categories`, `encode` and `join` tell 007 from 7 and 1.10 from 1.1. Categories
    that look alike, such as "red" and "RED", give a warning. A number too large for the default
    float is a `DataError`. As a loader's whole source, a table gives dicts of columns.

    A CSV file may be compressed as `.gz`, `.bz2`, `.xz`, or a `.zip` of one file. A cell holds at
    most 131,072 characters. The file is read as follows:

    - The delimiter is the comma, semicolon, tab or bar that splits the rows evenly. If two do, the
      file's suffix decides. A single column may contain commas, and a stray quote in a
      tab-separated file is part of the text.
    - A byte order mark, title rows, empty rows and spaces around cells are skipped. A first row
      that looks like data is refused, unless you pass `header` or `names`. So is a last row of
      totals, unless you pass `footer`.
    - `52,000.5`, `52.000,5`, `52 000,5`, `1'250`, `1.250.000` and a Unicode minus are read as
      numbers, and `true` and `false` as 1 and 0. Cells with units or currency signs are text.
    - A column's decimal mark is that of its unambiguous cells, or else that of the other columns.
      If nothing shows what `1.250` means, you must pass `decimal`. A column with three decimals in
      every cell needs no option, unless the delimiter is a semicolon or the mark is a comma.
    - Among numbers, `NA`, `N/A`, `#N/A`, `NaN`, `null`, `None`, `?`, a dash and a spreadsheet's
      errors, such as `#DIV/0!`, are missing values.

    Args:
        delimiter: The character between cells.
        decimal: "." or ",".
        header: The number of the row that names the columns, from 1.
        footer: How many rows at the end to leave out, not counting empty ones.
        names: Names for the columns. Unless `header` is given too, the first row is data.
        encoding: Any that Python knows. By default it is UTF-8.
    """

    _columns: dict[str, Column]

    def __init__(
        self,
        source: Any,
        *,
        delimiter: str | None = None,
        decimal: str | None = None,
        header: int | None = None,
        footer: int | None = None,
        names: Sequence[str] | None = None,
        encoding: str | None = None,
    ) -> None:
        given: dict[str, Any] = {
            "delimiter": delimiter,
            "decimal": decimal,
            "header": None if header is None else as_integer(header, "header", least=1),
            "footer": None if footer is None else as_integer(footer, "footer", least=0),
            "names": None if names is None else _as_names(names),
            "encoding": encoding,
        }
        options = {name: value for name, value in given.items() if value is not None}
        path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
        if path and (path.is_dir() or not path.exists()):
            raise MissingFileError(f"There is no file at {source}.")
        if path and path.suffix.lower() not in (".parquet", ".pq"):
            self._columns = read_csv(path, **options)
        elif options:
            raise ArgumentError(f"Only a CSV file takes {', '.join(options)}.")
        elif path:
            self._columns = read_parquet(path)
        elif isinstance(source, Table):
            self._columns = source._columns
        elif isinstance(source, Mapping) and source:
            origin = Origin.of("the table", operator.length_hint(next(iter(source.values()))))
            self._columns = {str(name): _as_column(x, name, origin) for name, x in source.items()}
        elif hasattr(source, "columns"):
            self._columns = read_frame(source)
        else:
            raise ArgumentTypeError(
                f"A table needs a path, a data frame or a dict of columns, not {source!r:.80}."
            )

    @property
    def columns(self) -> list[str]:
        return list(self._columns)

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())).numbers)

    def __repr__(self) -> str:
        return f"Table({len(self)} rows, columns={self.columns})"

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            numbers, categories = self._column(key).as_numbers(key), self._columns[key].categories
            return handed_out(numbers, {key: categories})
        if isinstance(key, int | np.integer):
            row = int(as_rows([key], len(self))[0]) % len(self)
            one = slice(row, row + 1)
            return {name: each.values(name, one).item() for name, each in self._columns.items()}
        if isinstance(key, list | tuple) and key and all(isinstance(x, str) for x in key):
            return _table({name: self._column(name) for name in key})
        return _table(_column.take(self._columns, as_rows(key, len(self))))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        columns = [each.as_numbers(name) for name, each in self._columns.items()]
        floats = dtypes.default_float() if dtype is None else dtype
        matrix = np.stack(columns, axis=1, dtype=floats, casting="unsafe")
        return handed_out(matrix, {name: each.categories for name, each in self._columns.items()})

    def text(self, name: str) -> Array:
        """Return a column as an array of strings, each as it was written."""
        return self._column(name).as_text(name)

    def drop(self, *names: str) -> Table:
        """Return the table without these columns."""
        for name in names:
            self._column(name)
        return _table({name: each for name, each in self._columns.items() if name not in names})

    def rename(self, names: Mapping[str, str]) -> Table:
        """Return the table with new names for some columns, given as `{old: new}`."""
        for name in names:
            self._column(name)
        renamed = {names.get(name, name): each for name, each in self._columns.items()}
        if len(renamed) < len(self._columns):
            raise ArgumentError(f"Renaming by {dict(names)} gives two columns the same name.")
        return _table(renamed)

    def assign(self, /, **columns: Any) -> Table:
        """Add or replace columns. Each is an array, or a function of the table that returns one."""
        table, origin = self, Origin.of("the table that it was assigned to", len(self))
        for name, values in columns.items():
            column = _as_column(values(table) if callable(values) else values, name, origin)
            table = table._with({name: column})
        return table

    def categories(self, name: str) -> list[Any]:
        """Return a column's distinct values, sorted. Codes such as 007 and 1.10 are text."""
        _, found = self._column(name).labels(name)
        _column.warn_of_lookalikes(name, found)
        return found

    def encode(self, name: str, categories: Sequence[Any] | None = None) -> Table:
        """Replace each value of a column by its position in `categories`, by default its own."""
        return self._with({name: self._column(name).encoded(name, categories)})

    def drop_missing(self, *names: str) -> Table:
        """Return the rows that have a value in these columns, or else in all of them."""
        missing = [self._column(name).missing() for name in names or self._columns]
        return _table(_column.take(self._columns, np.flatnonzero(~np.any(missing, axis=0))))

    def fill_missing(self, value: float | str, *names: str) -> Table:
        """Put `value` in the missing cells of these columns, or else of all of its kind."""
        is_text = isinstance(value, str)
        if not is_text and not (np.ndim(value) == 0 and value is not None and np.isfinite(value)):
            raise ArgumentError(f"Cells are filled with a finite number or a text, not {value!r}.")
        chosen = names or [name for name, each in self._columns.items() if each.is_text == is_text]
        filled = {name: self._column(name).filled(value, name) for name in chosen}
        return self._with(filled)

    def join(
        self, other: Table, on: str | Sequence[str], how: Literal["inner", "left"] = "inner"
    ) -> Table:
        """Extend each row by each row of `other` that is equal in the columns `on`.

        Rows keep their order. One without a match is left out, unless `how` is "left".
        """
        if how not in ("inner", "left"):
            raise ArgumentError(f"how must be 'inner' or 'left', not {how!r}.")
        other, on = Table(other), _as_names(on)
        keys = [_column.join_keys(self._column(name), other._column(name), name) for name in on]
        our_keys, their_keys = (zip(*side, strict=True) for side in zip(*keys, strict=True))
        added = {name: each for name, each in other._columns.items() if name not in on}
        if both := [name for name in added if name in self]:
            raise DataError(f"Both tables have the columns {both}.", hint="Drop or rename them.")
        matches: dict[Any, list[int]] = {}
        for row, key in enumerate(their_keys):
            matches.setdefault(key, []).append(row)
        unmatched = [len(other)] if how == "left" else []
        found = [matches.get(key, unmatched) for key in our_keys]
        counts = np.array([len(rows) for rows in found], np.int64)
        size = 16 * int(counts.sum()) * (len(self._columns) + len(added))
        machine.require_memory(size, f"This join, of {counts.sum():,} rows,")
        ours = np.repeat(np.arange(len(self)), counts)
        theirs = np.fromiter((row for rows in found for row in rows), np.int64)
        added = _column.take(_column.with_empty_row(added), theirs)
        return _table({**_column.take(self._columns, ours), **added})

    def concat(self, *others: Table) -> Table:
        """Return this table's rows and then the others'. Columns are matched by name."""
        tables = [Table(each)._columns for each in (self, *others)]
        for table in tables:
            if differing := sorted(table.keys() ^ self._columns.keys()):
                raise DataError(f"Only some of the tables have the columns {differing}.")
        return _table(_column.concatenate(tables))

    def _with(self, columns: dict[str, Column]) -> Table:
        return _table({**self._columns, **columns})

    def _column(self, name: str) -> Column:
        if name not in self._columns:
            close = difflib.get_close_matches(str(name), self._columns, n=1)
            raise ColumnError(
                f"There is no column {name!r}. The columns are {self.columns!r:.400}.",
                hint=f"Did you mean {close[0]!r}?" if close else "",
            )
        return self._columns[name]


def _table(columns: dict[str, Column]) -> Table:
    if not columns:
        raise ArgumentError("A table needs at least one column.")
    table = Table.__new__(Table)
    table._columns = columns
    return table


def _as_column(values: Any, name: str, origin: Origin) -> Column:
    column, names = Column.of(values, name, origin), names_of(values)
    if names is None or not names.still_fit(values):
        return column
    (categories,) = names.columns.values()
    return replace(column, categories=categories)


def _as_names(names: str | Sequence[str]) -> list[str]:
    if not (listed := [names] if isinstance(names, str) else list(names)):
        raise ArgumentError("Name at least one column.")
    return listed
