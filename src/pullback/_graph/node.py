"""Nodes, the ops that make them, and tables that hold one rule for each op."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from pullback._graph.types import Dtype, Shape, TensorType
from pullback._source import Source, here

Attributes: TypeAlias = tuple[tuple[str, Any], ...]
Rule = TypeVar("Rule", bound=Callable[..., Any])

OPS: dict[str, Op] = {}
next_serial = itertools.count().__next__


class Node:
    """One pure value.

    Its meaning never changes. Once it has been computed it holds its `value` and lets go of its
    inputs, so that finished work can be freed. `serial` orders every node after its inputs.
    """

    __slots__ = ("attributes", "inputs", "op", "serial", "source", "type", "value")

    def __init__(
        self,
        op: Op,
        inputs: tuple[Node, ...],
        attributes: Attributes,
        type: TensorType,
        source: Source,
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.attributes = attributes
        self.type = type
        self.source = source
        self.serial = next_serial()
        self.value: Any = None

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> Dtype:
        return self.type.dtype

    def __getitem__(self, attribute: str) -> Any:
        return dict(self.attributes)[attribute]

    def with_inputs(self, inputs: tuple[Node, ...]) -> Node:
        """Return the same op on other inputs of the same types."""
        return Node(self.op, inputs, self.attributes, self.type, self.source)

    def __repr__(self) -> str:
        return f"<{self.op.name}: {self.type}>"


class Op:
    """An operation. Calling it checks the inputs against its schema and makes a node.

    `schema(*input_types, **attributes)` returns the result's type or raises. A composite op also
    has a `decomposition` into simpler ops, for back ends that do not take it whole. An `exact` op
    gives the same bits on every back end.
    """

    def __init__(self, name: str, schema: Callable[..., TensorType], exact: bool = False) -> None:
        self.name = name
        self.schema = functools.lru_cache(maxsize=1024)(schema)
        self.exact = exact
        self.decomposition: Callable[..., Node] | None = None
        OPS[name] = self

    def __call__(self, *inputs: Node, **attributes: Any) -> Node:
        result = self.schema(*[node.type for node in inputs], **attributes)
        return Node(self, inputs, tuple(sorted(attributes.items())), result, here())

    def decomposes(self, rule: Rule) -> Rule:
        self.decomposition = rule
        return rule

    def __repr__(self) -> str:
        return self.name


def op(schema: Callable[..., TensorType]) -> Op:
    """Declare an op by its schema."""
    return Op(schema.__name__, schema)


class RuleTable(dict[Op, Callable[..., Any]]):
    """What one back end or transformation does for each op."""

    def of(self, op: Op) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self[op] = rule
            return rule

        return register
