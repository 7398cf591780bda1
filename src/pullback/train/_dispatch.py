"""Handing each event to the callbacks that listen to it."""

import functools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from pullback._base.errors import ArgumentTypeError
from pullback._tensor.conversions import free_reads
from pullback.train._events import Callback, Cancel, CancelFit, Event, Order, check_event_names
from pullback.train._idle import FunctionHandler
from pullback.train._strategy import OneProcess


class Dispatcher:
    """Follows a list of callbacks, which may change at any time."""

    def __init__(self, callbacks: Sequence[Any], strategy: OneProcess) -> None:
        self._strategy = strategy
        self.speaker: Any = None  # The callback that is running, or that has just raised.
        self.has_announced_an_error = False  # So there is no unfinished work to undo.
        self._index(callbacks)

    def emit(self, event: Event, run: Any) -> None:
        """Call the event's handlers in order, up to the first that raises."""
        if handlers := self.handlers(event, run):
            with free_reads():
                for self.speaker, handler in handlers:
                    handler(run)
            self.handlers(event, run)  # One of them may have added another.
        self.speaker = None

    def announce(self, event: Event, run: Any) -> None:
        """Call every handler, and only then raise what they raised.

        The event tells of something that is done and will not be done again, so the log must hear
        of it even if an earlier callback stops the run.
        """
        raised: list[BaseException] = []
        for callback, handler in self.handlers(event, run):
            self.speaker = callback
            try:
                handler(run)
                if run._meter.reports:  # For the callbacks that read, which come later.
                    run._collect_reports()
            except BaseException as error:
                raised.append(error)
        self.speaker = None
        if raised:
            self.has_announced_an_error = not all(isinstance(x, Cancel) for x in raised)
            raise min(raised, key=lambda x: (isinstance(x, Cancel), not isinstance(x, CancelFit)))

    def has_listeners(self, events: Sequence[Event]) -> bool:
        """Whether any handler, as of the last event, might do something at one of these."""
        for event in events:
            for _, handler in self._handlers[event]:
                if type(handler) is not FunctionHandler or not handler.is_idle():
                    return True
        return False

    def handlers(self, event: Event, run: Any) -> list[tuple[Any, Callable[[Any], Any]]]:
        """Return the run's callbacks that have the event, each with its handler."""
        callbacks = run.callbacks
        if callbacks != self._known and list(map(id, callbacks)) != self._identities:
            self._index(callbacks)
        return self._handlers[event]

    def _index(self, callbacks: Sequence[Any]) -> None:
        # Holding the callbacks keeps their ids from being used again.
        self._ordered = sorted(callbacks, key=lambda each: getattr(each, "order", Order.EDITS))
        found = [(x, self._strategy.agreeing(x, _handlers_of(x))) for x in self._ordered]
        self._handlers = {
            event: [(callback, own[event]) for callback, own in found if event in own]
            for event in Event
        }
        self._identities = list(map(id, callbacks))
        # Comparing lists is much quicker, but a callback with an `==` may equal its replacement.
        is_by_identity = {type(x).__eq__ for x in callbacks} <= {object.__eq__}
        self._known = list(callbacks) if is_by_identity else None


def _handlers_of(callback: Any) -> dict[Event, Callable[[Any], Any]]:
    if isinstance(callback, type):
        raise ArgumentTypeError(
            f"The callback {callback.__name__} is a class.", hint=f"Pass {callback.__name__}()."
        )
    methods = {event: getattr(callback, event) for event in Event if hasattr(callback, event)}
    if type(callback) is FunctionType and callback.__code__.co_argcount == 2 and not methods:
        return {event: FunctionHandler(callback, event) for event in Event}
    if callable(callback) and not methods:
        return {event: functools.partial(callback, event) for event in Event}
    if not methods and not isinstance(callback, Callback):
        raise ArgumentTypeError(
            f"A callback is a train.Callback or a function of (event, learner), not {callback!r}."
        )
    if not isinstance(callback, Callback):  # A subclass was checked when it was defined.
        check_event_names(type(callback))
    return methods
