"""What the values of a config mean: objects, references and plain data."""

import re
from collections.abc import Iterator
from typing import Any

# An entry's keys, from the top. A position in a list is a key too, in decimal.
Keys = tuple[str, ...]

MAKERS = ("type", "import")
NONE = "${none}"
# `$${` stands for `${` itself, and matches with no name.
REFERENCE = re.compile(r"\$\$\{|\$\{([^${}]*)\}")


def maker_of(value: Any) -> str | None:
    """Return the key that makes a table stand for an object, if it has one."""
    return next((key for key in MAKERS if key in value), None) if isinstance(value, dict) else None


def references_in(value: Any) -> list[str]:
    """Return the names that a text refers to."""
    matches = REFERENCE.finditer(value) if isinstance(value, str) else ()
    return [match[1] for match in matches if match[1] is not None and match[0] != NONE]


def escaped(text: str) -> str:
    return text.replace("${", "$${")


def children(value: Any) -> dict[str, Any]:
    if isinstance(value, list):
        return {str(position): item for position, item in enumerate(value)}
    return value if isinstance(value, dict) else {}


def walk(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Yield a value, and all that is inside it."""
    yield keys, value
    for key, child in children(value).items():
        yield from walk(child, (*keys, key))


def descend(value: Any, keys: Keys) -> tuple[Keys, Any]:
    """Follow `keys` as far as they lead. Return those followed, and the value there."""
    for depth, key in enumerate(keys):
        if key not in (inside := children(value)):
            return keys[:depth], value
        value = inside[key]
    return keys, value
