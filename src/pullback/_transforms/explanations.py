"""Telling the user why a compiled function keeps being traced."""

import inspect
import re
from collections.abc import Callable, Hashable
from typing import Any

from pullback._base.errors import warn
from pullback._base.source import Source, here
from pullback._capture.survey import Survey
from pullback._capture.tracer import Refusal
from pullback._capture.user_code import line_naming
from pullback._graph.types import TensorType
from pullback._runtime import notices
from pullback._tensor.tensor import Tensor


class Explainer:
    """Gives one warning for a function, and is silent from then on."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.is_silent = False
        self.recordings = 0
        self.changes_in_a_row = 0  # Calls that have changed guarded state.
        self._function = function
        self._last_tokens: list[Hashable] = []

    @property
    def subject(self) -> str:
        name = getattr(self._function, "__name__", type(self._function).__name__)
        return f"The compiled function `{name}`"

    def recorded(self, survey: Survey) -> None:
        self.recordings += 1
        position = survey.first_difference(self._last_tokens)
        if self.recordings >= notices.TOO_MANY and position is not None:
            old, new = _describe(self._last_tokens[position]), _describe(survey.tokens[position])
            change = f"changed from {old} to {new}" if old and new else "changed"
            notices.consider_explained()
            self._warn(
                f"has been traced {self.recordings} times. Last, `{self._path(survey, position)}` "
                f"{change}. Keep shapes to a few sizes, and hold a changing number in a tensor.",
                here(),
            )
        self._last_tokens = survey.tokens

    def changed_state(self, survey: Survey, position: int, adds_tensors: bool) -> None:
        """A first call may set state up, as may the first with each lazy model or optimizer."""
        self.changes_in_a_row += 1
        too_many = notices.TOO_MANY if adds_tensors else 2
        if self.changes_in_a_row >= too_many and not self.is_silent:
            path = self._path(survey, position)
            source = line_naming(survey.codes, re.findall(r"\w+", path)[::-1])
            self.refused(Refusal(f"changes `{path}`", source or here()))

    def refused(self, refusal: Refusal) -> None:
        self._warn(f"{refusal.reason}, so it is traced again at every call.", refusal.source)

    def _warn(self, message: str, source: Source) -> None:
        if not self.is_silent:
            self.is_silent = True
            warn(f"{self.subject} {message}", source)

    def _path(self, survey: Survey, position: int) -> str:
        """Name a surveyed value as the function does: by its parameters' names."""
        path = re.sub(r"^kwargs\['(\w+)'\]", r"\1", survey.path(position))
        path = re.sub(r"^function(\.__self__)?\.", "self.", path)
        for number, parameter in enumerate(inspect.signature(self._function).parameters.values()):
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
                path = re.sub(rf"^args\[{number}\]", parameter.name, path)
        return path


def _describe(token: Any) -> str:
    match token:
        case TensorType():
            return str(token)
        case (kind, (type, _)) if issubclass(kind, Tensor):
            return str(type)
        case (kind, value) if kind in (bool, int, float, str):
            return repr(float.fromhex(value) if kind is float else value)
    return ""
