"""The compiled function: when it is traced, and when it is replayed."""

import functools
import random
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from pullback._base import trees
from pullback._base.counters import totals
from pullback._base.errors import (
    ArgumentTypeError,
    IndexRangeError,
    NotFiniteError,
    ReplayError,
    StepLimitError,
)
from pullback._base.shared_generators import States
from pullback._base.source import here
from pullback._base.tracebacks import shorten
from pullback._capture.recording import Recording, Trace
from pullback._capture.stand_ins import for_arrays
from pullback._capture.survey import Survey
from pullback._capture.tracer import Refusal
from pullback._capture.user_code import line_naming
from pullback._graph.node import Node
from pullback._runtime import pending
from pullback._runtime.context import context
from pullback._runtime.overwriting import LateInterrupt
from pullback._tensor.leaves import leaves
from pullback._tensor.weak import is_weak
from pullback._transforms.explanations import Explainer

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_MOST_RECORDINGS = 64
# Guards cannot see everything. So the 1st, 8th, 64th... replay is traced instead, and compared.
_THINNING = 8
# These undo a call. Any other exception leaves what the uncompiled function would have left.
_FAILURES = (
    IndexRangeError,
    NotFiniteError,
    StepLimitError,
    ReplayError,
    MemoryError,
    KeyboardInterrupt,
)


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
        self.explainer = Explainer(function)

    def __call__(self, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        stand_ins = for_arrays((*args, *kwargs.values()))
        try:
            result: Result = self._call_with(stand_ins, args, kwargs)
        except Exception as error:
            shorten(error)
            raise
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.function,)

    def __copy__(self) -> "Compiled[Parameters, Result]":
        """Return a twin that shares the recordings, which hold for any copy of the function."""
        twin = Compiled(self.function)
        twin._names, twin._entries = self._names, self._entries
        return twin

    def _call_with(self, stand_ins: Any, args: Any, kwargs: Any) -> Any:
        if stand_ins is None:
            return self._call(args, kwargs)
        given, count = stand_ins.tree, len(args)
        try:
            return self._call(given[:count], dict(zip(kwargs, given[count:], strict=True)))
        finally:
            stand_ins.write_back()

    def _call(self, args: Any, kwargs: Any) -> Any:
        if context.eager or context.trace is not None:
            return self.function(*args, **kwargs)
        roots = {"function": self.function, "args": args, "kwargs": kwargs}
        survey = Survey(roots, self._names)
        if any(map(is_weak, survey.tensors)):
            return self.function(*args, **kwargs)
        if not context.is_outermost:
            return self._replay_or_trace(roots, survey, is_whole_step=False)[0]
        # Outside a step or a derivative, a compiled call is a whole step, and so runs now.
        try:
            with pending.undone_by(_FAILURES):
                result, nodes = self._replay_or_trace(roots, survey, is_whole_step=True)
                if nodes:
                    pending.evaluate(nodes, compiled=True, is_final=True)
        except LateInterrupt:
            raise
        except _FAILURES:
            survey.restore(Survey(roots, self._names))
            raise
        return result

    def _replay_or_trace(
        self, roots: dict[str, Any], survey: Survey, is_whole_step: bool
    ) -> tuple[Any, list[Node]]:
        """Return the call's result, and the nodes that it may have left pending."""
        entry = self._entries.get(key := tuple(survey.tokens))
        if entry and isinstance(recording := entry.recording, Recording):
            if not recording.fits(survey):
                entry = None
            elif (calls := entry.calls + 1) < entry.next_check:
                entry.calls, self.explainer.changes_in_a_row = calls, 0
                return recording.replay(survey, is_whole_step)
        return self._trace(roots, survey, key, entry, is_whole_step)

    def _trace(
        self,
        roots: dict[str, Any],
        before: Survey,
        key: Hashable,
        entry: _Entry | None,
        is_whole_step: bool,
    ) -> tuple[Any, list[Node]]:
        expected = entry.recording if entry else None
        if not isinstance(expected, Recording):
            totals.traces += 1
        trace, generators, earlier = Trace(is_concrete=True), States(), len(context.pending)
        with context.changed(trace=trace):
            result = self.function(*roots["args"], **roots["kwargs"])
        after = Survey(roots, self._names)

        recording = None
        if (position := before.first_difference(after.tokens)) is not None:
            self.explainer.changed_state(before, position, len(after.tensors) > len(before.tensors))
        elif isinstance(expected, Refusal):
            pass
        elif generators.have_moved():
            source = line_naming(before.codes, ["random", *dir(random), *dir(np.random)])
            self.explainer.refused(
                Refusal("draws Python's or NumPy's random numbers", source or here())
            )
        elif (
            recording := None if trace.refusal else trace.recording(result, before, after)
        ) is None:
            assert trace.refusal
            self.explainer.refused(trace.refusal)
        if recording is None:
            made = [*leaves(result).values(), *trace.writes(), *after.tensors]
            return result, [tensor._node for tensor in made]

        self.explainer.changes_in_a_row = 0
        if entry and isinstance(expected, Recording):
            self._check(entry, expected, recording)
        else:
            self._remember(key, recording, before)
        # The replay may fail, and then nothing of the trace may be left for a later step to run.
        before.restore(after)
        del context.pending[earlier:]
        return recording.replay(before, is_whole_step, [x for _, x in trace.hosts])

    def _remember(self, key: Hashable, recording: Recording, survey: Survey) -> None:
        self._entries[key] = _Entry(recording)
        if len(self._entries) > _MOST_RECORDINGS:
            self._entries.pop(next(iter(self._entries)), None)
        self.explainer.recorded(survey)

    def _check(self, entry: _Entry, expected: Recording, traced: Recording) -> None:
        source = expected.first_difference(traced)
        if source is None:
            entry.calls += 1
            entry.next_check *= _THINNING
            return
        entry.recording = refusal = Refusal("depends on something that guards cannot see", source)
        if entry.calls > 0:
            raise ReplayError(
                f"{self.explainer.subject} {refusal.reason}, "
                "so its recent results may be out of date.",
                source=source,
                hint="Pass what changes as an argument.",
            )
        self.explainer.refused(refusal)  # Nothing has been replayed yet, so no answer was wrong.


# The parameters of a compiled layer are part of any tree that holds it.
trees.readers[Compiled] = lambda compiled: {"function": compiled.function}
