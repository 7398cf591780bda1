"""Sorts and running totals."""

from pullback._graph.ops import ordering
from pullback._graph.sizes import is_size
from pullback._tensor.creation import constant
from pullback._tensor.cumulative import shifted
from pullback._tensor.shape import moveaxis
from pullback._tensor.tensor import Tensor
from pullback._transforms.control.loops import scan
from pullback.onnx._export.builder import Builder, Permuted, Value
from pullback.onnx._export.table import RULES, WIDENED, expands

WIDENED.update([ordering.argsort, ordering.cumulative_sum])


@RULES.of(ordering.argsort)
def _argsort(builder: Builder, x: Value, *, axis: int) -> Permuted:
    everything, held = builder.integers([x.shape[axis]]), x.layout.index(axis)
    return Permuted(
        builder.several("TopK", 2, x.name, everything, axis=held, largest=0)[1], x.layout
    )


@RULES.of(ordering.cumulative_sum)
def _cumulative_sum(builder: Builder, x: Value, *, axis: int) -> Permuted:
    return Permuted(builder("CumSum", x.name, builder.integer(x.layout.index(axis))), x.layout)


@expands(ordering.cumulative_prod)
def _cumulative_prod(x: Tensor, *, axis: int) -> Tensor:
    """Each round doubles the number of factors that an element holds."""
    if is_size(x.shape[axis]):
        rows = moveaxis(x, axis, 0)
        _, totals = scan(
            lambda total, row: (total * row,) * 2, constant(1, x.dtype, rows.shape[1:]), rows
        )
        return moveaxis(totals, 0, axis)
    for power in range(max(x.shape[axis] - 1, 0).bit_length()):
        x = x * shifted(x, 2**power, axis, 1)
    return x
