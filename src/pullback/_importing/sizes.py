"""Reading a tensor that is computed from free sizes alone, as a model's shapes are."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback._backends import reference
from pullback._graph import ops
from pullback._graph.graph import uncomputed
from pullback._graph.node import Node, Op
from pullback._graph.sizes import decided, larger, quotient, smaller, vary
from pullback._graph.types import Array, int64
from pullback._tensor.tensor import Tensor

_REARRANGING = {ops.reshape, ops.transpose, ops.broadcast, ops.slice, ops.concatenate, ops.gather}
_ARITHMETIC: dict[Op, Callable[..., Any]] = {
    ops.add: operator.add,
    ops.subtract: operator.sub,
    ops.multiply: operator.mul,
    ops.floor_divide: quotient,
    ops.remainder: operator.mod,
    ops.negative: operator.neg,
    ops.maximum: larger,
    ops.minimum: smaller,
    ops.absolute: abs,
    ops.equal: operator.eq,
    ops.not_equal: operator.ne,
    ops.less: operator.lt,
    ops.less_equal: operator.le,
    ops.convert: lambda x: x,
    ops.sign: lambda x: (x > 0) - (x < 0),
    ops.where: lambda condition, x, y: x if condition else y,
}


def sizes_in(x: Tensor) -> Array | None:
    """Return the elements, as objects if any varies. None means that they depend on data."""
    nodes = uncomputed([x._node])
    if not any(node.op is ops.size for node in nodes) or any(map(_is_unknown, nodes)):
        return None
    found: dict[Node, list[Any]] = {}
    for node in nodes:
        operands = [
            found[y] if y in found else y.value.view().ravel().tolist() for y in node.inputs
        ]
        found[node] = _elements(node, operands)
    if not vary(*(elements := found[x._node])):
        return np.array(elements, x.dtype).reshape(x.shape)
    return np.fromiter(elements, object).reshape(x.shape)


def _is_unknown(node: Node) -> bool:
    if node.op is ops.identity:  # A trace sees each tensor from outside through one.
        return node.inputs[0].op is not ops.size
    return node.op is ops.parameter or node.op.has_several_results or vary(*node.shape)


def _elements(node: Node, operands: list[list[Any]]) -> list[Any]:
    if node.op is ops.size:
        return [node["value"] if node.dtype == int64 else decided(node["value"])] * node.type.size
    if node.op is ops.identity:
        return operands[0]
    if node.op in _REARRANGING and node.dtype == int64:
        return _rearranged(node, operands)
    are_exact = all(x.dtype in (int64, bool) for x in node.inputs)
    if (
        node.op in _ARITHMETIC
        and are_exact
        and node.dtype in (int64, bool)
        and (node.op is not ops.convert or node.dtype == int64)
        and any(vary(*x) for x in operands)
    ):
        places = np.broadcast_arrays(*[_positions(x.shape) for x in node.inputs])
        columns = [[x[n] for n in each.flat] for x, each in zip(operands, places, strict=True)]
        return list(map(_ARITHMETIC[node.op], *columns))
    arrays = list(map(_fixed, node.inputs, operands))
    return list(reference.compute(node, arrays).ravel().tolist())


def _rearranged(node: Node, operands: list[list[Any]]) -> list[Any]:
    """Let the op move the elements' positions."""
    pool, arrays = list[Any](), list[Array]()
    for x, elements in zip(node.inputs, operands, strict=True):
        is_index = node.op is ops.gather and bool(arrays)
        arrays.append(_fixed(x, elements) if is_index else len(pool) + _positions(x.shape))
        pool += elements
    return [pool[n] for n in reference.compute(node, arrays).flat]


def _positions(shape: Sequence[int]) -> Array:
    return np.arange(math.prod(shape), dtype=int64).reshape(shape)


def _fixed(node: Node, elements: list[Any]) -> Array:
    return np.array(list(map(decided, elements)), node.dtype).reshape(node.shape)
