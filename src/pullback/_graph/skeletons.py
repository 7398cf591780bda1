"""Graphs that differ only in their sizes, and one graph, whose sizes vary, that stands for them.

The expressions are guessed from a few samples. A wrong guess costs only time: the graph serves
another only if it comes to that very graph.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node, derived_from
from pullback._graph.sizes import Sizes, Values, call, common_factor, counted, is_size
from pullback._graph.types import Dtype

_LENGTHS = frozenset({"count", "length", "size"})
_MOST_FACTORS = _MOST_SAMPLES = 5


class Skeleton(NamedTuple):
    """A graph's `structure`, and the sizes, positions and constants that are left out of it."""

    structure: Hashable
    numbers: list[int]


def skeleton_of(graph: Graph) -> Skeleton:
    known: dict[Any, tuple[int, list[int]]] = {}
    kinds: dict[Hashable, int] = {}

    def kind_of(node: Node) -> tuple[int, list[int]]:
        def body(inner: Graph) -> Hashable:
            structure, its = walk(inner)
            numbers.extend(its)
            return structure

        numbers: list[int] = []
        bare = _attributes(node, numbers.append, numbers.append, lambda *parts: parts, body)
        return kinds.setdefault((node.op, *bare.items()), len(kinds)), numbers

    def walk(graph: Graph) -> Skeleton:
        positions = {node: n for n, node in enumerate(graph.parameters + graph.nodes)}
        structure, numbers = list[int](), list[int]()
        for node in positions:
            if (found := known.get(key := (node.op, node.attributes))) is None:
                found = known[key] = kind_of(node)
            structure += ~found[0], *map(positions.__getitem__, node.inputs)
            numbers += found[1]
        return Skeleton((tuple(structure), *map(positions.__getitem__, graph.outputs)), numbers)

    structure, numbers = walk(graph)
    return Skeleton((structure, *kinds), numbers)


def _attributes(
    node: Node,
    size: Callable[[int], Any],
    constant: Callable[[int], Any],
    positions: Callable[..., Any],
    body: Callable[[Graph], Any],
) -> dict[str, Any]:
    """Return a node's attributes with each part that may vary replaced, always in one order."""

    def length(n: int) -> Any:
        return size(n) if n > 1 else n  # Empty axes, and those that broadcast, are structure.

    def replaced(name: str, x: Any) -> Any:
        if name == "type":
            return x._replace(shape=tuple(map(length, x.shape)))
        if name == "shape":
            return tuple(map(length, x))
        if name == "ranges":
            return tuple([positions(size(r.start), length(len(r)), r.step) for r in x])
        if name == "bits" and node.op is ops.constant and len(x) <= 8:
            return constant(int.from_bytes(x, "little", signed=True))
        if name in _LENGTHS and type(x) is int:
            return length(x)
        return body(x) if isinstance(x, Graph) else x

    return {name: replaced(name, x) for name, x in node.attributes}


class Samples(deque[list[int]]):
    """The numbers of the last few graphs or calls of one structure."""

    def __init__(self) -> None:
        super().__init__(maxlen=_MOST_SAMPLES)

    def note(self, numbers: list[int]) -> None:
        if numbers in self:
            self.remove(numbers)
        self.append(numbers)


class Guesses:
    """Expressions for the numbers of some samples, one position after another.

    The last sample gives the hints. With `are_multiples`, a factor that all share is taken to stay.
    """

    def __init__(
        self, sizes: Sizes, samples: Sequence[list[int]], are_multiples: bool = False
    ) -> None:
        self.sizes, self._are_multiples = sizes, are_multiples
        self._columns = enumerate(zip(*samples, strict=True))
        self._samples = [Values(sizes, []) for _ in samples]
        self._known: dict[tuple[int, ...], Any] = {}
        self._constants: dict[tuple[int, ...], Any] = {}
        self._last = samples[-1]
        self._varying: dict[int, Any] = {}  # By position.
        self._sources: list[tuple[int, int]] = []  # Each variable's position, and its factor there.

    def size(self, near: Sequence[int] = ()) -> Any:
        """Return the next number. `near` has sizes that it may well be made of."""
        position, values = next(self._columns)
        if len(set(values)) == 1:
            return values[0]
        if values not in self._known:
            fitting = (x for x in self._candidates(values, near) if self._values(x) == values)
            factor = math.gcd(*values) if self._are_multiples else 1
            if (found := next(fitting, None)) is None:
                found = self._variable(position, values, factor)
            self._known[values] = found
        return self._varying.setdefault(position, self._known[values])

    def constant(self) -> Any:
        """Return the next number, which has nothing to do with any size."""
        position, values = next(self._columns)
        if len(set(values)) == 1:
            return values[0]
        if values not in self._constants:
            self._constants[values] = self._variable(position, values, 1)
        return self._varying.setdefault(position, self._constants[values])

    def values_for(self, numbers: list[int]) -> Values | None:
        """Return the values at which the guesses come to these numbers, if there are any."""
        values = Values(self.sizes, [numbers[n] // factor for n, factor in self._sources])
        expected = self._last.copy()
        for position, size in self._varying.items():
            expected[position] = values(size)
        return values if expected == numbers else None

    def _variable(self, position: int, values: tuple[int, ...], factor: int) -> Any:
        self._sources.append((position, factor))
        for sample, value in zip(self._samples, values, strict=True):
            sample.variables.append(value // factor)
        return factor * self.sizes.variable(values[-1] // factor)

    def note(self, size: int) -> None:
        if is_size(size):
            self._known.setdefault(self._values(size), size)

    def _values(self, size: int) -> tuple[int, ...]:
        return tuple([sample(size) for sample in self._samples])

    def _candidates(self, values: tuple[int, ...], near: Sequence[int]) -> Iterator[Any]:
        wanted = values[-1]
        near = [x for x in near or self._known.values() if is_size(x)][:_MOST_FACTORS]
        for count in range(1, len(near) + 1):
            for factors in itertools.combinations(near, count):
                if hint := self._values(product := math.prod(factors))[-1]:
                    common = math.gcd(wanted, hint)
                    if common_factor(product) % (hint // common) == 0:
                        yield product // (hint // common) * (wanted // common)
        others = [*near, *self._known.values()]
        for size in others:
            yield size + (wanted - self._values(size)[-1])
            yield wanted + self._values(size)[-1] - size
        for one, other in itertools.product(near, others):
            yield from (one + other, one - other, other - one)


def generalised(last: Graph, guesses: Guesses) -> Graph:
    """Return the last sample's graph with the guesses in it. A schema raises if they conflict."""

    def rebuilt(node: Node, inputs: list[Node]) -> Node:
        near = [size for x in inputs for size in x.shape]
        op, attributes = (
            node.op,
            _attributes(
                node,
                lambda _: guesses.size(near),
                lambda _: guesses.constant(),
                counted,
                lambda body: generalised(body, guesses),
            ),
        )
        if is_size(attributes.get("bits")):
            op, attributes["value"] = ops.size, call(_number, attributes.pop("bits"), node.dtype)
        elif op is ops.constant:
            attributes["bits"] = node["bits"]
        with derived_from(node):
            made = op(*inputs, **attributes)
        for type in made.result_types:
            for size in type.shape:
                guesses.note(size)
        return made

    parameters = [rebuilt(node, []) for node in last.parameters]
    return Graph.between(parameters, last.evaluate(parameters, rebuilt))


def _number(bits: int, dtype: Dtype) -> Any:
    return np.frombuffer(bits.to_bytes(dtype.itemsize, "little", signed=True), dtype)[0]
