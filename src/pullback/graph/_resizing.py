"""The body of a graph with free axes, at given sizes or in terms of other axes."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pullback._base.errors import ShapeError
from pullback._base.source import attributed_to
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node
from pullback._graph.resizing import Resizing
from pullback._graph.sizes import hint_of, is_size, same
from pullback._graph.types import Shape, TensorType
from pullback.graph._sizes import CheckedValues, FreeSizes, atom_of


class UnknownSizeError(Exception):
    """No input has this variable's size, though the graph needs it."""

    def __init__(self, variable: Any) -> None:
        self.variable = variable


def resized(body: Graph, values: CheckedValues) -> Graph:
    checking = _CheckedResizing(values)
    parameters = [ops.parameter(type=checking(node.type)) for node in body.parameters]
    return Graph.between(parameters, body.evaluate(parameters, checking.node))


class _CheckedResizing(Resizing):
    """Asks each op's schema again. The graph may be from a file, and native code trusts types."""

    def __init__(self, values: CheckedValues) -> None:
        super().__init__(values)
        self._results: dict[Node, tuple[TensorType, ...]] = {}

    def node(self, node: Node, inputs: list[Node]) -> Node:
        new = super().node(node, inputs)
        with attributed_to(node.source):
            if new.op.has_several_results:
                self._results[new] = new.result_types
                return new
            if new.op is ops.result:
                type = self._results[inputs[0]][new["index"]]
            else:
                type = new.op.schema(*[x.type for x in inputs], **dict(new.attributes))
            # An empty tensor still has strides, which its other sizes could overflow.
            if type != new.type or math.prod(filter(None, map(hint_of, type.shape))) >= 2**56:
                raise ShapeError(f"At these sizes {new.op} cannot give {new.type}.")
        return new


def bound(sizes: FreeSizes, expected: Mapping[str, Shape], given: Mapping[str, Shape]) -> list[Any]:
    """Return each variable's value, from the shapes of a call's inputs."""
    found: dict[int, tuple[str, Any]] = {}
    for name, shape in expected.items():
        pairs = list(zip(shape, given[name], strict=False))
        if len(shape) != len(given[name]) or any(not is_size(x) and x != y for x, y in pairs):
            raise ShapeError(f"This graph needs {name!r} of shape {shape}, but got {given[name]}.")
        for variable, size in (pair for pair in pairs if is_size(pair[0])):
            other, first = found.setdefault(id(variable), (name, size))
            if size != first:
                raise ShapeError(f"{variable} is {first} in {other!r}, but {size} in {name!r}.")
            if size < 1:
                raise ShapeError(
                    f"This graph needs {variable} >= 1, but {name!r} is {given[name]}."
                )
    return [found[id(variable)][1] for variable in sizes.variables]


class Renaming:
    """Puts graphs in terms of new `sizes`, in which each free axis of an input is a variable.

    After a cut, such an axis may have had the size `(height - 1) // 2`.
    """

    def __init__(self) -> None:
        self.sizes = FreeSizes()
        self._variables: dict[int, Any] = {}  # By the ids of old sizes, as are the hints.
        self._hints: dict[int, int] = {}

    def input_type(self, name: str, type: TensorType) -> TensorType:
        shape = [self._variable(size, f"{name}_{axis}") for axis, size in enumerate(type.shape)]
        return TensorType(tuple(shape), type.dtype)

    def follow(self, links: Sequence[tuple[TensorType, TensorType]]) -> None:
        """Note what is fed to some inputs, so that others with the same free axes agree."""
        for old, new in links:
            for variable, size in zip(old.shape, new.shape, strict=False):
                if not is_size(variable) or id(variable) in self._variables:
                    continue
                if is_size(size) and not _is_variable(size):
                    self._hints[id(variable)] = hint_of(size)
                else:
                    self._variables[id(variable)] = size

    def finished(self) -> FreeSizes | None:
        self.sizes.require_free()
        return self.sizes if self.sizes.variables else None

    def applied(self, body: Graph, old: FreeSizes | None, operands: Sequence[Node]) -> list[Node]:
        """Return the outputs of a body for operands that are in terms of the new sizes."""
        if old is not None:
            values = _SolvedValues(old)
            shapes = [(x.shape, y.shape) for x, y in zip(body.parameters, operands, strict=True)]
            values.solve([pair for x, y in shapes for pair in zip(x, y, strict=False)])
            values.keep_conditions()
            body = resized(body, values)
        fitted = [_as_type(x, y.type) for x, y in zip(operands, body.parameters, strict=True)]
        return body.evaluate(fitted, lambda node, inputs: node.with_inputs(tuple(inputs)))

    def _variable(self, size: Any, name: str) -> Any:
        if not is_size(size):
            return size
        if id(size) not in self._variables:
            name = str(size) if _is_variable(size) else name
            hint = self._hints.get(id(size), size.hint)
            name = re.sub(r"\W|^(?=\d)", "_", name)
            while name in self.sizes.names:
                name += "_"
            self._variables[id(size)] = self.sizes.variable(max(hint, 1), name)
        return self._variables[id(size)]


class _SolvedValues(CheckedValues):
    """The values that make some sizes come out as given. Not every variable need have one."""

    def __init__(self, sizes: FreeSizes) -> None:
        super().__init__(sizes, [])
        self._old = sizes

    def solve(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        """Earlier atoms come first, since later ones may follow from them."""
        free = [(size, value) for size, value in pairs if is_size(size)]
        for size, value in sorted(free, key=lambda x: sorted(map(_from_the_last, x[0].terms))[-1]):
            missing = {n for monomial in size.terms for n in monomial if not self._has(n)}
            if len(missing) == 1 and all(x.count(*missing) < 2 for x in size.terms):
                [number] = missing
                rest, slope = (self._coefficient(size, number, power) for power in (0, 1))
                self._atoms[number] = (value - rest) // slope

    def keep_conditions(self) -> None:
        for condition in self._old.kept.values():
            if all(self._has(n) for monomial in condition.size.terms for n in monomial):
                with attributed_to(condition.source):
                    if not condition.holds(self):
                        raise ShapeError(f"These sizes break the condition {condition}.")

    def _coefficient(self, size: Any, number: int, power: int) -> Any:
        return sum(
            math.prod([self._atom(n) for n in monomial if n != number], start=factor)
            for monomial, factor in size.terms.items()
            if monomial.count(number) == power
        )

    def _has(self, number: int) -> bool:
        try:
            self._atom(number)
        except UnknownSizeError:
            return False
        return True

    def _atom(self, number: int) -> Any:
        function, arguments, _ = self.sizes.atoms[number]
        if function is None and number not in self._atoms:
            raise UnknownSizeError(self.sizes.variables[arguments[0]])
        return super()._atom(number)


def _is_variable(size: Any) -> bool:
    return (atom := atom_of(size)) is not None and atom.function is None


def _from_the_last(monomial: tuple[int, ...]) -> tuple[int, ...]:
    return monomial[::-1]


def _as_type(x: Node, type: TensorType) -> Node:
    if same(x.type, type):
        return x
    if x.type != type:
        raise ShapeError(f"A graph that needs {type} cannot take {x.type}.")
    return ops.reshape(x, shape=type.shape)
