"""The cache of a function's recordings: when to replay one, when to trace, and when to follow."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from pullback._backends import devices
from pullback._base.counters import totals
from pullback._base.settings import logger
from pullback._capture.any_size import AnySize, Measured
from pullback._capture.code import Watch
from pullback._capture.guards import Guarded
from pullback._capture.proof import Proof, Unprovable
from pullback._capture.recording import Recording
from pullback._capture.tracer import Tracer
from pullback._graph.node import next_serial
from pullback._graph.skeletons import Samples
from pullback._runtime.context import context
from pullback._tensor.tensor import Tensor

Recorded = TypeVar("Recorded")

MISSED: Any = object()
_MOST_SIGNATURES, _MOST_RECORDINGS = 64, 8
# So many traces of one signature may come in a row, and so many replays pay for another.
_FREE_TRACES, _REPLAYS_A_TRACE = 3, 4


class _BackOff:
    """Traces that lead to no replays get ever rarer. A replay lowers the `debt`."""

    debt = wait = 0

    def is_time_to_trace(self) -> bool:
        if self.wait > 0 and self.debt >= _FREE_TRACES * _REPLAYS_A_TRACE:
            self.wait -= 1
            return False
        self.debt = max(self.debt, 0) + _REPLAYS_A_TRACE
        self.wait = 8 ** max(1, self.debt // _REPLAYS_A_TRACE - _FREE_TRACES + 2)
        return True


class _Recordings(list[Recorded]):
    """Those of one kind of call, from the newest."""

    def __init__(self) -> None:
        self.back_off = _BackOff()

    def add(self, recording: Recorded) -> None:
        self[:] = [recording, *self[: _MOST_RECORDINGS - 1]]


class _Sizes:
    """The sizes that calls of one structure have had, and the recordings for any."""

    def __init__(self) -> None:
        self.samples, self.general = Samples(), _Recordings[AnySize]()


class _Undone(NamedTuple):
    """A traced call whose work is yet to be done, by a replay."""

    recording: Recording
    objects: list[Any]
    from_hosts: list[Tensor]


class Cache:
    """It serves any copy of a function. A call that `is_last` in its step may run at once."""

    def __init__(self, assume_pure: bool) -> None:
        self.assume_pure = assume_pure
        self._by_signature: dict[Hashable, _Recordings[Recording]] = {}
        self._by_structure: dict[Hashable, _Sizes] = {}
        self._has_recorded = self._has_general = False
        self._latest: tuple[Recording, _BackOff] | None = None
        self._watch: Watch | None = None  # Of the last traced call.

    def replay_latest(self, function: Any, args: Any, kwargs: Any, is_last: Any) -> Any:
        """Return the call's result if it repeats the one before, and else `MISSED`."""
        state = context.__dict__
        if (latest := self._latest) and not state["eager"] and state["trace"] is None:
            recording, back_off = latest
            if objects := recording.guards(args, kwargs, function):
                back_off.debt -= 1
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
                self._latest = recording, recordings.back_off
                recordings.back_off.debt -= 1
                return recording.replay(objects, is_last)
        if self._has_general and (found := self._at_new_sizes(args, kwargs, function)):
            recordings.add(found[0])
            return found[0].replay(found[1], is_last)
        self._latest, outer, state["is_one_program"] = None, state["is_one_program"], True
        try:
            if not recordings.back_off.is_time_to_trace():
                return around(functools.partial(function, *args, **kwargs), False)
            result = around(
                functools.partial(self._trace, recordings, function, args, kwargs), True
            )
        finally:
            state["is_one_program"], state["compiled_until"] = outer, next_serial()
        if type(result) is not _Undone:
            return result
        return result.recording.replay(result.objects, is_last, result.from_hosts)

    def _at_new_sizes(self, args: Any, kwargs: Any, function: Any) -> tuple[Recording, Any] | None:
        """Return a recording that serves any size, and the objects that its guards return."""
        call = Measured(args, kwargs)
        if (sizes := self._by_structure.get(call.structure)) is None:
            return None
        for general in sizes.general:
            recording = general.at(call)
            if recording and (objects := recording.guards(args, kwargs, function)):
                sizes.general.back_off.debt -= _REPLAYS_A_TRACE
                return recording, objects
        return None

    def _recordings_for(self, arguments: tuple[Any, ...]) -> _Recordings[Recording]:
        signature = _signature(arguments, depth=3)
        if (recordings := self._by_signature.get(signature)) is None:
            recordings = self._by_signature[signature] = _Recordings()
            totals.traces += 1
            if len(self._by_signature) > _MOST_SIGNATURES:
                self._by_signature.pop(next(iter(self._by_signature)), None)
        return recordings

    def _trace(
        self, recordings: _Recordings[Recording], function: Any, args: Any, kwargs: Any
    ) -> Any:
        """Run the function, and record it if the last call's code proves that this one repeats."""
        before, is_refused, logged = None, False, len(context.journal)
        call = Measured(args, kwargs)
        if len(self._by_structure) > _MOST_SIGNATURES:
            self._by_structure.clear()
        (sizes := self._by_structure.setdefault(call.structure, _Sizes())).samples.note(
            call.numbers
        )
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
            back_off = recordings.back_off
            back_off.debt = max(back_off.debt, _FREE_TRACES * _REPLAYS_A_TRACE)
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
        # A second size is a sign of more only if the first came once. A last batch is often short.
        shapes = {tuple(sample[: call.count]) for sample in sizes.samples}
        have_varied = len(shapes) > 1 + self._has_recorded and not recordings
        may_vary = recording.is_of_arguments_alone and not (context.tapes or devices.in_use)
        self._has_recorded = True
        is_due = have_varied and may_vary and sizes.general.back_off.is_time_to_trace()
        if undone := is_due and self._generalised(function, call, sizes, tracer, recording, logged):
            result, recording = undone, undone.recording
        recordings.add(recording)
        return result

    def _generalised(
        self,
        function: Any,
        call: Measured,
        sizes: _Sizes,
        tracer: Tracer,
        known: Recording,
        logged: int,
    ) -> _Undone | None:
        """Record a traced call for any size, and undo it, so that its own sizes compile nothing."""
        writes = tracer.writes()
        assert self._watch
        tracer.undo()
        try:
            general = AnySize(
                function, call, sizes.samples, Proof(self._watch, self.assume_pure), tracer, known
            )
            recording = general.at(call)
            if not recording or not (objects := recording.guards(call.args, call.kwargs, function)):
                raise Unprovable("an argument that it also reaches in another way")
        except Unprovable as reason:
            logger.info("%s is traced for each size because of %s", _name(function), str(reason))
            for tensor, node in writes.items():
                tensor._node = node
            return None
        sizes.general.add(general)
        self._has_general = True
        context.journal[logged:] = [x for x in context.journal[logged:] if x[0]() not in writes]
        return _Undone(recording, objects, [tensor for _, tensor in tracer.hosts])


def _require_no_new_state(after: Guarded, tracer: Tracer) -> None:
    """A call that sizes a layer or starts an optimizer is not like those after it."""
    for x in after.objects:
        if isinstance(x, Tensor) and id(x) not in tracer.outer and x._node.serial > tracer.start:
            raise Unprovable("a new tensor that is kept")


def _log(function: Any, reason: Unprovable) -> None:
    logger.info("The Python of %s runs again because of %s", _name(function), str(reason))


def _name(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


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
