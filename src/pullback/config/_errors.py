"""A mistake in a config."""

import difflib
from collections.abc import Iterable

from pullback._base.errors import PullbackError

_MOST_LISTED = 24


class ConfigError(PullbackError, ValueError):
    """A config that cannot be read or built. Its `place` is a file, a line and a key."""

    def __init__(self, message: str, *, hint: str = "", place: str = "") -> None:
        super().__init__(message, hint=hint)
        self.place = place or self.place


def nearest(name: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the choice that `name` most resembles, whatever its case."""
    by_lower = {choice.lower(): choice for choice in choices}
    found = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[found[0]] if found else None


def suggestion(name: str, choices: Iterable[str]) -> str:
    """Name the nearest choice or, if none is near, all of them."""
    listed = list(choices)
    if near := nearest(name, listed):
        return f"Did you mean {near!r}?"
    return f"The choices are {', '.join(listed)}." if 0 < len(listed) <= _MOST_LISTED else ""
