"""What each thread is in the middle of, and the handles through which it sees nodes."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from pullback._base import settings
from pullback._base.thread_state import ThreadState, guard
from pullback._base.trees import Leaf
from pullback._graph.node import Node, next_serial
from pullback._graph.types import Dtype


class Handle(Leaf):
    """A mutable reference to an immutable node."""

    __slots__ = ("__weakref__", "_node")
    _node: Node


# A handle, its nodes before and after a change in place, and the serial at that moment.
Rebinding: TypeAlias = tuple[weakref.ref[Handle], Node, Node, int]


class ActiveTape(Protocol):
    """A differentiation in progress."""

    def record(self, node: Node, results: Sequence[Node]) -> None: ...

    def adopt(self, node: Node) -> None: ...


class ActiveTracer(Protocol):
    """A function that is being traced."""

    start: int
    subject: str  # If it has one, a refusal is an error.

    def see(self, handle: Any) -> Node: ...

    def refuse(self, reason: str) -> None: ...

    def from_host(self, function: Any, reads_state: bool) -> Any: ...


class Context(ThreadState):
    def __init__(self) -> None:
        self.eager = settings.starts_eager()
        # Inside a run even a small read compiles, so that NumPy's rounding never feeds a step.
        self.always_compile = False
        # So does work on nodes below this serial, which may have come from a compiled function.
        self.compiled_until = 0
        # Inside a compiled function nothing but a read runs pending work.
        self.is_one_program = False
        # Python numbers are inputs of a program, so that changing one recompiles nothing. In
        # derivative and update rules they never change, and are constants.
        self.numbers_are_constants = False
        # The dtype that a learner wants its model's products in, and the one that they are in now.
        self.precision: Dtype | None = None
        self.products_in: Dtype | None = None
        self.pending: list[weakref.ref[Handle]] = []
        self.waiting = 0  # How many nodes the last run left uncomputed.
        self.called: set[int] = set()  # The ids of the models called since the last run.
        self.transaction: Any = None  # The innermost.
        self.in_step = False
        self.journal: list[Rebinding] = []
        self.commit_point: Any = None  # The innermost, for which signals wait.
        self.committed: Any = None  # The step's first, once it has overwritten something.
        self.tapes: tuple[ActiveTape, ...] = ()
        self.trace: ActiveTracer | None = None
        self.inspector: Any = None  # It runs each eager op, and looks for NaNs.
        self.compilations: dict[Any, Any] = {}
        self.too_many_programs = 8  # For one line of the user's, who is then warned.

    @property
    def is_outermost(self) -> bool:
        return not (self.in_step or self.tapes or self.trace)


context = Context()
guard(context, "numbers_are_constants", "precision", "products_in")


def node_of(handle: Handle) -> Node:
    """Return a handle's node. All uses go through here, so that a trace learns what it captures."""
    return handle._node if context.trace is None else context.trace.see(handle)


def rebind(handle: Handle, node: Node) -> None:
    """Point a handle at another node, in a way that a failure can undo."""
    state = context.__dict__
    if state["trace"] is not None:
        state["trace"].see(handle)
    if node.value is None or state["in_step"]:
        state["journal"].append((weakref.ref(handle), handle._node, node, next_serial()))
    if node.value is None:
        state["pending"].append(weakref.ref(handle))
    handle._node = node


def rebind_all(handles: Sequence[Handle], nodes: Sequence[Node]) -> None:
    """Do `rebind` for different handles and pending nodes, outside of any trace."""
    journal, pending, serial = context.journal, context.pending, next_serial()
    for handle, node in zip(handles, nodes, strict=False):
        pending.append(reference := weakref.ref(handle))
        journal.append((reference, handle._node, node, serial))
        handle._node = node


def eager() -> contextlib.AbstractContextManager[None]:
    """Inside this block, run each op at once on NumPy. Compiled functions run as plain Python."""
    return context.changed(eager=True)
