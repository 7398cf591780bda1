"""The operands of a product, as batches of matrices in memory."""

from __future__ import annotations

from pullback._backends.cpu import views
from pullback._backends.cpu.layout import Layout
from pullback._backends.cpu.lowering import Lowering
from pullback._backends.cpu.terms import Term, members
from pullback._graph import ops
from pullback._graph.node import Node
from pullback._graph.sizes import typical
from pullback._graph.types import HALVES, Dtype, Shape, float32

CACHE_BYTES = 2**20
SWAP = views.transposed((0, 2, 1))
# Elements so many bytes apart crowd into few sets of the cache.
_LONG_STRIDE = 512


def operand(lowering: Lowering, x: Node, shape: Shape) -> Matrices:
    """Store a large formula of a transpose in the order of memory: blocks transpose cheaply."""
    term, flipped = lowering.term(x), (shape[0], shape[2], shape[1])
    load, *rest = parts = members([term])
    if (
        load.is_load
        and term.dtype == float32
        and all(each.op is ops.convert for each in rest)
        and all(each.dtype in (float32, *HALVES) for each in parts)
        and load.place[1].by_axis(shape) is not None
    ):
        return Matrices(lowering, load, shape, tuple(each.dtype for each in rest))
    loads = [each.place[1] for each in parts if each.is_load]
    turned = views.viewed(Layout.contiguous(x.type.size), flipped, SWAP)
    if not term.is_load and typical(x.type.nbytes) > CACHE_BYTES and loads == [turned]:
        stored = lowering.store(lowering.view(term, shape, SWAP), flipped)
        return Matrices(lowering, stored, flipped).transposed()
    return Matrices(lowering, lowering.load(x), shape)


class Matrices:
    """A load of shape `(batch, rows, columns)`, with the layout of each of those axes.

    Its elements are yet to go through `conversions`, which a kernel that packs them does for free.
    """

    def __init__(
        self, lowering: Lowering, load: Term, shape: Shape, conversions: tuple[Dtype, ...] = ()
    ) -> None:
        if load.place[1].by_axis(shape) is None:
            load = lowering.store(load, shape)
        self.lowering, self.load, self.shape, self.conversions = lowering, load, shape, conversions
        self.dtype = conversions[-1] if conversions else load.dtype
        self.batch, self.rows, self.columns = map(Layout.of, load.place[1].by_axis(shape) or ())

    def transposed(self) -> Matrices:
        load, (batch, rows, columns) = self.lowering.view(self.load, self.shape, SWAP), self.shape
        return Matrices(self.lowering, load, (batch, columns, rows), self.conversions)

    @property
    def typical_shape(self) -> Shape:
        return tuple(map(typical, self.shape))

    @property
    def term(self) -> Term:
        term = self.load
        for dtype in self.conversions:
            term = Term.of(ops.convert, dtype, (term,))
        return term

    def stored(self) -> Matrices:
        """Return them converted, and contiguous."""
        return Matrices(self.lowering, self.lowering.store(self.term, self.shape), self.shape)

    def converted(self) -> Matrices:
        """Return them with no conversion left to do. A transpose stays one."""
        if not self.conversions:
            return self
        return self.transposed().stored().transposed() if self.is_transposed else self.stored()

    @property
    def is_free_to_pack(self) -> bool:
        return self.load.storage in self.lowering.constants

    @property
    def is_transposed(self) -> bool:
        down, across = (x.digits[-1].stride if x.digits else 0 for x in (self.rows, self.columns))
        return down == 1 and across not in (-1, 0, 1)

    @property
    def is_strided(self) -> bool:
        """Whether it is a transpose whose columns lie far apart."""
        least = _LONG_STRIDE // self.dtype.itemsize
        return self.is_transposed and abs(typical(self.columns.digits[-1].stride)) >= least

    @property
    def has_contiguous_rows(self) -> bool:
        return self.columns == Layout.contiguous(self.shape[2])
