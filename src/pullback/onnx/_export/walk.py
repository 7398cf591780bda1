"""Walking a graph, and applying the rule of each op."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from pullback._base.source import Source
from pullback._graph import ops, pairs, passes
from pullback._graph.graph import Graph
from pullback._graph.node import Node, Op, derived_from
from pullback._graph.types import (
    Dtype,
    bfloat16,
    boolean,
    float32,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
)
from pullback.onnx._export.builder import Builder, Permuted, Value, is_empty, value_of
from pullback.onnx._export.fusions import fused
from pullback.onnx._export.table import EXPANSIONS, REFUSED, RULES, WIDENED
from pullback.onnx._types import UnsupportedError

_WIDER = {
    **dict.fromkeys([boolean, int8, int16, uint8, uint16], int32),
    uint32: int64,
    bfloat16: float32,
}
_REAL_ONLY = "ONNX has it only for real numbers"


def prepared(graph: Graph) -> Graph:
    """Return a graph whose ops all have rules."""
    # Unless it has an expansion too, an op that has a rule is not decomposed.
    kept = {op: lambda *inputs, **attributes: None for op in RULES}
    graph = passes.decompose(pairs.as_pairs(graph), kept | EXPANSIONS)
    if refused := _refused(graph):
        reasons = "; ".join(f"{op.name} ({REFUSED.get(op, _REAL_ONLY)})" for op in refused)
        raise UnsupportedError(
            f"These ops cannot be exported: {reasons}.", source=_first_line(refused.values())
        )
    return graph


def _refused(graph: Graph) -> dict[Op, Node]:
    found = {node.op: node for node in graph.nodes if node.op in REFUSED}
    found |= {node["of"]: node for node in graph.nodes if node.op is pairs.on_complex}
    for node in graph.nodes:
        for body in ops.bodies(node).values():
            found |= _refused(body)
    return found


def write(builder: Builder, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
    """Add the nodes of a prepared graph, and return its outputs."""
    readers = collections.Counter(x for node in graph.nodes for x in set(node.inputs))
    readers.update(graph.outputs)
    values: dict[Node, Any] = dict(zip(graph.parameters, arguments, strict=True))
    for node in graph.nodes:
        inputs = [values[operand] for operand in node.inputs]
        if node.op is ops.result:
            result = inputs[0][node["index"]]
            values[node] = dataclasses.replace(result, is_shared=readers[node] > 1)
            continue
        with derived_from(node):
            results = _apply(builder, node, inputs, readers[node] > 1)
        values[node] = results if node.op.has_several_results else results[0]
    return [values[node] for node in graph.outputs]


def _apply(builder: Builder, node: Node, inputs: list[Value], is_shared: bool) -> list[Value]:
    op, attributes, types = node.op, dict(node.attributes), node.result_types
    made = {"op": op, "inputs": inputs, "attributes": attributes, "is_shared": is_shared}
    if not op.has_several_results and is_empty(
        types[0].shape
    ):  # Runtimes are at their weakest here.
        return [
            value_of(
                builder(
                    "Expand", builder.constant(0, types[0].dtype), builder.integers(types[0].shape)
                ),
                *types[0],
            )
        ]
    narrow = {x.dtype for x in inputs if x.dtype in _WIDER and op in WIDENED}
    if op is ops.where:
        narrow &= {inputs[1].dtype}
    wide = [
        _as(builder, x, _WIDER[x.dtype])
        if x.dtype in narrow and (place or op is not ops.where)
        else x
        for place, x in enumerate(inputs)
    ]
    written = fused(builder, op, wide, attributes) or RULES[op](builder, *wide, **attributes)
    values = []
    for index, (result, type) in enumerate(
        zip(written if isinstance(written, list) else [written], types, strict=True)
    ):
        if isinstance(result, str):
            result = value_of(result, *type)
        elif isinstance(result, Permuted):
            result = Value(result.name, *type, tuple(result.layout))
        if type.dtype in narrow:
            result = _as(builder, result, type.dtype)
        origin = made if index == 0 else {"op": None}
        values.append(dataclasses.replace(result, shape=type.shape, dtype=type.dtype, **origin))
    return values


def _as(builder: Builder, x: Value, dtype: Dtype) -> Value:
    return Value(builder.cast(x.name, dtype), x.shape, dtype, x.layout)


def _first_line(nodes: Iterable[Node]) -> Source | None:
    """Pass over numbers, and built-in layers that `trace` called, which have no line."""
    return next((node.source for node in nodes if node.source.line), None)
