"""The tensors and modules that a traced function can reach, and the names of each."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from pullback._base.errors import ArgumentError
from pullback._capture.survey import Survey
from pullback._tensor.tensor import Tensor
from pullback._transforms.compiled import Compiled
from pullback.graph._forms import joined

# The traced function itself, and the steps from a method to its object, add nothing to a name.
_SILENT = ("", "__self__", "__func__", "__class__")


class Surroundings:
    """A survey whose places can be found again in a later one, even if the structure has grown.

    A name is the path that the user's code would write, from the innermost function on.
    """

    def __init__(self, function: Callable[..., Any], arguments: dict[str, Any]) -> None:
        self._survey = survey = Survey({**arguments, "": function}, set())
        self._routes: list[tuple[Any, ...]] = []
        self.names: dict[int, str] = {}
        self._paths = paths = list[str]()
        for (owner, key), value in zip(survey.places, survey.values, strict=True):
            holder = survey.values[owner] if owner >= 0 else None
            prefix = "" if owner < 0 or isinstance(holder, FunctionType) else paths[owner]
            is_silent = isinstance(holder, Compiled) or (isinstance(key, str) and key in _SILENT)
            paths.append(prefix if is_silent else joined(prefix, key))
            self._routes.append((*self._routes[owner], key) if owner >= 0 else (key,))
            self.names.setdefault(id(value), paths[-1])
        self._values = dict(zip(self._routes, survey.values, strict=True))

    def first_change(self, later: "Surroundings") -> str | None:
        """Name the first thing that differs in a later survey, other than a tensor."""
        ours, theirs = self._survey, later._survey
        tokens = theirs.tokens.copy()
        for position, pair in enumerate(zip(ours.values, theirs.values, strict=False)):
            if all(isinstance(value, Tensor) for value in pair):
                tokens[position] = ours.tokens[position]
        first = ours.first_difference(tokens)
        return None if first is None else self._paths[first] or "itself"

    def in_order(self, entries: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
        """Sort entries that start with a tensor into the order in which the survey met those."""
        positions, beyond = self._survey.positions, len(self._routes)
        return sorted(entries, key=lambda entry: positions.get(id(entry[0]), beyond))

    def put_back(self, later: "Surroundings") -> list[tuple[Tensor, Tensor]]:
        """Undo each assignment of one tensor in another's place. Return the old and the new."""
        replaced, survey = [], self._survey
        for position, (route, old) in enumerate(self._values.items()):
            new = later._values.get(route)
            if isinstance(old, Tensor) and isinstance(new, Tensor) and new is not old:
                replaced.append((old, new))
                owner = position
                while owner >= 0 and later._values[self._routes[owner]] is not survey.values[owner]:
                    position, owner = owner, survey.places[owner][0]
                survey.assign(position, survey.values[position])
        return replaced

    def require_simple(self, replaced: list[tuple[Tensor, Tensor]]) -> None:
        """A graph keeps one value for each tensor, so two places that share one must not part."""
        for old, new in replaced:
            agreeing = sum(each is old and other is new for each, other in replaced)
            if agreeing != sum(value is old for value in self._survey.values):
                raise ArgumentError(
                    f"The traced function replaces {self.names[id(old)]} in only some of the "
                    "places that hold that tensor.",
                    hint="Give each place a tensor of its own, or change it in place.",
                )
