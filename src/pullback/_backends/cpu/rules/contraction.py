"""Products of matrices whose axes may each span several loops."""

import copy
import math
from typing import NamedTuple

from pullback._backends.cpu import matrix_unit, threads, views
from pullback._backends.cpu.blocking import BlockedContraction
from pullback._backends.cpu.layout import Digit, Layout, common_sizes
from pullback._backends.cpu.lowering import Lowering
from pullback._backends.cpu.matrix_products import MatrixContraction
from pullback._backends.cpu.rules.reduction import along, largest_divisor
from pullback._backends.cpu.target import Target
from pullback._backends.cpu.terms import Storage, Term, members
from pullback._backends.cpu.tiles import Axis, Contraction, Method, Tile, best_tile
from pullback._graph import ops
from pullback._graph.node import Node, RuleTable
from pullback._graph.types import Shape, float32

rules, expansions = RuleTable(), RuleTable()

# A matmul that is summed in one go. The operands of the others hold bfloat16: see `Method`.
product, product_of_pairs, product_of_bfloat16 = (copy.copy(ops.matmul) for _ in range(3))
product.name, product_of_pairs.name = "product", "product_of_pairs"
product_of_bfloat16.name = "product_of_bfloat16"

_SHORTEST_SUM, _MOST_PARTIAL_ELEMENTS = 512, 2**19
_TRANSPOSE_CYCLES = 1.0
_CACHE_BYTES, _LEAST_BLOCKED = 2**20, 64
# Elements so many bytes apart crowd into few sets of the cache.
_LONG_STRIDE = 512
# How many times as long a tile takes over such a `left`, and a transpose that exceeds the cache.
_STRIDED, _FROM_MEMORY = 1.3, 3
_SWAP = views.transposed((0, 2, 1))


def most_parts(length: int, outputs: int) -> int:
    """Into how many sums a long one with few outputs is cut, for threads and for accuracy."""
    parts = min(length // _SHORTEST_SUM, _MOST_PARTIAL_ELEMENTS // outputs)
    return parts if parts >= 4 else 1


def product_in_parts(left: Node, right: Node, parts: int) -> Node:
    """Return `left @ right`, as the sum of the products of equal parts of the summed axis."""
    if parts == 1:
        return product(left, right)
    *batch, rows, length = left.shape
    rank = len(batch)
    left = ops.reshape(left, shape=(*batch, rows, parts, length // parts))
    left = ops.transpose(left, axes=(*range(rank), rank + 1, rank, rank + 2))
    right = ops.reshape(right, shape=(*batch, parts, length // parts, right.shape[-1]))
    return ops.sum(product(left, right), axes=(rank,))


@expansions.of(ops.matmul)
def _matmul(left: Node, right: Node) -> Node:
    result, (*batch, _, length) = product(left, right), left.shape
    if length == 0:
        return ops.filled(0, left.dtype, result.shape)
    if result.shape[-1] == 1:  # A tile would have one lane.
        products = ops.multiply(left, ops.reshape(right, shape=(*batch, 1, length)))
        return ops.reshape(ops.sum(products, axes=(len(batch) + 1,)), shape=result.shape)
    most = most_parts(length, result.type.size)
    parts = largest_divisor(length, most)
    if parts > most // 4:
        return product_in_parts(left, right, parts)
    pieces = range(length - length % most), range(length - length % most, length)
    body, rest = ((along(left, len(batch) + 1, x), along(right, len(batch), x)) for x in pieces)
    return ops.add(product_in_parts(*body, most), product(*rest))


@rules.of(product)
@rules.of(product_of_pairs)
@rules.of(product_of_bfloat16)
def _product(lowering: Lowering, node: Node) -> Term:
    batch, (rows, columns) = math.prod(node.shape[:-2]), node.shape[-2:]
    length = node.inputs[0].shape[-1]
    left = _operand(lowering, node.inputs[0], (batch, rows, length))
    right = _operand(lowering, node.inputs[1], (batch, length, columns))
    method = _method(node, lowering.target)
    if method in (Method.ONE_PIECE, Method.THREE_PIECES):
        return _on_matrix_unit(lowering, left, right, method)
    # The transposed product has the same bits, and may need less to be rearranged.
    is_wanted = _is_read_transposed(lowering, node)
    turning = _TRANSPOSE_CYCLES * rows * columns * (-1 if is_wanted else 1)
    if _cycles(right.transposed(), left.transposed()) + turning < _cycles(left, right):
        out = _multiply(lowering, right.transposed(), left.transposed(), method)
        out = lowering.view(out, (batch, columns, rows), _SWAP)
        # A reduction along the rows of a large transpose would miss the cache at every element.
        is_far = not is_wanted and rows * columns * node.dtype.itemsize > _CACHE_BYTES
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


def _operand(lowering: Lowering, x: Node, shape: Shape) -> "_Matrices":
    """Store a large formula of a transpose in the order of memory: blocks are cheap to turn."""
    term, flipped = lowering.term(x), (shape[0], shape[2], shape[1])
    loads = [each.place[1] for each in members([term]) if each.is_load]
    turned = views.viewed(Layout.contiguous(x.type.size), flipped, _SWAP)
    if not term.is_load and x.type.nbytes > _CACHE_BYTES and loads == [turned]:
        stored = lowering.store(lowering.view(term, shape, _SWAP), flipped)
        return _Matrices(lowering, stored, flipped).transposed()
    return _Matrices(lowering, lowering.load(x), shape)


class _Matrices:
    """A load of shape `(batch, rows, columns)`, with the layout of each of those axes."""

    def __init__(self, lowering: Lowering, load: Term, shape: Shape) -> None:
        if load.place[1].by_axis(shape) is None:
            load = lowering.store(load, shape)
        self.lowering, self.load, self.shape = lowering, load, shape
        self.batch, self.rows, self.columns = map(Layout.of, load.place[1].by_axis(shape) or ())

    def transposed(self) -> "_Matrices":
        load = self.lowering.view(self.load, self.shape, _SWAP)
        return _Matrices(self.lowering, load, (self.shape[0], self.shape[2], self.shape[1]))

    @property
    def is_free_to_pack(self) -> bool:
        return self.load.storage in self.lowering.constants

    @property
    def is_strided(self) -> bool:
        """Whether it is a transpose whose columns lie far apart."""
        down, across = (x.digits[-1].stride if x.digits else 0 for x in (self.rows, self.columns))
        return down == 1 and abs(across) * self.load.dtype.itemsize >= _LONG_STRIDE

    @property
    def has_contiguous_rows(self) -> bool:
        return self.columns == Layout.contiguous(self.shape[2])


class _Placed(NamedTuple):
    """A right operand as its kernel finds it, with the layouts of its batch and its summed axis."""

    load: Term
    batch: Layout
    summed: Layout
    panel_stride: int


def _tile(left: _Matrices, columns: int) -> Tile:
    rows = tuple(Axis(size, left=stride) for size, stride in left.rows.digits) or (Axis(1),)
    return best_tile(rows, columns, left.load.dtype, left.lowering.target)


def _suits_blocks(left: _Matrices, right: _Matrices) -> bool:
    """Whether `right` exceeds the cache, or `left` crosses memory in long strides."""
    (_, rows, length), columns = left.shape, right.shape[2]
    is_transposed = right.rows == Layout.contiguous(length) and len(right.columns.digits) == 1
    if (
        min(length, columns) < _LEAST_BLOCKED
        or right.is_free_to_pack
        or not (right.has_contiguous_rows or is_transposed)
        or not _share_loops(left, right)
    ):
        return False
    is_large = length * columns * right.load.dtype.itemsize >= left.lowering.target.cache_bytes
    return is_large or (rows >= _LEAST_BLOCKED and left.is_strided)


def _cycles(left: _Matrices, right: _Matrices) -> float:
    _, length, columns = right.shape
    multiplying = _tile(left, columns).cycles
    if _suits_blocks(left, right):  # It packs as it goes, within the cache.
        turned = columns * (not right.has_contiguous_rows) + left.shape[1] * (
            not left.has_contiguous_rows
        )
        return length * (multiplying + _TRANSPOSE_CYCLES / 2 * turned)
    turned = 0 if right.has_contiguous_rows or right.is_free_to_pack else columns
    if length * columns * right.load.dtype.itemsize > _CACHE_BYTES:
        turned *= _FROM_MEMORY
    return length * (
        multiplying * (_STRIDED if left.is_strided else 1) + _TRANSPOSE_CYCLES * turned
    )


def _on_matrix_unit(lowering: Lowering, left: _Matrices, right: _Matrices, method: Method) -> Term:
    if len(right.columns.digits) > 1 or not _share_loops(left, right):
        right = _Matrices(lowering, lowering.store(right.load, right.shape), right.shape)
    stride = right.columns.digits[0].stride if right.columns.digits else 1
    placed = _Placed(right.load, right.batch, right.rows, stride)
    return _contract(MatrixContraction, left, placed, right.shape[2], method)


def _share_loops(left: _Matrices, right: _Matrices) -> bool:
    pairs = [(left.batch, right.batch), (left.columns, right.rows)]
    return all(common_sizes(pair) is not None for pair in pairs)


def _multiply(lowering: Lowering, left: _Matrices, right: _Matrices, method: Method) -> Term:
    (batch, rows, length), columns = left.shape, right.shape[2]
    width = _tile(left, columns).width
    placed = _Placed(right.load, right.batch, right.rows, width)
    if _suits_blocks(left, right):
        placed = placed._replace(panel_stride=right.columns.digits[0].stride)
        return _contract(BlockedContraction, left, placed, columns, method)
    # Rows that lie far apart crowd into few sets of the cache, which matters if they are reused.
    far_apart = (rows >= 64 or right.is_free_to_pack) and any(
        abs(x.stride) * left.load.dtype.itemsize >= 2048 for x in right.rows.digits[-1:]
    )
    if far_apart or not _share_loops(left, right) or not right.has_contiguous_rows:
        load = _packed(lowering, right, width)
        batches = Layout.of([Digit(batch, load.place[0].size // batch)])
        placed = _Placed(load, batches, Layout.of([Digit(length, width)]), length * width)
    return _contract(Contraction, left, placed, columns, method)


def _contract(
    kind: type[Contraction], left: _Matrices, right: _Placed, columns: int, method: Method
) -> Term:
    (batch, rows, _), lowering = left.shape, left.lowering
    out = Storage(batch * rows * columns, left.load.dtype).whole()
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


def _packed(lowering: Lowering, right: _Matrices, width: int) -> Term:
    """Copy to `(batch, panel, row, column within the panel)`."""
    batch, length, columns = right.shape
    storage = Storage(batch * math.ceil(columns / width) * length * width, right.load.dtype)
    edge = columns - columns % width
    for part in filter(None, [range(edge), range(edge, columns)]):
        across = min(width, len(part))
        shape = batch, length, len(part) // across, across
        source = lowering.part(right.load, right.shape, (range(batch), range(length), part))
        source = lowering.view(source, shape, views.transposed((0, 2, 1, 3)))
        shape = batch, shape[2], length, across
        strides = storage.size // batch, length * width, width, 1
        layout = Layout.of(map(Digit, shape, strides), offset=part.start * length)
        lowering.write(storage.seen_through(layout), source, shape)
    return storage.whole()
