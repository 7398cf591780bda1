"""A config's entries as plain data, and where each was written."""

import copy
import datetime
import graphlib
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pullback.config import _syntax
from pullback.config._errors import ConfigError, suggestion
from pullback.config._files import File
from pullback.config._syntax import Keys, children, descend, maker_of, references_in, walk


class Entries(NamedTuple):
    tree: dict[str, Any]
    files: Sequence[File]
    overridden: tuple[Keys, ...] = ()

    @staticmethod
    def of(files: Sequence[File]) -> "Entries":
        tree: dict[str, Any] = {}
        for file in files:
            tree = _merged(tree, file.entries)
        return Entries(tree, files)

    def has(self, name: str) -> bool:
        return ".".join(descend(self.tree, tuple(name.split(".")))[0]) == name

    def error(self, keys: Keys, message: str, hint: str = "") -> ConfigError:
        return ConfigError(message, hint=hint, place=self.place(keys))

    def place(self, keys: Keys) -> str:
        if any(keys[: len(each)] == each for each in self.overridden):
            return f"the override of {'.'.join(keys)}"
        file = next((x for x in reversed(self.files) if x.has(keys)), self.files[-1])
        return f"{file.place(keys)}, in {'.'.join(keys)}" if keys else str(file.path)

    def referred_to(self) -> set[str]:
        """Return the top-level names that references start from."""
        names = (name for _, value in walk(self.tree) for name in references_in(value))
        return {name.partition(".")[0] for name in names}

    def target(self, name: str, source: Keys) -> tuple[Keys, Keys]:
        """Split a reference into the keys of an entry, and the names to look up in its object."""
        keys = tuple(name.split("."))
        found, value = descend(self.tree, keys)
        if found != keys and not (found and (maker_of(value) or references_in(value))):
            raise _no_entry(keys, len(found), children(value), self.place(source))
        return found, keys[len(found) :]

    def check_references(self) -> None:
        """Refuse a reference that leads nowhere or in a circle, before anything is built."""
        needs: dict[Keys, list[Keys]] = {}
        for keys, value in walk(self.tree):
            if isinstance(value, str) and "${" in _syntax.REFERENCE.sub("", value):
                hint = "Write $${ for the characters ${ themselves."
                raise self.error(keys, f"A reference in {value!r} is not closed.", hint)
            needs[keys] = [(*keys, key) for key in children(value)]
            needs[keys] += [self.target(name, keys)[0] for name in references_in(value)]
        try:
            graphlib.TopologicalSorter(needs).prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            names = " -> ".join(map(".".join, cycle))
            raise self.error(max(cycle, key=len), f"These form a cycle: {names}.") from None

    def override(self, name: str, value: Any, optional: Collection[str]) -> "Entries":
        """Replace one entry. It may be new only where a misspelling would still be noticed."""
        keys, tree = tuple(name.split(".")), copy.deepcopy(self.tree)
        place = f"the override of {name}"
        found, parent = descend(tree, keys[:-1])
        known = [*children(parent), *([] if found else sorted({*optional, *self.referred_to()}))]
        if references_in(parent):
            message = f"{'.'.join(found)} is the reference {parent}, and has no entries."
            raise ConfigError(message, hint="Override the entry that it refers to.", place=place)
        if found != keys[:-1]:
            raise _no_entry(keys, len(found), children(parent), place)
        if keys[-1] not in known and not maker_of(parent):
            error = _no_entry(keys, len(found), dict.fromkeys(known), place)
            if deeper := [".".join(at) for at, _ in walk(tree) if at[-len(keys) :] == keys]:
                error.hint = f"Did you mean {' or '.join(map(repr, deeper))}?"
            raise error
        parent[int(keys[-1]) if isinstance(parent, list) else keys[-1]] = _plain(value, place)
        return Entries(tree, self.files, (*self.overridden, keys))


def _no_entry(keys: Keys, depth: int, choices: Collection[str], place: str) -> ConfigError:
    message = f"There is no entry {'.'.join(keys[: depth + 1])!r}."
    return ConfigError(message, hint=suggestion(keys[depth], choices), place=place)


def _merged(old: Any, new: Any) -> Any:
    """Tables merge, unless the new one is of another type, whose arguments would differ."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    if (maker := maker_of(new)) and maker_of(old) and new[maker] != old.get(maker):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def _plain(value: Any, place: str) -> Any:
    """Return a value from Python as TOML holds it, so that the config can be saved."""
    match value:
        case None:
            return _syntax.NONE
        case np.generic() | np.ndarray():
            return _plain(value.tolist(), place)
        case os.PathLike():
            return _syntax.escaped(os.fsdecode(value))
        case list() | tuple():
            return [_plain(item, place) for item in value]
        case Mapping():
            return {str(key): _plain(item, place) for key, item in value.items()}
        case str() | int() | float() | datetime.date() | datetime.time():
            return value
    raise ConfigError(
        f"A config holds numbers, texts, lists and tables, not a {type(value).__name__}.",
        hint='Describe an object by its type, as in {"type": "optim.SGD", "lr": 0.1}.',
        place=place,
    )
