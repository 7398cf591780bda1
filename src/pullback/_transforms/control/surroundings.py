"""The Python state that the body of a branch or a loop can reach.

A body is traced once and runs any number of times, so what it does to that state must become a
change of tensors in place, or have happened for good.
"""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

from pullback._base.errors import TracingError, warn
from pullback._base.shared_generators import States
from pullback._capture.survey import Survey
from pullback._graph import ops
from pullback._graph.graph import uncomputed
from pullback._runtime.context import context, node_of, rebind
from pullback._tensor.leaves import counterparts, leaves, map_leaves
from pullback._tensor.tensor import Tensor

Result = TypeVar("Result")

_MOST_TRACES = 8


class Again(Exception):
    """Ends a trace that has found a reason for another. `repair` is called between the two."""

    def __init__(self, repair: Callable[[], None] = lambda: None) -> None:
        self.repair = repair


def settled(trace: Callable[[], Result], subject: str) -> Result:
    """Call `trace` until it asks for no other try."""
    for _ in range(_MOST_TRACES):
        try:
            return trace()
        except Again as again:
            again.repair()
    raise TracingError(f"{subject} makes new state, or state of a new type, each time it runs.")


class Surroundings:
    def __init__(self, subject: str, **roots: Any) -> None:
        self._subject, self._roots = subject, roots
        self._names: set[str] = set()
        self._private: list[Any] = []

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function within a trace."""
        before, generators = Survey(self._roots, self._names), States()
        result = function(*arguments)
        after = Survey(self._roots, self._names)
        # One tensor in the place of another is a carry, whatever else either is tied to.
        tokens = [
            ours if isinstance(old, Tensor) and isinstance(new, Tensor) else theirs
            for old, new, ours, theirs in zip(
                before.values, after.values, before.tokens, after.tokens, strict=False
            )
        ]
        position = before.first_difference(tokens)
        if position is not None and len(after.tensors) > len(before.tensors):
            self._start_over(after, before.path(position))
        if len(before.values) == len(after.values):
            self._change_in_place(before, after)
        if position is not None or generators.have_moved():
            what = "draws Python's or NumPy's random numbers"
            what = what if position is None else f"changes {before.path(position)}"
            warn(
                f"{self._subject} {what}. "
                "That happens once, when it is traced, however often it runs."
            )
        return result

    def _start_over(self, after: Survey, path: str) -> None:
        """New tensors, such as a lazy layer's, stay with the values that they were made with."""
        for entry in reversed(context.journal):
            if (handle := entry.handle()) is not None and id(handle) in after.positions:
                handle._node = entry.before
        if any(node.op is ops.parameter for node in uncomputed(x._node for x in after.tensors)):
            raise TracingError(
                f"{self._subject} stores one of its tensors in {path}, where there was none.",
                hint="Return it instead, or put a tensor of its shape there beforehand.",
            )
        raise Again

    def _change_in_place(self, before: Survey, after: Survey) -> None:
        """Turn `total = total + x` into `total += x`, on a copy that nothing else refers to."""
        old = {n: before.values[n] for n in before.reassigned(after)}
        old = {n: value for n, value in old.items() if leaves(value)}
        changes = [
            (tensor, node_of(new))
            for position, value in old.items()
            for _, tensor, new in counterparts(value, after.values[position])
        ]
        for position, value in old.items():
            before.assign(position, value)
        if shared := [n for n, value in old.items() if not any(value is x for x in self._private)]:

            def repair() -> None:
                for position in shared:
                    self._private.append(map_leaves(copy.copy, old[position]))
                    before.assign(position, self._private[-1])

            raise Again(repair)
        for tensor, node in changes:
            rebind(tensor, node)
