"""Getting columns out of DuckDB, which reads Parquet files and data frames."""

import contextlib
import glob
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pullback.data._column import Column, Origin
from pullback.data._errors import DataError, import_extra

# NumPy has no such types.
_CASTS = {"decimal": "::DOUBLE", "hugeint": "::DOUBLE", "enum": "::VARCHAR"}


@contextlib.contextmanager
def connection(source: str) -> Iterator[Any]:
    duckdb = import_extra("duckdb", "Reading a table")
    with tempfile.TemporaryDirectory() as spill:
        config = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "temp_directory": spill,
        }
        try:
            with duckdb.connect(config=config) as database:
                database.execute("SET enable_progress_bar = false")
                yield database
        except duckdb.Error as error:
            # The rest of its message lists options that a Table does not have.
            cause = str(error).partition("Possible")[0].partition("\n\n")[0].strip()
            raise DataError(f"Cannot read {source}: {cause}") from None


def read_parquet(path: Path) -> dict[str, Column]:
    with connection(str(path)) as database:
        literal = glob.escape(str(path.resolve()))
        return _columns(database.read_parquet(literal, hive_partitioning=False), str(path))


def read_frame(frame: Any) -> dict[str, Column]:
    source = "the data frame"
    with connection(source) as database:
        database.register("frame", frame)
        columns = _columns(database.table("frame"), source)
    # DuckDB renames columns that differ only in case, such as x and X.
    if len(names := dict.fromkeys(map(str, frame.columns))) < len(columns):
        raise DataError(f"The data frame has columns of the same name: {list(frame.columns)}.")
    return dict(zip(names, columns.values(), strict=True))


def _columns(relation: Any, source: str) -> dict[str, Column]:
    # Columns go by position, so no name is ever written into SQL.
    selection = [
        f"#{place}{_CASTS.get(kind.id, '')} AS c{place}"
        for place, kind in enumerate(relation.types, 1)
    ]
    arrays = list(relation.project(", ".join(selection)).fetchnumpy().values())
    origin = Origin.of(source, len(arrays[0]))
    return {
        name: Column.of(values, name, origin)
        for name, values in zip(relation.columns, arrays, strict=True)
    }
