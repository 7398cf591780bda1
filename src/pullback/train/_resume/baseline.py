"""The script's objects as a fit found them, each under a path that a restart gives it too."""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping
from types import CodeType, FunctionType
from typing import Any

from pullback._base import trees
from pullback._base.redaction import redacted_urls
from pullback.train import _dependencies
from pullback.train._backup import Backup


class Baseline:
    """`code` has further objects by path, and `made` the slots that earlier fits have filled.

    A snapshot refers to none of those, nor to what it `holds` whole.
    """

    def __init__(
        self,
        roots: dict[str, Any],
        code: Mapping[str, Any],
        made: Collection[tuple[str, Any]],
        holds: Callable[[Any], bool],
    ) -> None:
        self.backup = Backup(roots, _dependencies.EVERYTHING, arrays=False, tensors=True)
        self.backup.forget(holds)
        flat = self.backup.flat
        self.positions: dict[str, int] = {"": 0}
        self._objects, self._paths = dict(code), dict[int, str]()
        is_made = [False] * len(flat.values)
        for n, value in enumerate(flat.values):
            if n and type(value) not in trees.PLAIN:
                owner, path = flat.owners[n], flat.path(n)
                is_made[n] = is_made[owner] or (flat.path(owner), flat.keys[n]) in made
                self.positions.setdefault(path, flat.repeats.get(n, n))
                if self._objects.setdefault(path, value) is value and not (
                    is_made[n] or holds(value)
                ):
                    self._paths.setdefault(id(value), path)
        made_ones = {id(x) for x, flag in zip(flat.values, is_made, strict=True) if flag}
        self._paths |= {id(x): path for path, x in code.items() if id(x) not in made_ones}

    def path_of(self, value: Any) -> str | None:
        return None if isinstance(value, tuple) else self._paths.get(id(value))

    def at(self, path: str | None) -> Any:
        return self._objects.get(path or "", trees.MISSING)

    def class_named(self, name: str) -> type | None:
        kinds = (x for x in self._objects.values() if isinstance(x, type))
        return next((x for x in kinds if class_name(x) == name), None)

    def definition_of(self, function: FunctionType) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """Return where the script has a function's code, and the values that complete it."""
        if (path := self._definers.get(id(function.__code__))) is None:
            return None
        outer, parts = self._objects[path], {}
        shared = _dependencies.cells_of(outer)
        for name, cell in _dependencies.cells_of(function).items():
            if shared.get(name) is not cell:
                with contextlib.suppress(ValueError):
                    parts[name] = cell.cell_contents
        parts |= {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
        name = function.__code__.co_qualname
        number = [id(code) for code in _namesakes(outer, name)].index(id(function.__code__))
        return {"defined in": path, "code": [name, number]}, parts

    def definition(self, saved: Mapping[str, Any]) -> tuple[CodeType, FunctionType] | None:
        """Return the code that `definition_of` named, and the function that has it."""
        outer, (name, number) = self.at(saved["defined in"]), saved["code"]
        codes = _namesakes(outer, name) if isinstance(outer, FunctionType) else []
        return (codes[number], outer) if number < len(codes) else None

    @functools.cached_property
    def secrets(self) -> dict[str, str]:
        """The script's texts that hold a secret, by what a snapshot has in their place."""
        flat = self.backup.flat
        items = (x for n in flat.leaves() for x in self.backup.items_of(n))
        texts = (x for x in (*flat.values, *flat.keys, *items) if type(x) is str)
        return {hidden: text for text in texts if (hidden := redacted_urls(text)) != text}

    @functools.cached_property
    def _definers(self) -> dict[int, str]:
        """By the id of each piece of code, the path of the innermost function that has it."""
        paths = [path for path in self._paths.values() if type(self._objects[path]) is FunctionType]
        paths.sort(key=lambda path: len(self._objects[path].__code__.co_qualname))
        return {
            id(x): path for path in paths for x in _dependencies.nested_code(self.at(path).__code__)
        }


def class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _namesakes(outer: FunctionType, name: str) -> list[CodeType]:
    return [code for code in _dependencies.nested_code(outer.__code__) if code.co_qualname == name]
