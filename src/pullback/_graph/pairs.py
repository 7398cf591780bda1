"""Complex values as pairs of real ones, for a back end that has only real numbers.

Within a graph the real and the imaginary part are separate nodes, so they fuse like any others.
At its parameters and outputs they are *packed* along a last axis of two, which is how NumPy holds
them. The memory of a complex tensor is therefore also that of its packed form.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pullback._graph import complex_functions, ops
from pullback._graph.graph import Graph
from pullback._graph.node import OPS, Attributes, Node, Op, RuleTable, derived_from, op_with
from pullback._graph.ops import linalg, ordering
from pullback._graph.ops.formulas import Formula
from pullback._graph.passes import selecting, with_bodies
from pullback._graph.sizes import call, span
from pullback._graph.types import Array, Dtype, Shape, TensorType, is_complex, real_dtype


class Pair(NamedTuple):
    real: Node
    imag: Node
    packed: Node | None = None  # If that is where the parts came from.


Value: TypeAlias = Node | Pair


@op_with(on_host=True, has_several_results=True, takes_halves=True)
def on_complex(*inputs: TensorType, **wrapped: Any) -> tuple[TensorType, ...]:
    """The NumPy rule of a complex op that has no formula in pairs, on packed values."""
    return tuple(map(packed_type, wrapped_node([x.shape for x in inputs], **wrapped).result_types))


def wrapped_node(
    shapes: Sequence[Shape], *, of: Op, dtypes: tuple[Dtype, ...], attributes: Attributes
) -> Node:
    """Return the node that `on_complex` stands for, given the shapes of its packed inputs."""
    types = [
        TensorType(x[:-1] if is_complex(y) else x, y) for x, y in zip(shapes, dtypes, strict=True)
    ]
    return of(*(ops.parameter(type=type) for type in types), **dict(attributes))


del OPS[on_complex.name]


def packed_type(type: TensorType) -> TensorType:
    return TensorType((*type.shape, 2), real_dtype(type.dtype)) if is_complex(type.dtype) else type


def packed_array(array: Array) -> Array:
    if not is_complex(array.dtype):
        return array
    return np.asarray(array, order="C")[..., None].view(real_dtype(array.dtype))


def unpacked_array(array: Array, dtype: Dtype) -> Array:
    return np.asarray(array, order="C").view(dtype)[..., 0] if is_complex(dtype) else array


def as_pairs(graph: Graph) -> Graph:
    """Return the graph without complex nodes. Its complex parameters and outputs are packed."""
    if not _has_complex(graph):
        return graph
    parameters = [ops.parameter(type=packed_type(x.type)) for x in graph.parameters]
    values = [_unpacked(x, old.dtype) for x, old in zip(parameters, graph.parameters, strict=True)]
    return Graph.between(parameters, list(map(_packed, graph.evaluate(values, _lowered))))


def _has_complex(graph: Graph) -> bool:
    return any(is_complex(node.dtype) for node in (*graph.parameters, *graph.nodes)) or any(
        _has_complex(body)
        for node in graph.nodes
        if node.op.has_several_results
        for body in ops.bodies(node).values()
    )


def _unpacked(x: Node, dtype: Dtype) -> Value:
    if not is_complex(dtype):
        return x
    shape = x.shape[:-1]
    real, imag = (ops.slice(x, ranges=(*map(span, shape), range(n, n + 1))) for n in (0, 1))
    return Pair(ops.reshape(real, shape=shape), ops.reshape(imag, shape=shape), x)


def _packed(z: Value) -> Node:
    if isinstance(z, Node):
        return z
    parts = [ops.reshape(x, shape=(*x.shape, 1)) for x in (z.real, z.imag)]
    return z.packed or ops.concatenate(*parts, axis=len(z.real.shape))


@selecting
def _lowered(node: Node, inputs: list[Any]) -> Any:
    op, types = node.op, node.result_types
    if not any(is_complex(x.dtype) for x in (*[y.type for y in node.inputs], *types)):
        return with_bodies(node, inputs, as_pairs)
    attributes = dict(node.attributes)
    with derived_from(node):
        if op in _RULES:
            return _RULES[op](*inputs, **attributes)
        if op in complex_functions.FUNCTIONS:
            pairs = [(Formula(z.real), Formula(z.imag)) for z in inputs]
            found = complex_functions.FUNCTIONS[op](*pairs)
            return found.node if isinstance(found, Formula) else Pair(*(x.node for x in found))
        if op in _BY_PARTS or (op.moves and op not in _BY_ROWS):
            return _by_parts(op, *inputs, **attributes)
        if op in _BY_ROWS or ops.bodies(node):
            bodies = {name: as_pairs(body) for name, body in ops.bodies(node).items()}
            made = op(*map(_packed, inputs), **(attributes | bodies))
        else:
            dtypes = tuple(x.dtype for x in node.inputs)
            made = on_complex(
                *map(_packed, inputs), of=op, dtypes=dtypes, attributes=node.attributes
            )
        results = ops.results(made) if made.op.has_several_results else [made]
        values = [_unpacked(x, type.dtype) for x, type in zip(results, types, strict=True)]
        return values if op.has_several_results else values[0]


# These treat each part by itself.
_BY_PARTS = {ops.add, ops.subtract, ops.negative, ops.sum, ops.overlap_add, ordering.cumulative_sum}
# These take no notice of a further axis. On the packed form, a loop can write rows in place.
_BY_ROWS = {ops.gather, ops.scatter, ops.scatter_add, ops.opaque, ops.collective.all_reduce}
_RULES = RuleTable({ops.foreign.named: lambda z, name: z})


def _by_parts(op: Op, *inputs: Value, **attributes: Any) -> Value:
    real, imag = (
        op(*(x if isinstance(x, Node) else getattr(x, part) for x in inputs), **attributes)
        for part in ("real", "imag")
    )
    return Pair(real, imag)


@_RULES.of(ops.placement.beside)
def _beside(x: Value, other: Value) -> Value:
    return x


@_RULES.of(ops.size)
def _size(*, value: Any, dtype: Dtype, shape: Shape) -> Pair:
    real, imag = (ops.filled(call(x, value), real_dtype(dtype), shape) for x in (np.real, np.imag))
    return Pair(real, imag)


@_RULES.of(ops.constant)
def _constant(*, bits: bytes, dtype: Dtype, shape: Shape) -> Pair:
    real, imag = np.frombuffer(bits, part := real_dtype(dtype))
    return Pair(ops.filled(real, part, shape), ops.filled(imag, part, shape))


@_RULES.of(ops.complex)
def _complex(real: Node, imag: Node) -> Pair:
    shape = ops.complex.schema(real.type, imag.type).shape
    return Pair(ops.broadcast(real, shape=shape), ops.broadcast(imag, shape=shape))


@_RULES.of(ops.convert)
def _convert(x: Value, *, dtype: Dtype) -> Value:
    convert = functools.partial(ops.convert, dtype=real_dtype(dtype))
    if isinstance(x, Node):
        return Pair(convert(x), ops.filled(0, real_dtype(dtype), x.shape))
    real, imag = convert(x.real), convert(x.imag)
    return Pair(real, imag) if is_complex(dtype) else ops.bitwise_or(real, imag)


def _product(op: Op, z: Pair, w: Pair) -> Pair:
    real = ops.subtract(op(z.real, w.real), op(z.imag, w.imag))
    return Pair(real, ops.add(op(z.real, w.imag), op(z.imag, w.real)))


_RULES[ops.matmul] = functools.partial(_product, ops.matmul)


def _along(shape: Shape, axis: int, positions: range) -> tuple[range, ...]:
    return tuple(positions if n == axis else span(size) for n, size in enumerate(shape))


@_RULES.of(ordering.cumulative_prod)
def _cumulative_prod(z: Pair, *, axis: int) -> Pair:
    """Each round doubles the number of factors that an element holds."""
    shape = z.real.shape

    def shifted(x: Node, places: int, fill: float) -> Node:
        kept = ops.slice(x, ranges=_along(shape, axis, range(shape[axis] - places)))
        ranges = _along(shape, axis, range(places, shape[axis]))
        return ops.pad(kept, ops.filled(fill, x.dtype), ranges=ranges, shape=shape)

    for power in range(max(shape[axis] - 1, 0).bit_length()):
        earlier = Pair(shifted(z.real, 2**power, 1), shifted(z.imag, 2**power, 0))
        z = _product(ops.multiply, z, earlier)
    return z


@_RULES.of(linalg.solve)
def _solve(a: Pair, b: Pair, *, transposed: bool = False) -> Pair:
    """As a real system of twice the size it has the same condition, and stays in native code."""
    rows, size = len(a.real.shape) - 2, a.real.shape[-1]
    real, imag = a.real, a.imag
    if transposed:
        real, imag = (ops.transpose(x, axes=(*range(rows), rows + 1, rows)) for x in (real, imag))
    beside, above = (functools.partial(ops.concatenate, axis=axis) for axis in (rows + 1, rows))
    matrix = above(beside(real, ops.negative(imag)), beside(imag, real))
    x = linalg.solve(matrix, above(b.real, b.imag))
    upper, lower = (_along(x.shape, rows, range(start, start + size)) for start in (0, size))
    return Pair(ops.slice(x, ranges=upper), ops.slice(x, ranges=lower))
