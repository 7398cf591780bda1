"""Nodes, the ops that make them, and tables that hold one rule for each op."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from pullback._base.source import Source, here, scope
from pullback._graph.types import Dtype, Shape, TensorType, boolean

Attributes: TypeAlias = tuple[tuple[str, Any], ...]
Rule = TypeVar("Rule", bound=Callable[..., Any])

OPS: dict[str, Op] = {}
next_serial = itertools.count().__next__
# The type of a node that has several values. A `result` node stands for each of them.
NO_SINGLE_VALUE = TensorType((), boolean)


class Node:
    """One pure value.

    Its meaning never changes. Once it has been computed it holds its `value` and lets go of its
    inputs, so that finished work can be freed. `serial` orders every node after its inputs.
    `device` is where its value is, or until then the device scope in which it was made.
    """

    __slots__ = (
        "attributes",
        "device",
        "form",
        "inputs",
        "op",
        "serial",
        "source",
        "type",
        "value",
    )
    op: Op
    inputs: tuple[Node, ...]
    attributes: Attributes
    type: TensorType
    source: Source
    device: str | None
    # If set, it stands for the op, attributes and device in a cache key, and is quick to hash.
    form: object
    serial: int
    value: Any

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> Dtype:
        return self.type.dtype

    def __getitem__(self, attribute: str) -> Any:
        return dict(self.attributes)[attribute]

    @property
    def result_types(self) -> tuple[TensorType, ...]:
        if not self.op.has_several_results:
            return (self.type,)
        types = self.op.schema(*[node.type for node in self.inputs], **dict(self.attributes))
        return tuple(types)

    def with_inputs(self, inputs: tuple[Node, ...]) -> Node:
        """Return the same op on other inputs of the same types."""
        return new_node(self.op, inputs, self.attributes, self.type, self.source, self.device)

    def __repr__(self) -> str:
        return f"<{self.op.name}: {self.type}>"


def new_node(
    op: Op,
    inputs: tuple[Node, ...],
    attributes: Attributes,
    type: TensorType,
    source: Source,
    device: str | None = None,
    form: object = None,
    value: Any = None,
) -> Node:
    """Every op comes through here, and Python calls a function faster than an `__init__`."""
    node = Node()
    node.op, node.inputs, node.attributes = op, inputs, attributes
    node.type, node.source, node.device = type, source, device
    node.form, node.serial, node.value = form, next_serial(), value
    return node


class Op:
    """An operation. Calling it checks the inputs against its schema and makes a node.

    `schema(*input_types, **attributes)` returns the result's type or raises. A composite op also
    has a `decomposition` into simpler ops, for back ends that do not take it whole. An `exact` op
    gives the same bits on every back end. One that is `on_host` runs by its NumPy rule where a
    back end has none. If it `has_several_results`, its schema returns a tuple of types.

    An op that `moves` elements computes nothing with them. It `takes_halves`, as does one that
    holds graphs: it gets 16-bit floats unwidened. An op that no file may hold `is_private`.
    """

    def __init__(
        self,
        name: str,
        schema: Callable[..., Any],
        exact: bool = False,
        *,
        on_host: bool = False,
        has_several_results: bool = False,
        moves: bool = False,
        takes_halves: bool = False,
        is_private: bool = False,
    ) -> None:
        self.name = name
        self.schema = functools.lru_cache(maxsize=1024)(schema)
        self.exact, self.on_host, self.has_several_results = exact, on_host, has_several_results
        self.moves, self.takes_halves, self.is_private = moves, moves or takes_halves, is_private
        self.decomposition: Callable[..., Any] | None = None
        OPS[name] = self

    def __call__(self, *inputs: Node, **attributes: Any) -> Node:
        result = self.schema(*[node.type for node in inputs], **attributes)
        type = NO_SINGLE_VALUE if self.has_several_results else result
        return new_node(self, inputs, tuple(sorted(attributes.items())), type, here(), scope.device)

    def decomposes(self, rule: Rule) -> Rule:
        self.decomposition = rule
        return rule

    def __repr__(self) -> str:
        return self.name


def derived_from(node: Node) -> contextlib.AbstractContextManager[None]:
    """Give the nodes that this block makes, such as a derivative's, a node's line and device."""
    return scope.changed(source=node.source, device=node.device)


def op(schema: Callable[..., TensorType]) -> Op:
    """Declare an op by its schema."""
    return Op(schema.__name__, schema)


def op_with(**traits: bool) -> Callable[[Callable[..., Any]], Op]:
    return lambda schema: Op(schema.__name__, schema, **traits)


op_with_several_results = op_with(has_several_results=True)


class RuleTable(dict[Op, Callable[..., Any]]):
    """What one back end or transformation does for each op."""

    def of(self, op: Op) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self[op] = rule
            return rule

        return register
