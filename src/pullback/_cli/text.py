"""The plain tables that commands print. What comes from a file cannot steer the terminal."""

from collections.abc import Mapping, Sequence

from pullback.train._reporters.text import aligned, printable

_LABEL_WIDTH = 18


def print_fields(fields: Mapping[str, object]) -> None:
    """Print a line for each field that has a value."""
    for label, value in fields.items():
        if value not in (None, ""):
            print(printable(f"{label:{_LABEL_WIDTH}} {value}"))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print aligned columns after an empty line, unless there are no rows."""
    if rows:
        print("", *aligned([header, *rows]), sep="\n")


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:,.1f} GiB"
