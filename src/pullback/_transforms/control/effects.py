"""What the body of a branch or a loop does to Python's state.

A body is traced once and runs any number of times. So what it does must become a change of tensors
in place, or be the making of state that then lasts. Anything else is an error.
"""

import copy
import threading
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from pullback._base.errors import TracingError
from pullback._base.shared_generators import States
from pullback._base.source import Source
from pullback._capture.reach import Reach, Replacement
from pullback._graph import ops
from pullback._graph.graph import uncomputed
from pullback._runtime.context import context, node_of, rebind
from pullback._runtime.transaction import undo_since
from pullback._tensor.tensor import Tensor

Result = TypeVar("Result")

_MOST_TRACES = 8
_ONCE = "which would happen once, when it is traced, however often it runs."


class Retrace(Exception):
    """Ends a trace that has found a reason for another. `repair` is called between the two."""

    def __init__(self, repair: Callable[[], None] = lambda: None) -> None:
        self.repair = repair


def settled(trace: Callable[[], Result], subject: str) -> Result:
    """Call `trace` until it asks for no other try."""
    for _ in range(_MOST_TRACES):
        try:
            return trace()
        except Retrace as retrace:
            retrace.repair()
    raise TracingError(f"{subject} makes new state, or state of a new type, each time it runs.")


class Body:
    """Calls functions within a trace, and answers for their effects on what `roots` reach."""

    def __init__(self, subject: str, **roots: Any) -> None:
        self._subject, self._roots = subject, roots
        self._private: list[Any] = []

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        reach, generators = Reach(self._roots), _unwatched(States)
        result = function(*arguments)
        replaced, created, others = reach.effects()
        writes = [(old, node_of(new)) for each in replaced for old, new in each.pairs]
        for each in replaced:
            reach.assign(each.change, each.change.old)
        if created:
            # New tensors, such as a lazy layer's, stay with the values that they were made with.
            undo_since(0)
            for change in created:
                nodes = uncomputed(x._node for x in Reach({"": change.new}).tensors())
                if any(node.op is ops.parameter for node in nodes):
                    self._refuse(
                        reach,
                        f"stores one of its tensors in {reach.name(change.owner, change.key)}, "
                        "where there was none.",
                        "Return it instead, or put a tensor of its shape there beforehand.",
                        None if nodes[-1].op is ops.parameter else nodes[-1].source,
                    )
            raise Retrace
        if others:
            self._refuse(
                reach,
                f"changes {reach.name(others[0].owner, others[0].key)}, {_ONCE}",
                "Keep that in a tensor, or change it outside. Or use Python's own `if`, `for` or "
                "`while`, or scan(..., unroll=True).",
            )
        # Another thread, such as a loader's, may be the one that has drawn.
        if _unwatched(generators.have_moved) and (
            threading.active_count() == 1 or "random" in reach.names
        ):
            self._refuse(
                reach, f"draws Python's or NumPy's random numbers, {_ONCE}", "Use pb.random."
            )
        self._require_private(reach, replaced)
        for tensor, node in writes:  # `total = total + x` has become `total += x`.
            rebind(tensor, node)
        return result

    def _require_private(self, reach: Reach, replaced: list[Replacement]) -> None:
        """Start over with a copy of each replaced value, since others may hold the old one."""
        shared = [x for x in replaced if not any(x.change.old is y for y in self._private)]

        def repair() -> None:
            for change, old, _ in shared:
                tensors = [n for n in old.leaves() if isinstance(old.values[n], Tensor)]
                copies = {n: copy.copy(old.values[n]) for n in tensors}
                self._private.append(old.copies(copies, old.holders(tensors))[0])
                reach.assign(change, self._private[-1])

        if shared:
            raise Retrace(repair)

    def _refuse(
        self, reach: Reach, problem: str, hint: str, source: Source | None = None
    ) -> NoReturn:
        reach.undo()
        raise TracingError(f"{self._subject} {problem}", hint=hint, source=source)


def _unwatched(function: Callable[[], Result]) -> Result:
    """Our look at other libraries' generators is no part of a compiled function around the body."""
    with context.changed(trace=None):
        return function()
