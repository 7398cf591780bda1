"""Finding the function that a snapshot names, among those that the script already has."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from pullback.train._resume.serializer import name_of_code, qualified_name

_LIBRARY = ("pullback", "pullback.nn")


def fits(code: Any, saved: Mapping[str, Any]) -> bool:
    name = qualified_name(code)
    return (name_of_code(code), name) == (saved["script"], saved.get("qualified", name))


def find_code(saved: Mapping[str, Any], live: Any, held: Mapping[str, Any], run: Any) -> Any:
    """Return `live` if it is the one, or else the only other that fits, or else None."""
    if fits(live, saved):
        return live
    # An instance is known only by its class, so one at another place may well be another.
    for others in (held.values(), _defined(saved["script"], run)):
        if found := {id(x): x for x in others if inspect.isfunction(x) and fits(x, saved)}:
            return found.popitem()[1] if len(found) == 1 else None
    return None


def _defined(name: str, run: Any) -> Iterator[Any]:
    """Look only in Pullback's interface and the user's own files, so a file can name no other."""
    for module in map(sys.modules.__getitem__, _LIBRARY):
        if name in module.__all__:
            yield getattr(module, name)
    authors = [getattr(callback, "_action", callback) for callback in run.callbacks]
    for home in {"__main__", *(getattr(each, "__module__", None) or "" for each in authors)}:
        value = getattr(sys.modules.get(home), name, None)
        if getattr(value, "__module__", None) == home and not home.startswith("pullback."):
            yield value
