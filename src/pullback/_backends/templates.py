"""Templates: programs that are compiled once for sizes that vary, and when to make one."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, Self, TypeVar

from pullback._base.settings import logger
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node, derived_from
from pullback._graph.resizing import Resizing
from pullback._graph.sizes import NotFixedError, Sizes, Values, hint_of, is_size
from pullback._graph.skeletons import Guesses, Samples, generalised

P = TypeVar("P")

_MOST_TEMPLATES = 16
# Tiles and blocks are chosen for the first sizes. They serve up to so many times larger or
# smaller ones, and any that are large.
_REACH, _LARGE = 8, 256
# A size gets code of its own once it has run so often, and in one of so many runs of its template.
_ENOUGH_RUNS, _ONE_IN = 16, 8


class Resizable(Protocol):
    def resized(self, values: Values, usage: "Usage") -> Self: ...


class Usage:
    """Counts the runs of one size, and in `total` those of all its template's."""

    def __init__(self, total: list[int]) -> None:
        self._total, self._before, self._runs = total, total[0], 0

    def is_steady(self) -> bool:
        """Count a run, and return whether this size deserves a compilation."""
        self._total[0] += 1
        self._runs += 1
        if self._runs % _ENOUGH_RUNS:
            return False
        since, self._before = self._total[0] - self._before, self._total[0]
        return since <= _ENOUGH_RUNS * _ONE_IN


class _Template:
    def __init__(self, sizes: Sizes, graph: Graph, compile: Callable[[Graph], Any]) -> None:
        for length in dict.fromkeys(filter(is_size, _lengths(graph))):
            hint = hint_of(length)
            least = max(2, min(hint, _LARGE) // _REACH)
            if not (length >= least and (hint >= _LARGE or length <= hint * _REACH)):
                raise NotFixedError(f"An axis of {length} has {hint} elements.")
        self.sizes, self._total = sizes, [0]
        self._program: Resizable = compile(graph)

    def at(self, values: Values | None) -> Any:
        if values is None or not values.meet_the_conditions():
            return None
        return self._program.resized(values, Usage(self._total))


def _lengths(graph: Graph) -> Iterator[int]:
    for node in (*graph.parameters, *graph.nodes):
        yield from node.shape
        for body in ops.bodies(node).values() if node.op.has_several_results else ():
            yield from _lengths(body)


class Family:
    """The templates of graphs that differ only in their sizes.

    Each holds for the sizes that take the same path through the compiler.
    """

    def __init__(self) -> None:
        self.compilations = 0  # For fixed sizes.
        self._templates: deque[tuple[_Template, Any]] = deque(maxlen=_MOST_TEMPLATES)
        self._samples = Samples()
        self._failures = 0

    def for_numbers(
        self, graph: Graph, numbers: list[int], compile: Callable[[Graph], P]
    ) -> P | None:
        """Return a program for a graph whose skeleton has these numbers, or None."""

        def guessed(are_multiples: bool) -> tuple[_Template, Any]:
            guesses = Guesses(Sizes(), self._samples, are_multiples)
            general = generalised(graph, guesses)
            return _Template(guesses.sizes, general, compile), guesses.values_for

        program: P | None = self._known(numbers)
        if program is None:
            self._samples.note(numbers)
        # Two sizes are no sign of more: the last batch of an epoch is often short.
        if program is None and self.compilations >= 2 and len(self._samples) > 1:
            program = self._new(numbers, [lambda: guessed(False), lambda: guessed(True)])
        return program

    def for_values(self, graph: Graph, values: Values, compile: Callable[[Graph], P]) -> P | None:
        """Return a program for a graph whose sizes vary, at these values, or None."""

        def renamed() -> tuple[_Template, Any]:
            sizes = Sizes()
            resizing = Resizing(Values(values.sizes, list(map(sizes.variable, values.variables))))
            template = _Template(sizes, _checked(resizing(graph)), compile)
            return template, lambda variables: Values(sizes, variables)

        program: P | None = self._known(values.variables)
        return program or self._new(values.variables, [renamed])

    def _known(self, numbers: Sequence[int]) -> Any:
        found = (template.at(values_for(numbers)) for template, values_for in list(self._templates))
        return next(filter(None, found), None)

    def _new(self, numbers: Sequence[int], ways: list[Callable[[], Any]]) -> Any:
        """After failures it tries ever more rarely."""
        self._failures += 1
        for way in ways if self._failures.bit_count() == 1 else ():
            try:
                self._templates.appendleft(way())
            except Exception as reason:  # Compiling for fixed sizes will raise any real error.
                logger.info("These sizes are compiled one by one: %r", reason)
            else:
                self._failures = 0
                return self._known(numbers)
        return None


def _checked(graph: Graph) -> Graph:
    """A trace may take two sizes as equal on a condition. Here they must be one expression."""

    def rule(node: Node, inputs: list[Node]) -> Node:
        bodies = {name: _checked(body) for name, body in ops.bodies(node).items()}
        with derived_from(node):
            return node.op(*inputs, **dict(node.attributes) | bodies)

    return graph.rewrite(rule)
