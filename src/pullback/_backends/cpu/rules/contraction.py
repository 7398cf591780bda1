"""Products of matrices whose axes may each span several loops."""

import copy
import functools
import math
from typing import NamedTuple

from pullback._backends.cpu import matrix_unit, threads, views
from pullback._backends.cpu.blocking import BlockedContraction
from pullback._backends.cpu.layout import Digit, Layout, common_sizes
from pullback._backends.cpu.lowering import Lowering
from pullback._backends.cpu.matrix_products import MatrixContraction
from pullback._backends.cpu.operands import CACHE_BYTES, SWAP, Matrices, operand
from pullback._backends.cpu.rules.reduction import (
    largest_divisor,
    piece_length,
    pieces_of,
    piecewise,
)
from pullback._backends.cpu.target import Target
from pullback._backends.cpu.terms import Storage, Term
from pullback._backends.cpu.tiles import Axis, Contraction, Method, Tile, best_tile
from pullback._graph import ops
from pullback._graph.node import Node, RuleTable
from pullback._graph.sizes import call, ceiling, counted, is_size, smaller, span, typical
from pullback._graph.types import Dtype, float32

rules, expansions = RuleTable(), RuleTable()

# A matmul that is summed in one go. The operands of the others hold bfloat16: see `Method`.
product, product_of_pairs, product_of_bfloat16 = (copy.copy(ops.matmul) for _ in range(3))
product.name, product_of_pairs.name = "product", "product_of_pairs"
product_of_bfloat16.name = "product_of_bfloat16"

_SHORTEST_SUM, _MOST_PARTIAL_ELEMENTS = 512, 2**19
_TRANSPOSE_CYCLES = 1.0
_LEAST_BLOCKED = 64
# A transpose is packed in whole vectors, which have up to so many lanes.
_WIDEST = 16
# How many times as long a tile takes over a strided `left`, and a transpose that exceeds the cache.
_STRIDED, _FROM_MEMORY = 1.3, 3


def most_parts(length: int, outputs: int) -> int:
    """Into how many sums a long one with few outputs is cut, for threads and for accuracy."""
    parts = smaller(length // _SHORTEST_SUM, _MOST_PARTIAL_ELEMENTS // outputs)
    return parts if parts >= 4 else 1


def even_part(length: int, most: int) -> int:
    """Return the length of each of up to `most` parts, which come out even if they well can."""
    parts = largest_divisor(length, most)
    return ceiling(length, parts if parts > most // 4 else most)


def products_of_parts(left: Node, right: Node, start: int, count: int, length: int) -> Node:
    """Multiply some parts of the summed axis, which become the last axis of the batch."""
    rank = len(left.shape) - 2
    left = pieces_of(left, rank + 1, start, count, length)
    left = ops.transpose(left, axes=(*range(rank), rank + 1, rank, rank + 2))
    return product(left, pieces_of(right, rank, start, count, length))


def product_in_parts(left: Node, right: Node, length: int) -> Node:
    """Return `left @ right`, as the sum of the products of parts of that length."""
    if length == left.shape[-1]:
        return product(left, right)
    parts, rank = functools.partial(products_of_parts, left, right), len(left.shape) - 2
    return ops.sum(piecewise(left.shape[-1], length, parts, rank), axes=(rank,))


@expansions.of(ops.matmul)
def _matmul(left: Node, right: Node) -> Node:
    result, (*batch, _, length) = product(left, right), left.shape
    if length == 0:
        return ops.filled(0, left.dtype, result.shape)
    if result.shape[-1] == 1:  # A tile would have one lane.
        products = ops.multiply(left, ops.reshape(right, shape=(*batch, 1, length)))
        return ops.reshape(ops.sum(products, axes=(len(batch) + 1,)), shape=result.shape)
    outputs = result.type.size
    if (
        is_size(length)
        and typical(length) >= _SHORTEST_SUM
        and not is_size(outputs)
        and most_parts(2**31, outputs) > 1
    ):
        most = call(most_parts, length, outputs)  # One program then serves a single part too.
    elif (most := most_parts(length, outputs)) == 1:
        return result
    return product_in_parts(left, right, piece_length(even_part, length, most))


@rules.of(product)
@rules.of(product_of_pairs)
@rules.of(product_of_bfloat16)
def _product(lowering: Lowering, node: Node) -> Term:
    batch, (rows, columns) = math.prod(node.shape[:-2]), node.shape[-2:]
    length = node.inputs[0].shape[-1]
    left = operand(lowering, node.inputs[0], (batch, rows, length))
    right = operand(lowering, node.inputs[1], (batch, length, columns))
    method = _method(node, lowering.target)
    if method in (Method.ONE_PIECE, Method.THREE_PIECES):
        return _on_matrix_unit(lowering, left, right, method)
    # The transposed product has the same bits, and may need less to be rearranged.
    is_wanted = _is_read_transposed(lowering, node)
    turning = _TRANSPOSE_CYCLES * typical(rows * columns) * (-1 if is_wanted else 1)
    if _cycles(right.transposed(), left.transposed()) + turning < _cycles(left, right):
        out = _multiply(lowering, right.transposed(), left.transposed(), method)
        out = lowering.view(out, (batch, columns, rows), SWAP)
        # A reduction along the rows of a large transpose would miss the cache at every element.
        is_far = not is_wanted and typical(rows * columns) * node.dtype.itemsize > CACHE_BYTES
        return lowering.store(out, node.shape) if is_far else out
    return _multiply(lowering, left, right, method)


def _method(node: Node, target: Target) -> Method:
    if node.op is not product:
        return Method.PAIRS if node.op is product_of_pairs else Method.ONE_PIECE
    left, right = (x.shape for x in node.inputs)
    if node.dtype == float32 and matrix_unit.suits(Method.THREE_PIECES, left, right, target):
        return Method.THREE_PIECES
    return Method.VECTORS


def _is_read_transposed(lowering: Lowering, node: Node) -> bool:
    readers, rank = lowering.readers(node), len(node.shape)
    return bool(readers) and all(
        _is_read_transposed(lowering, x)
        if x.op is ops.convert
        else x.op is ops.transpose and x["axes"][-1] == rank - 2
        for x in readers
    )


class _RightOperand(NamedTuple):
    """A right operand as its kernel finds it, with the layouts of its batch and its summed axis."""

    load: Term
    batch: Layout
    summed: Layout
    panel_stride: int
    conversions: tuple[Dtype, ...] = ()


def _tile(left: Matrices, columns: int) -> Tile:
    rows = tuple(Axis(size, left=stride) for size, stride in left.rows.digits) or (Axis(1),)
    return best_tile(rows, columns, left.dtype, left.lowering.target)


def _suits_blocks(left: Matrices, right: Matrices) -> bool:
    """Whether `right` exceeds the cache, or `left` crosses memory in long strides."""
    (_, rows, length), columns = left.typical_shape, right.typical_shape[2]
    is_transposed = (
        right.rows == Layout.contiguous(left.shape[2]) and len(right.columns.digits) == 1
    )
    if (
        min(length, columns) < _LEAST_BLOCKED
        or right.is_free_to_pack
        or not (right.has_contiguous_rows or (is_transposed and left.shape[2] >= _WIDEST))
        or not _share_loops(left, right)
    ):
        return False
    is_large = length * columns * right.dtype.itemsize >= left.lowering.target.cache_bytes
    return is_large or (rows >= _LEAST_BLOCKED and left.is_strided)


def _cycles(left: Matrices, right: Matrices) -> float:
    _, length, columns = right.typical_shape
    multiplying = _tile(left, right.shape[2]).cycles
    if _suits_blocks(left, right):  # It packs as it goes, within the cache.
        turned = columns * (not right.has_contiguous_rows) + left.typical_shape[1] * (
            not left.has_contiguous_rows
        )
        return length * (multiplying + _TRANSPOSE_CYCLES / 2 * turned)
    turned = 0 if right.has_contiguous_rows or right.is_free_to_pack else columns
    if length * columns * right.dtype.itemsize > CACHE_BYTES:
        turned *= _FROM_MEMORY
    return length * (
        multiplying * (_STRIDED if left.is_strided else 1) + _TRANSPOSE_CYCLES * turned
    )


def _on_matrix_unit(lowering: Lowering, left: Matrices, right: Matrices, method: Method) -> Term:
    if len(right.columns.digits) > 1 or not _share_loops(left, right):
        right = right.stored()
    stride = right.columns.digits[0].stride if right.columns.digits else 1
    placed = _RightOperand(right.load, right.batch, right.rows, stride, right.conversions)
    return _contract(MatrixContraction, left, placed, right.shape[2], method)


def _share_loops(left: Matrices, right: Matrices) -> bool:
    pairs = [(left.batch, right.batch), (left.columns, right.rows)]
    return all(common_sizes(pair) is not None for pair in pairs)


def _multiply(lowering: Lowering, left: Matrices, right: Matrices, method: Method) -> Term:
    (batch, rows, length), columns = left.shape, right.shape[2]
    is_packed = _suits_blocks(left, right) and left.is_transposed and len(left.rows.digits) == 1
    left = left if is_packed else left.converted()
    if _suits_blocks(left, right):
        stride = right.columns.digits[0].stride
        placed = _RightOperand(right.load, right.batch, right.rows, stride, right.conversions)
        return _contract(BlockedContraction, left, placed, columns, method)
    # Rows that lie far apart crowd into few sets of the cache, which matters if they are reused.
    far_apart = (typical(rows) >= 64 or right.is_free_to_pack) and any(
        abs(typical(x.stride)) * left.dtype.itemsize >= 2048 for x in right.rows.digits[-1:]
    )
    width = _tile(left, columns).width
    if far_apart or not _share_loops(left, right) or not right.has_contiguous_rows:
        load = _packed(lowering, right, width)
        batches = Layout.of([Digit(batch, load.place[0].size // batch)])
        placed = _RightOperand(load, batches, Layout.of([Digit(length, width)]), length * width)
    else:
        right = right.converted()
        placed = _RightOperand(right.load, right.batch, right.rows, width)
    return _contract(Contraction, left, placed, columns, method)


def _contract(
    kind: type[Contraction], left: Matrices, right: _RightOperand, columns: int, method: Method
) -> Term:
    (batch, rows, _), lowering = left.shape, left.lowering
    out = Storage(batch * rows * columns, left.dtype).whole()
    lowering.steps.append(
        kind(
            left.load,
            right.load,
            out,
            batch=_axes(
                left=left.batch, right=right.batch, out=Layout.of([Digit(batch, rows * columns)])
            ),
            rows=_axes(left=left.rows, out=Layout.of([Digit(rows, columns)])),
            summed=_axes(left=left.columns, right=right.summed),
            columns=columns,
            panel_stride=right.panel_stride,
            tile=_tile(left, columns),
            method=method,
            conversions=(left.conversions, right.conversions),
            threads=threads.team().size,
            origin=lowering.origin,
        )
    )
    return out


def _axes(**layouts: Layout) -> list[Axis]:
    sizes = common_sizes(layouts.values()) or ()
    strides = {operand: layout.strides(sizes) for operand, layout in layouts.items()}
    axes = [
        Axis(size, **{name: x[n] for name, x in strides.items()}) for n, size in enumerate(sizes)
    ]
    return axes or [Axis(1)]


def _packed(lowering: Lowering, right: Matrices, width: int) -> Term:
    """Copy to `(batch, panel, row, column within the panel)`."""
    batch, length, columns = right.shape
    storage = Storage(batch * ceiling(columns, width) * length * width, right.dtype)
    whole, rest = divmod(columns, width)
    for start, panels, across in [(0, whole, width), (whole * width, 1, rest)]:
        if not (part := counted(start, panels * across)):
            continue
        shape = batch, length, panels, across
        source = lowering.part(right.term, right.shape, (span(batch), span(length), part))
        source = lowering.view(source, shape, views.transposed((0, 2, 1, 3)))
        shape = batch, shape[2], length, across
        strides = storage.size // batch, length * width, width, 1
        layout = Layout.of(map(Digit, shape, strides), offset=part.start * length)
        lowering.write(storage.seen_through(layout), source, shape)
    return storage.whole()
