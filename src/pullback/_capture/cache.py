"""The cache of a function's recordings: when to replay one, when to trace, and when to follow."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from pullback._base.counters import totals
from pullback._base.settings import logger
from pullback._capture.code import Watch
from pullback._capture.guards import Guarded
from pullback._capture.proof import Proof, Unprovable
from pullback._capture.recording import Recording
from pullback._capture.tracer import Tracer
from pullback._graph.node import next_serial
from pullback._runtime.context import context
from pullback._tensor.tensor import Tensor

MISSED: Any = object()
_MOST_SIGNATURES, _MOST_RECORDINGS = 64, 8
# So many traces of one signature may come in a row, and so many replays pay for another.
_FREE_TRACES, _REPLAYS_A_TRACE = 3, 4


class _Recordings(list[Recording]):
    """Those of one signature. Traces that lead to no replays get ever rarer."""

    debt = wait = 0

    def is_time_to_trace(self) -> bool:
        if self.wait > 0 and self.debt >= _FREE_TRACES * _REPLAYS_A_TRACE:
            self.wait -= 1
            return False
        self.debt = max(self.debt, 0) + _REPLAYS_A_TRACE
        self.wait = 8 ** max(1, self.debt // _REPLAYS_A_TRACE - _FREE_TRACES + 2)
        return True


class Cache:
    """It serves any copy of a function. A call that `is_last` in its step may run at once."""

    def __init__(self, assume_pure: bool) -> None:
        self.assume_pure = assume_pure
        self._by_signature: dict[Hashable, _Recordings] = {}
        self._latest: tuple[Recording, _Recordings] | None = None
        self._watch: Watch | None = None  # Of the last traced call.

    def replay_latest(self, function: Any, args: Any, kwargs: Any, is_last: Any) -> Any:
        """Return the call's result if it repeats the one before, and else `MISSED`."""
        if (latest := self._latest) and not context.eager and context.trace is None:
            recording, recordings = latest
            if objects := recording.guards(args, kwargs, function):
                recordings.debt -= 1
                return recording.replay(objects, is_last)
        return MISSED

    def call(
        self,
        function: Any,
        args: Any,
        kwargs: Any,
        is_last: Callable[[], bool],
        around: Callable[[Callable[[], Any], bool], Any] = lambda run, is_traced: run(),
    ) -> Any:
        """If the function's Python must run, `around` runs it."""
        state = context.__dict__
        if state["eager"] or state["trace"]:
            return function(*args, **kwargs)
        recordings = self._recordings_for((*args, *kwargs.values()))
        for recording in recordings:
            if objects := recording.guards(args, kwargs, function):
                self._latest, recordings.debt = (recording, recordings), recordings.debt - 1
                return recording.replay(objects, is_last)
        self._latest, outer, state["is_one_program"] = None, state["is_one_program"], True
        try:
            if recordings.is_time_to_trace():
                run = functools.partial(self._trace, recordings, function, args, kwargs)
                return around(run, True)
            return around(functools.partial(function, *args, **kwargs), False)
        finally:
            state["is_one_program"], state["compiled_until"] = outer, next_serial()

    def _recordings_for(self, arguments: tuple[Any, ...]) -> _Recordings:
        signature = _signature(arguments, depth=3)
        if (recordings := self._by_signature.get(signature)) is None:
            recordings = self._by_signature[signature] = _Recordings()
            totals.traces += 1
            if len(self._by_signature) > _MOST_SIGNATURES:
                self._by_signature.pop(next(iter(self._by_signature)), None)
        return recordings

    def _trace(self, recordings: _Recordings, function: Any, args: Any, kwargs: Any) -> Any:
        """Run the function, and record it if the last call's code proves that this one repeats."""
        before, is_refused = None, False
        try:
            if self._watch and not self.assume_pure:
                before = Guarded(Proof(self._watch, assumed=False), args, kwargs, function)
        except Unprovable as reason:
            is_refused = True
            _log(function, reason)
        tracer, watch = Tracer(is_concrete=True), Watch()
        if before:
            guards = functools.cache(functools.partial(before.guards, ()))
            tracer.has_changed = lambda: not guards()(args, kwargs, function)
        with context.changed(trace=tracer):
            result = watch.run(function, args, kwargs)
        if is_refused and self._watch and watch.unexplained == self._watch.unexplained:
            recordings.debt = max(recordings.debt, _FREE_TRACES * _REPLAYS_A_TRACE)
        self._watch = watch
        try:
            if self.assume_pure:
                after = Guarded(Proof(watch, assumed=True), args, kwargs, function)
                _require_no_new_state(after, tracer)
                recording = Recording(tracer, after, result)
            elif before:
                before.proof.require_covered(watch)
                recording = Recording(tracer, before, result)
                before.require_unchanged(recording.guards(args, kwargs, function))
            else:
                return result
        except Unprovable as reason:
            _log(function, reason)
            return result
        totals.traces += bool(recordings)  # The first was counted with the signature.
        recordings[:] = [recording, *recordings[: _MOST_RECORDINGS - 1]]
        return result


def _require_no_new_state(after: Guarded, tracer: Tracer) -> None:
    """A call that sizes a layer or starts an optimizer is not like those after it."""
    for x in after.objects:
        if isinstance(x, Tensor) and id(x) not in tracer.outer and x._node.serial > tracer.start:
            raise Unprovable("a new tensor that is kept")


def _log(function: Any, reason: Unprovable) -> None:
    name = getattr(function, "__name__", type(function).__name__)
    logger.info("The Python of %s runs again because of %s", name, str(reason))


def _signature(values: Any, depth: int) -> Any:
    """The types of the nearest tensors. It only sorts recordings, whose guards decide."""
    found = []
    for x in values:
        kind = type(x)
        if kind is Tensor:
            found.append(x._node.type)
        elif depth and (kind is dict or isinstance(x, (tuple, list))) and len(x) <= 8:
            found.append(_signature(x.values() if kind is dict else x, depth - 1))
        else:
            found.append(kind)
    return tuple(found)
