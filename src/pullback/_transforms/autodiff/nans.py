"""Finding the op that made a NaN."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pullback._backends import reference
from pullback._base.errors import NotFiniteError
from pullback._base.source import Source
from pullback._graph import checks, ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node
from pullback._graph.types import Array, is_complex, is_inexact
from pullback._runtime import pending
from pullback._runtime.context import context
from pullback._tensor.tensor import Tensor

_FINITE, _INFINITE, _NAN = range(3)
_NOUNS = {_INFINITE: "an infinity", _NAN: "a NaN"}
# Data with gaps may pass through these, and through ops that move, on its way to a mask.
_PASSING = {ops.convert, ops.scatter_add}


@contextlib.contextmanager
def find_nans() -> Iterator[None]:
    """Inside this block, the first op that makes a NaN raises a `FloatingPointError`.

    It names the op, its line and its module, in the backward pass too. Everything runs eagerly.

    An infinity raises nothing, but is named if it leads to a NaN. A NaN in the unselected branch of
    a `where` raises too, although it is harmless. A NaN that was in the data may be indexed and
    masked, and the first op that computes with it raises. A graph that was traced before the block
    is searched if a NaN comes out of it.
    """
    with Finder(raises_at_once=True).watching():
        yield


class _Origin(NamedTuple):
    """Where a value stopped being finite."""

    text: str
    source: Source
    hint: str = ""
    is_made: bool = True


class Finder:
    """Follows each NaN and infinity from the op that made it."""

    def __init__(self, raises_at_once: bool) -> None:
        self._raises_at_once = raises_at_once
        self._origins: dict[Node, _Origin] = {}
        self._when = ""

    def watching(self) -> contextlib.AbstractContextManager[None]:
        if context.trace is not None:
            context.trace.refuse("looks for NaNs")
        return context.changed(eager=True, trace=None, inspector=self)

    def run(self, node: Node, results: Sequence[Node]) -> None:
        """Compute an op, and note the origin of each result that is not finite."""
        inputs = node.inputs
        pending.evaluate(inputs)
        graph = Graph.between(list(dict.fromkeys(inputs)), results) if ops.bodies(node) else None
        pending.evaluate(results)
        for result in results if inputs else ():  # A constant is no accident.
            if level := _level(result.value.view()):
                origin = self._origin(node, inputs, level, graph)
                if origin.is_made or not _only_moves(node):
                    self._origins[result] = origin
        if self._raises_at_once and not self._when:
            self.check(results, _NAN)

    def derive(self, subject: str, rule: Callable[[], dict[int, Tensor]]) -> dict[int, Tensor]:
        """Run a rule. A slope may be NaN where its seed is zero, so only the outcome counts."""
        outer, self._when = self._when, f" in the backward pass, in {subject}"
        try:
            cotangents = rule()
        finally:
            self._when = outer
        if self._raises_at_once and not outer:
            self.check([x._node for x in cotangents.values()], _NAN)
        return cotangents

    def check(self, nodes: Iterable[Node], least: int = _INFINITE) -> None:
        """Raise for the first of `nodes` that is not finite."""
        for node in nodes:
            if (origin := self._origins.get(node)) and _level(node.value.view()) >= least:
                raise NotFiniteError(origin.text, source=origin.source, hint=origin.hint)

    def _origin(
        self, node: Node, inputs: Sequence[Node], level: int, graph: Graph | None
    ) -> _Origin:
        levels = {x: _level(x.value.view()) for x in inputs}
        if carriers := [x for x in inputs if levels[x] >= level]:
            given = _Origin(
                f"`{node.op.name}` was given {_NOUNS[level]}{self._when}.",
                node.source,
                "No op made it here: it was in the data or the weights already.",
                is_made=False,
            )
            return next((self._origins[x] for x in carriers if x in self._origins), given)
        arrays: Sequence[Array] = [x.value.view() for x in inputs]
        if graph is not None:
            node, arrays = _first_maker(graph, [x.value.view() for x in levels], level)
        hint = f"Its inputs: {'; '.join(map(_described, arrays))}."
        for cause in [self._origins[x] for x in inputs if x in self._origins][:1]:
            hint += f"\n  Before that, at {cause.source}: {cause.text}"
        return _Origin(f"`{node.op.name}` made {_NOUNS[level]}{self._when}.", node.source, hint)


def _first_maker(graph: Graph, arrays: list[Array], level: int) -> tuple[Node, Sequence[Array]]:
    """Run a graph that was traced earlier, such as a loop, and look at each op that it runs."""
    makers: list[tuple[Node, Sequence[Array]]] = []

    def observe(node: Node, inputs: Sequence[Array], value: Any) -> None:
        if not makers and inputs and _level(value) >= level > max(map(_level, inputs)):
            makers.append((node, inputs))

    with reference.observed_by(observe):
        checks.inline_with_checks(graph).evaluate(arrays, reference.compute)
    return makers[0] if makers else (graph.nodes[0], arrays)


def _only_moves(node: Node) -> bool:
    return node.op.moves or node.op in _PASSING


def _level(value: Array | list[Array]) -> int:
    if isinstance(value, list):
        return max(map(_level, value), default=_FINITE)
    if not is_inexact(value.dtype) or np.isfinite(value).all():
        return _FINITE
    return _NAN if np.isnan(value).any() else _INFINITE


def _described(array: Array) -> str:
    if is_complex(array.dtype):
        return f"real part {_described(array.real)}; imaginary part {_described(array.imag)}"
    if array.size <= 1:
        return " ".join(f"{float(x):.6g}" for x in array.flat) or "empty"
    low, high = (f"{float(x):.6g}" for x in (array.min(), array.max()))
    return f"shape {array.shape}, " + (f"all {low}" if low == high else f"from {low} to {high}")
