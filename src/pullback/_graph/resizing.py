"""A graph whose sizes vary, at some values of them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node, derived_from, new_node
from pullback._graph.sizes import Span, counted, is_size


class Resizing:
    """Gives graphs, nodes and attributes the `values` of their sizes. Shared parts stay shared."""

    def __init__(self, values: Callable[[Any], Any]) -> None:
        self.values = values
        self._known: dict[int, tuple[Any, Any]] = {}

    def __call__(self, x: Any) -> Any:
        if is_size(x):
            return self.values(x)
        if not isinstance(x, tuple | Span | Graph):
            return x
        if (known := self._known.get(id(x))) is None:
            known = self._known[id(x)] = x, self._changed(x)
        return known[1]

    def node(self, node: Node, inputs: list[Node]) -> Node:
        attributes, type = self(node.attributes), self(node.type)
        if node.op is ops.size:
            with derived_from(node), np.errstate(over="ignore"):
                return ops.filled(dict(attributes)["value"], type.dtype, type.shape)
        return new_node(node.op, tuple(inputs), attributes, type, node.source, node.device)

    def alone(self, node: Node) -> Node:
        """Return a node whose inputs have only their types."""
        return self.node(node, [ops.parameter(type=self(x.type)) for x in node.inputs])

    def _changed(self, x: Any) -> Any:
        if isinstance(x, Span):
            length = self(x.length)
            if not is_size(length) and length < 2:  # An empty one may start out of range.
                return counted(self(x.start) * length, length)
            return counted(self(x.start), length, self(x.step))
        if isinstance(x, Graph):
            parameters = [ops.parameter(type=self(each.type)) for each in x.parameters]
            return Graph.between(parameters, x.evaluate(parameters, self.node))
        return tuple.__new__(type(x), map(self, x))
