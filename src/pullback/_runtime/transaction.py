"""The one transaction: a step that fails before its commit point has changed nothing."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps each call in slow enums.
import functools
from collections.abc import Callable
from typing import Any

from pullback._graph.node import next_serial
from pullback._runtime.context import Rebinding, context

Failures = type[BaseException] | tuple[type[BaseException], ...]
_SIGINT = _signal.SIGINT


class LateInterrupt(KeyboardInterrupt):
    """A Ctrl-C that came when a step could no longer be undone, so all of that step stands."""


class Transaction:
    """Undo the block's changes if it raises one of `failures`. Transactions nest.

    It calls what was passed to `on_failure`. If the block `is_step`, it restores tensors too.
    """

    __slots__ = ("_is_step", "_outer", "failures", "has_more", "is_outermost", "start", "undos")

    def __init__(self, failures: Failures = BaseException, is_step: bool = True) -> None:
        self.failures, self._is_step = failures, is_step
        # If set, it says whether the block will go on after a call that `may_end` it.
        self.has_more: Callable[[], bool] | None = None

    def __enter__(self) -> "Transaction":
        state = context.__dict__
        self.start, self._outer, state["transaction"] = next_serial(), state["transaction"], self
        self.undos: list[Callable[[], object]] = []
        self.is_outermost = self._is_step and not state["in_step"]
        if self.is_outermost:
            state["in_step"] = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        state = context.__dict__
        try:
            if error is not None and isinstance(error, self.failures) and not state["committed"]:
                self._undo()
            elif self._outer is not None:
                self._outer.undos += self.undos
        finally:
            state["transaction"] = self._outer
            if self.is_outermost:
                state["in_step"] = False
                if state["journal"]:
                    prune_journal()
                if held := state["committed"]:
                    state["committed"] = None
                    held.deliver()

    def _undo(self) -> None:
        for undo in reversed(self.undos):
            undo()
        if self._is_step:
            undo_since(self.start)
            # What the block left unfinished runs only if someone reads it.
            context.pending[:] = [
                reference
                for reference in context.pending
                if (handle := reference()) is not None and handle._node.serial < self.start
            ]


def on_failure(undo: Callable[[], object]) -> None:
    """Call `undo` if the transaction that is under way fails."""
    if (transaction := context.transaction) is not None:
        transaction.undos.append(undo)


def undo_since(serial: int) -> None:
    """Take back the changes in place since a moment."""
    journal = context.journal
    while journal and journal[-1][3] > serial:
        reference, before, _, _ = journal.pop()
        if (handle := reference()) is not None:
            handle._node = before
            if before.value is None:
                context.pending.append(reference)


def shorten_journal(serial: int) -> None:
    """Keep each tensor's first change since a moment. Later ones hold the work in between alive."""
    journal, first = context.journal, dict[int, Rebinding]()
    while journal and journal[-1][3] > serial:
        reference, before, _, moment = journal.pop()
        if (handle := reference()) is not None:
            first[id(handle)] = reference, before, handle._node, moment
    journal += first.values()


def prune_journal(done: Any = ()) -> None:
    """Forget the changes that can no longer fail, since each holds on to an old value."""
    journal, kept = context.journal, []
    for entry in journal:
        is_pending = entry[2].value is None and entry[2] not in done
        if is_pending and (handle := entry[0]()) is not None and handle._node.value is None:
            kept.append(entry)
    journal[:] = kept


class Patient:
    """A signal's handler that waits while a step is past its commit point."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __call__(self, *arguments: Any) -> None:
        if (point := context.commit_point) is None:
            self.handler(*arguments)
        else:
            point.waiting.append(functools.partial(self, *arguments))


class CommitPoint:
    """The block overwrites old values, so from here to the end of the step Ctrl-C must wait."""

    __slots__ = ("_outer", "_replaced", "late", "waiting")

    def __enter__(self) -> "CommitPoint":
        self.late: BaseException | None = None  # What another signal's handler raised meanwhile.
        self.waiting: list[Callable[[], None]] = []
        self._replaced, state = None, context.__dict__
        self._outer, state["commit_point"] = state["commit_point"], self
        try:
            handler = _signal.getsignal(_SIGINT)
            if type(handler) is not Patient and callable(handler):
                self._replaced = _signal.signal(_SIGINT, Patient(handler))
        except ValueError:  # Only the main thread handles signals.
            pass
        except BaseException:  # Ctrl-C came first.
            state["commit_point"] = self._outer
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        state = context.__dict__
        if error is None and state["in_step"] and not state["committed"]:
            state["committed"] = self
        else:
            self.deliver()

    def deliver(self) -> None:
        try:
            try:
                if self._replaced is not None:
                    _signal.signal(_SIGINT, self._replaced)
            finally:  # That handler may raise at once, and later signals must not wait here.
                context.commit_point = self._outer
            for handle in self.waiting:
                handle()
        except KeyboardInterrupt:
            raise LateInterrupt from None
        if self.late is not None:
            raise self.late
