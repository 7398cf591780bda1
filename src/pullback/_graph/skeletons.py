"""Graphs that differ only in their sizes, and one graph, whose sizes vary, that stands for them.

The expressions are guessed from a few samples. A wrong guess costs only time: the graph serves
another only if it comes to that very graph.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node, derived_from
from pullback._graph.sizes import Sizes, Values, call, counted, is_size
from pullback._graph.types import Dtype

_LENGTHS = frozenset({"count", "length", "size"})
_MOST_FACTORS = 5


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
        if name == "bits" and len(x) <= 8:
            return constant(int.from_bytes(x, "little", signed=True))
        if name in _LENGTHS and type(x) is int:
            return length(x)
        return body(x) if isinstance(x, Graph) else x

    return {name: replaced(name, x) for name, x in node.attributes}


class Guesses:
    """Expressions for numbers, each of which is given as its value in every sample.

    The last sample gives the hints. With `are_multiples`, a factor that all share is taken to stay.
    """

    def __init__(self, sizes: Sizes, count: int, are_multiples: bool = False) -> None:
        self.sizes, self._are_multiples = sizes, are_multiples
        self._samples = [Values(sizes, []) for _ in range(count)]
        self._known: dict[tuple[int, ...], Any] = {}

    def size(self, values: tuple[int, ...], near: Sequence[int] = ()) -> Any:
        """`near` has sizes that it may well be made of."""
        if (known := self.known(values)) is not None:
            return known
        for candidate in self._candidates(values, near):
            if self._values(candidate) == values:
                return self._known.setdefault(values, candidate)
        factor = math.gcd(*values) if self._are_multiples else 1
        self.note(made := factor * self.variable(tuple(x // factor for x in values)))
        return made

    def known(self, values: tuple[int, ...]) -> Any:
        return values[0] if len(set(values)) == 1 else self._known.get(values)

    def variable(self, values: tuple[int, ...]) -> Any:
        for sample, value in zip(self._samples, values, strict=True):
            sample.variables.append(value)
        return self.sizes.variable(values[-1])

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
                if (product := math.prod(factors)) and (hint := self._values(product)[-1]):
                    common = math.gcd(wanted, hint)
                    scaled = product * (wanted // common)
                    if scaled % (hint // common) == 0:
                        yield scaled // (hint // common)
        others = [*near, *self._known.values()]
        for size in others:
            yield size + (wanted - self._values(size)[-1])
            yield wanted + self._values(size)[-1] - size
        for one, other in itertools.product(near, others):
            yield from (one + other, one - other, other - one)


class Generalisation:
    """A `graph` whose sizes vary, guessed from the numbers of some samples of one skeleton.

    `last` is the last sample's graph. If the guesses contradict each other, a schema raises.
    """

    def __init__(self, last: Graph, samples: Sequence[list[int]], are_multiples: bool) -> None:
        self.sizes = Sizes()
        self._guesses = Guesses(self.sizes, len(samples), are_multiples)
        self._columns = enumerate(zip(*samples, strict=True))
        self._constants: dict[tuple[int, ...], Any] = {}
        self._varying: dict[int, Any] = {}  # By position among the numbers.
        self._sources: list[tuple[int, int]] = []  # Each variable's position, and its factor there.
        self.graph = self._graph(last)
        self._fixed = list(samples[-1])
        for position in self._varying:
            self._fixed[position] = 0

    def values_for(self, numbers: list[int]) -> Values | None:
        """Return the values at which it is the graph of these numbers, if there are any."""
        values = Values(self.sizes, [numbers[n] // factor for n, factor in self._sources])
        expected = self._fixed.copy()
        for position, size in self._varying.items():
            expected[position] = values(size)
        return values if expected == numbers else None

    def _graph(self, graph: Graph) -> Graph:
        parameters = [self._node(node, []) for node in graph.parameters]
        return Graph.between(parameters, graph.evaluate(parameters, self._node))

    def _node(self, node: Node, inputs: list[Node]) -> Node:
        near = [size for x in inputs for size in x.shape]
        attributes = _attributes(
            node,
            lambda _: self._next(lambda values: self._guesses.size(values, near)),
            lambda _: self._next(self._constant),
            counted,
            self._graph,
        )
        if node.op is ops.constant and len(node["bits"]) <= 8:
            bits = attributes.pop("bits")
            attributes |= {"value": call(_number, bits, node.dtype)} if is_size(bits) else {}
        with derived_from(node):
            if "value" in attributes and node.op is ops.constant:
                made = ops.size(**attributes)
            else:
                made = node.op(*inputs, **dict(node.attributes) | attributes)
        for type in made.result_types:
            for size in type.shape:
                self._guesses.note(size)
        return made

    def _next(self, guess: Callable[[tuple[int, ...]], Any]) -> Any:
        position, values = next(self._columns)
        if is_size(found := guess(values)):
            self._varying[position] = found
            if len(self.sizes.variables) > len(self._sources):
                self._sources.append((position, found // self.sizes.variables[-1]))
        return found

    def _constant(self, values: tuple[int, ...]) -> Any:
        if len(set(values)) > 1 and values not in self._constants:
            self._constants[values] = self._guesses.variable(values)
        return self._constants.get(values, values[0])


def _number(bits: int, dtype: Dtype) -> Any:
    return np.frombuffer(bits.to_bytes(dtype.itemsize, "little", signed=True), dtype)[0]
