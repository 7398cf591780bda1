"""Making tensors from nodes and arrays, applying ops to them, and changing them in place."""

import functools
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback._backends import devices
from pullback._backends.buffer import Buffer, Value
from pullback._backends.lazy_buffer import LazyBuffer
from pullback._backends.sharded import LEAST_SHARDED
from pullback._base.errors import DtypeError, ShapeError
from pullback._base.source import Source, here, scope
from pullback._base.system import machine
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import NO_SINGLE_VALUE, Attributes, Node, Op, new_node
from pullback._graph.sizes import hint_of
from pullback._graph.traced_sizes import shortcut
from pullback._graph.types import Array, Dtype, Shape, TensorType, float32, kind_of
from pullback._runtime import pending
from pullback._runtime.context import context, node_of, rebind
from pullback._tensor.tensor import Tensor

MOST_AXES = 32
_new = object.__new__
_RANKS = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}
# Mixed precision narrows these. A transposed convolution is the gradient of an input.
_PRODUCTS = {ops.matmul, ops.convolution, ops.convolution_input_gradient, ops.attention.attention}


def wrap(node: Node) -> Tensor:
    tensor = _new(Tensor)
    tensor._node, tensor._frozen = node, False
    if node.value is None:
        context.pending.append(weakref.ref(tensor))
    return tensor


def holding(value: Value, source: Source, device: str | None = None) -> Tensor:
    """Return a tensor that has its value from the start."""
    tensor = _new(Tensor)
    tensor._node = new_node(ops.parameter, (), (), value.type, source, device, None, value)
    tensor._frozen = False
    return tensor


def from_array(array: Array, dtype: Dtype | None = None) -> Tensor:
    """Return a tensor that holds a copy of an array, in its dtype or `dtype`: one of ours."""
    _require_possible(array.shape)
    buffer = Buffer(TensorType(array.shape, array.dtype if dtype is None else dtype))
    buffer.view()[...] = array
    return holding(buffer, here(), scope.device)


def lazy_zeros(shape: Shape, dtype: Dtype) -> Tensor:
    """Return zeros that are an input of a program. Many take no memory until one reads them."""
    _require_possible(shape := tuple(map(operator.index, shape)))
    if (type := TensorType(shape, dtype)).size < LEAST_SHARDED:
        return from_array(np.zeros(shape, dtype))
    return holding(LazyBuffer.zeros(type), here(), scope.device)


def row_taker(array: Array, dtype: Dtype) -> Callable[[Array], Tensor]:
    """Return `lambda rows: from_array(array[rows], dtype)` for rows that exist, but quicker."""
    _require_possible(array.shape)
    source, row = here(), TensorType(array.shape[1:], dtype)
    row_size = row.nbytes
    type_of = functools.cache(lambda count: TensorType((count, *row.shape), dtype))
    # On any other, `take` would first copy the whole array.
    can_take = array.flags.c_contiguous and array.flags.aligned
    is_one_copy = can_take and array.dtype == dtype

    def take(rows: Array) -> Tensor:
        buffer = Buffer(type_of(count := len(rows)), count * row_size)
        if is_one_copy:
            array.take(rows, 0, buffer.own_view(), "clip")  # Mode "raise" copies twice.
        else:
            buffer.own_view()[...] = array.take(rows, 0) if can_take else array[rows]
        return holding(buffer, source, scope.device)

    return take


def apply(op: Op, *inputs: Tensor, **attributes: Any) -> Tensor:
    if (
        (narrow := context.products_in) is not None
        and op in _PRODUCTS
        and inputs[0].dtype == float32
        and _adds_products(op, inputs[1].shape)
    ):
        inputs = tuple(x.astype(narrow) if x.dtype == float32 else x for x in inputs)
        return apply(op, *inputs, **attributes).astype(float32)
    node = op(*map(node_of, inputs), **attributes)
    if not (size := hint_of(node.type.nbytes)) or len(node.type.shape) > MOST_AXES:
        _require_possible(tuple(map(hint_of, node.type.shape)))
    if size > machine.memory():
        machine.require_memory(size, f"A tensor of {node.type}")
    return _added(node, [node])[0]


def apply_several(op: Op, *inputs: Tensor, **attributes: Any) -> list[Tensor]:
    """Apply an op that has several results."""
    node = op(*map(node_of, inputs), **attributes)
    results = ops.results(node)
    size = hint_of(sum(each.type.nbytes for each in results))
    machine.require_memory(size, f"The result of {op.name}")
    return _added(node, results)


def call(graph: Graph, operands: Sequence[Node]) -> list[Tensor]:
    """Apply a whole graph as one op. The operands must have its parameters' types."""
    return _added(*nodes_of_call(graph, operands))


def nodes_of_call(graph: Graph, operands: Sequence[Node]) -> tuple[Node, list[Node]]:
    """Return the node of a call, and one for each of its results."""
    source, device = here(), scope.device
    node = new_node(ops.call, tuple(operands), (("graph", graph),), NO_SINGLE_VALUE, source, device)
    result, inputs = ops.result, (node,)
    return node, [
        new_node(result, inputs, x, y, source, device, z) for x, y, z in result_forms(graph)
    ]


def result_forms(graph: Graph) -> list[tuple[Attributes, TensorType, object]]:
    """Return the attributes, type and form of each result of a call. Steps repeat, so they stay."""
    if (found := graph.derived.get(ops.result)) is None:
        found = graph.derived[ops.result] = [
            ((("index", index), ("type", output.type)), output.type, f"result {index}")
            for index, output in enumerate(graph.outputs)
        ]
    return found


def assign(target: Tensor, value: Tensor) -> Tensor:
    """Change `target` in place. It keeps its shape, dtype and device."""
    if value.shape != target.shape:
        raise ShapeError(f"A tensor of shape {target.shape} cannot become {value.shape} in place.")
    rebind(target, node_of(beside(storable(value, target.dtype), target)))
    return target


def storable(value: Tensor, dtype: Dtype) -> Tensor:
    """Convert a tensor that is about to be stored in another, unless that would change its kind."""
    if value.dtype == dtype:
        return value
    if _RANKS[kind_of(value.dtype)] > _RANKS[kind_of(dtype)]:
        raise DtypeError(
            f"Cannot store {value._node.type} in a tensor of {dtype}.",
            hint="Convert one of them with astype.",
        )
    return apply(ops.convert, value, dtype=dtype)


def beside(value: Tensor, other: Tensor) -> Tensor:
    """Return `value` on the device of `other`. Until a device is in use this adds no op."""
    if not devices.in_use:
        return value
    ours, theirs = value._node, other._node
    if context.trace is None and ours.value is not None and theirs.value is not None:
        if ours.device == theirs.device:
            return value
        if not context.tapes:  # Data stays data, so that reading a counter runs no program.
            return holding(ours.value, ours.source, theirs.device)
    return apply(ops.placement.beside, value, other)


def _added(node: Node, results: list[Node]) -> list[Tensor]:
    for tape in context.tapes:
        tape.record(node, results)
    tensors = [wrap(result) for result in results]
    if context.trace is None:
        if context.inspector is not None:
            context.inspector.run(node, results)
        elif context.eager:
            pending.evaluate(results)
        else:
            pending.limit()
    return tensors


def _adds_products(op: Op, right: Shape) -> bool:
    """An outer product, as of positions and frequencies, is no faster in half precision."""
    if op is ops.matmul:
        return not shortcut(operator.le, right[-2], 1)
    return op is not ops.convolution or math.prod(right[:-1]) > 1


def _require_possible(sizes: Shape) -> None:
    if len(sizes) > MOST_AXES:
        raise ShapeError(f"A tensor may have up to {MOST_AXES} axes, not {len(sizes)}.")
    if 0 in sizes and math.prod(filter(None, sizes)) >= 2**56:  # Its strides would overflow.
        raise ShapeError(f"Shape {sizes} is too large, even though it is empty.")
