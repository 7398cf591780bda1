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
from pullback._errors import ArgumentTypeError, IndexRangeError, NotFiniteError, ReplayError, warn
from pullback._graph.node import Node
from pullback._source import Source, here
from pullback._tensor import notices, pending, trees
from pullback._tensor.compilation.arrays import StandIns
from pullback._tensor.compilation.recording import Recording, Refusal, Trace
from pullback._tensor.compilation.survey import Survey
from pullback._tensor.compilation.user_code import line_naming
from pullback._tensor.context import context
from pullback._tensor.tensor import Tensor

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_MOST_RECORDINGS = 64
# Guards cannot see everything. So the 1st, 8th, 64th... replay is traced instead, and compared.
_THINNING = 8
# These undo a call. Any other exception leaves what the uncompiled function would have left.
_FAILURES = (IndexRangeError, NotFiniteError, ReplayError, MemoryError, KeyboardInterrupt)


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
        self._changes = 0  # How many calls in a row have changed guarded state.

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        stand_ins = StandIns()
        try:
            return cast(Result, self._call(*map(stand_ins.for_arrays_in, (args, kwargs))))
        finally:
            stand_ins.write_back()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.function,)

    def __copy__(self) -> "Compiled[Parameters, Result]":
        """Return a twin that shares the recordings, which hold for any copy of the function."""
        twin = Compiled(self.function)
        twin._names, twin._entries = self._names, self._entries
        return twin

    def _call(self, args: Any, kwargs: Any) -> Any:
        if context.eager or context.trace is not None:
            return self.function(*args, **kwargs)
        roots = {"function": self.function, "args": args, "kwargs": kwargs}
        survey = Survey(roots, self._names)
        if not context.is_outermost:
            return self._replay_or_trace(roots, survey)[0]
        # Outside a step or a derivative, a compiled call is a whole step, and so runs now.
        try:
            with pending.undone_by(_FAILURES):
                result, nodes = self._replay_or_trace(roots, survey)
                pending.evaluate(nodes, compiled=True)
        except _FAILURES:
            survey.restore(Survey(roots, self._names))
            raise
        return result

    def _replay_or_trace(self, roots: dict[str, Any], survey: Survey) -> tuple[Any, list[Node]]:
        """Return the call's result, and the nodes of everything that it made."""
        entry = self._entries.get(key := tuple(survey.tokens))
        if entry and isinstance(recording := entry.recording, Recording):
            if not recording.fits(survey):
                entry = None
            elif (calls := entry.calls + 1) < entry.next_check:
                entry.calls, self._changes = calls, 0
                return recording.replay(survey)
        return self._trace(roots, survey, key, entry)

    def _trace(
        self, roots: dict[str, Any], before: Survey, key: Hashable, entry: _Entry | None
    ) -> tuple[Any, list[Node]]:
        expected = entry.recording if entry else None
        if not isinstance(expected, Recording):
            totals.traces += 1
        trace, generators = Trace(), _global_generators()
        with context.changed(trace=trace):
            result = self.function(*roots["args"], **roots["kwargs"])
        after = Survey(roots, self._names)

        recording = None
        if (position := before.first_difference(after.tokens)) is not None:
            self._report_change(before, position, len(after.tensors) > len(before.tensors))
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

        self._changes = 0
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
        if self._traces >= notices.TOO_MANY and position is not None:
            old, new = _describe(self._last_tokens[position]), _describe(survey.tokens[position])
            change = f"changed from {old} to {new}" if old and new else "changed"
            notices.consider_explained()
            self._warn(
                f"has been traced {self._traces} times. Last, `{self._path(survey, position)}` "
                f"{change}. Keep shapes to a few sizes, and hold a changing number in a tensor.",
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

    def _report_change(self, survey: Survey, position: int, adds_tensors: bool) -> None:
        """A first call may set state up, as may the first with each lazy model or optimizer."""
        self._changes += 1
        if self._changes >= (notices.TOO_MANY if adds_tensors else 2) and not self._has_warned:
            path = self._path(survey, position)
            source = line_naming(survey.codes, re.findall(r"\w+", path)[::-1])
            self._refuse(Refusal(f"changes `{path}`", source or here()))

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


# The parameters of a compiled layer are part of any tree that holds it.
trees.readers[Compiled] = lambda compiled: [("function", compiled.function)]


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
