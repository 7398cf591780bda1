"""The compiled function: when it is traced, when it is replayed, and what it says about that."""

import functools
import inspect
import random
import re
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar, cast

import numpy as np

from pullback._counters import totals
from pullback._errors import ArgumentTypeError, ReplayError, warn
from pullback._source import Source, here
from pullback._tensor import pending, trees
from pullback._tensor.compilation.recording import Recording, Refusal, Trace
from pullback._tensor.compilation.survey import Survey
from pullback._tensor.compilation.user_code import line_naming
from pullback._tensor.context import context
from pullback._tensor.creation import asarray
from pullback._tensor.notices import TOO_MANY
from pullback._tensor.tensor import Tensor

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_MOST_RECORDINGS = 64
# Guards cannot see everything. So the 1st, 8th, 64th... replay is traced instead, and compared.
_THINNING = 8


def compile(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Return `function` as one compiled program, with the same results and changes of state.

    It is traced once for each combination of shapes, dtypes and plain Python values that it can
    reach, and replayed from then on. NumPy arrays among its arguments arrive as tensors. What
    cannot be replayed, such as a branch on a tensor's value, is traced at every call, with one
    warning that names the line.
    """
    if not callable(function):
        raise ArgumentTypeError(f"compile takes a function, not {function!r}.")
    return Compiled(function)


class _Entry:
    def __init__(self, recording: Recording | Refusal) -> None:
        self.recording = recording
        self.calls = 0
        self.next_check = 1


class Compiled(Generic[Parameters, Result]):
    def __init__(self, function: Callable[Parameters, Result]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self._names: set[str] = set()
        self._entries: dict[Hashable, _Entry] = {}
        self._last_tokens: list[Hashable] = []
        self._traces = 0
        self._has_warned = False
        self._last_change: str | None = None

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        arguments = _without_arrays((args, kwargs))
        if context.eager or context.trace is not None:
            return self.function(*arguments[0], **arguments[1])
        roots = {"function": self.function, "args": arguments[0], "kwargs": arguments[1]}
        survey = Survey(roots, self._names)
        entry = self._entries.get(key := tuple(survey.tokens))
        if entry and isinstance(recording := entry.recording, Recording):
            if not recording.fits(survey):
                entry = None
            elif (calls := entry.calls + 1) < entry.next_check:
                entry.calls = calls
                return cast(Result, _finished(*recording.replay(survey)))
        return cast(Result, _finished(*self._trace(arguments, roots, survey, key, entry)))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.function,)

    def calling(self, function: Callable[Parameters, Result]) -> "Compiled[Parameters, Result]":
        """Return a twin that shares this one's recordings, for a copy of its function."""
        twin = Compiled(function)
        twin._names, twin._entries = self._names, self._entries
        return twin

    def _guarded(self) -> dict[str, Any]:
        return {"function": self.function}

    def _trace(
        self,
        arguments: Any,
        roots: dict[str, Any],
        before: Survey,
        key: Hashable,
        entry: _Entry | None,
    ) -> tuple[Any, Any]:
        expected = entry.recording if entry else None
        if not isinstance(expected, Recording):
            totals.traces += 1
        trace, generators = Trace(), _global_generators()
        with context.changed(trace=trace):
            result = self.function(*arguments[0], **arguments[1])
        after = Survey(roots, self._names)

        recording = None
        if (position := before.first_difference(after.tokens)) is not None:
            self._report_change(before, position)
        elif isinstance(expected, Refusal):
            pass
        elif _global_generators() != generators:
            source = line_naming(before.codes, ["random", *dir(random), *dir(np.random)])
            self._refuse(Refusal("draws Python's or NumPy's random numbers", source or here()))
        elif (recording := None if trace.refusal else trace.record(result, before, after)) is None:
            assert trace.refusal
            self._refuse(trace.refusal)
        if recording is None:
            made = [*trees.leaves(result).values(), *trace.changed(), *after.tensors]
            return result, [tensor._node for tensor in made]

        if entry and isinstance(expected, Recording):
            self._check(entry, expected, recording)
        else:
            self._remember(key, recording, before)
        return recording.replay(before, trace.from_hosts)

    def _remember(self, key: Hashable, recording: Recording, survey: Survey) -> None:
        self._entries[key] = _Entry(recording)
        if len(self._entries) > _MOST_RECORDINGS:
            self._entries.pop(next(iter(self._entries)), None)
        self._traces += 1
        position = survey.first_difference(self._last_tokens)
        if self._traces >= TOO_MANY and position is not None:
            old, new = _describe(self._last_tokens[position]), _describe(survey.tokens[position])
            self._warn(
                f"has been traced {self._traces} times. Last, `{self._path(survey, position)}` changed"
                + (f" from {old} to {new}." if old and new else ".")
                + " Keep shapes to a few sizes, and hold a changing number in a tensor.",
                here(),
            )
        self._last_tokens = survey.tokens

    def _check(self, entry: _Entry, expected: Recording, traced: Recording) -> None:
        source = expected.first_difference(traced)
        if source is None:
            entry.calls += 1
            entry.next_check *= _THINNING
            return
        entry.recording = refusal = Refusal("depends on something that guards cannot see", source)
        if entry.calls > 0:
            raise ReplayError(
                f"{self._name} {refusal.reason}, so its recent results may be out of date.",
                source=source,
                hint="Pass what changes as an argument.",
            )
        self._refuse(refusal)  # Nothing has been replayed yet, so no answer was wrong.

    def _report_change(self, survey: Survey, position: int) -> None:
        """A change that happens once creates state, such as a lazy layer's weights."""
        path = self._path(survey, position)
        if path == self._last_change:
            source = line_naming(survey.codes, re.findall(r"\w+", path)[::-1])
            self._refuse(Refusal(f"changes `{path}`", source or here()))
        self._last_change = path

    def _refuse(self, refusal: Refusal) -> None:
        self._warn(f"{refusal.reason}, so it is traced again at every call.", refusal.source)

    def _warn(self, message: str, source: Source) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"{self._name} {message}", source)

    def _path(self, survey: Survey, position: int) -> str:
        """Name a surveyed value as the function does: by its parameters' names."""
        path = re.sub(r"^kwargs\['(\w+)'\]", r"\1", survey.path(position))
        path = re.sub(r"^function(\.__self__)?\.", "self.", path)
        for number, parameter in enumerate(inspect.signature(self.function).parameters.values()):
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
                path = re.sub(rf"^args\[{number}\]", parameter.name, path)
        return path

    @property
    def _name(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"The compiled function `{name}`"


def _finished(result: Any, nodes: Any) -> Any:
    """Outside a step or a derivative, a compiled call is a whole step, and so runs now."""
    if context.is_outermost:
        pending.evaluate(nodes, compiled=True)
    return result


def _without_arrays(value: Any) -> Any:
    """Turn arrays into tensors. A container that holds none stays the same object."""
    if isinstance(value, np.ndarray):
        return asarray(value)
    if not isinstance(value, tuple | list | dict):
        return value
    items = trees.children(value)
    converted = {
        id(child): new
        for child in items.values()
        if not isinstance(child, Tensor) and (new := _without_arrays(child)) is not child
    }
    if not converted:
        return value
    done = {id(child): converted.get(id(child), child) for child in items.values()}
    return trees.transform(value, lambda leaf: leaf, done)


def _global_generators() -> Hashable:
    _, words, *position = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), *position


def _describe(token: Any) -> str:
    match token:
        case (kind, type, _) if issubclass(kind, Tensor):
            return str(type)
        case (kind, value) if kind in (bool, int, float, str):
            return repr(float.fromhex(value) if kind is float else value)
    return ""
