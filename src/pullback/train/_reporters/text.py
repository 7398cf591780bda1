"""Numbers, durations and users' names as short text."""

from collections.abc import Mapping, Sequence
from typing import Any

from pullback._base.redaction import redacted
from pullback._base.system import terminal
from pullback.train._reporters.history import plain


def number(value: Any) -> str:
    if shape := getattr(value, "shape", ()):  # A line has no room for an array.
        return f"[{'x'.join(map(str, shape))}]"
    if not isinstance(value := plain(value), float):
        return printable(str(value))
    return f"{value:.4f}" if value == 0 or 0.01 <= abs(value) < 1000 else f"{value:.2e}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def printable(text: str) -> str:
    """Leave out secrets, and spell out control characters, which a terminal would obey."""
    shown = (each if each.isprintable() else repr(each)[1:-1] for each in redacted(text))
    return terminal.encodable("".join(shown))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the lines of a table."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def named_numbers(values: Mapping[str, float]) -> list[str]:
    return [f"{printable(name)} {number(value)}" for name, value in values.items()]
