"""Products of matrices and of vectors."""

import math

from pullback._base.errors import ShapeError
from pullback._graph import ops
from pullback._graph.ops.requirements import broadcast_shapes
from pullback._tensor.applying import apply
from pullback._tensor.creation import promote
from pullback._tensor.elementwise import conj
from pullback._tensor.following import followed
from pullback._tensor.reduction import sum
from pullback._tensor.shape import broadcast_to, moveaxis, reshape
from pullback._tensor.tensor import Operand, Tensor


@followed
def matmul(x1: Operand, x2: Operand, /) -> Tensor:
    """Return `x1 @ x2`. Leading axes broadcast, and a vector counts as one row or one column."""
    left, right = promote(x1, x2)
    mismatch = f"Cannot multiply matrices of shapes {left.shape} and {right.shape}."
    if not left.ndim or not right.ndim or left.shape[-1] != right.shape[-min(2, right.ndim)]:
        raise ShapeError(mismatch)
    inner = left.shape[-1]
    if right.ndim <= 2:  # One large product, whose gradient needs no sum over the batch.
        rows = reshape(left, (math.prod(left.shape[:-1]), inner))
        product = apply(ops.matmul, rows, reshape(right, (inner, math.prod(right.shape[1:]))))
        return reshape(product, left.shape[:-1] + right.shape[1:])
    try:
        batch = broadcast_shapes("matmul", left.shape[:-2], right.shape[:-2])
    except ShapeError:
        raise ShapeError(mismatch) from None
    product = apply(
        ops.matmul,
        broadcast_to(left, (*batch, math.prod(left.shape[-2:-1]), inner)),
        broadcast_to(right, batch + right.shape[-2:]),
    )
    return reshape(product, batch + left.shape[-2:-1] + right.shape[-1:])


@followed
def vecdot(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Tensor:
    """Return the dot products of the vectors along `axis`. The other axes broadcast.

    A complex `x1` is conjugated.
    """
    left, right = promote(x1, x2)
    first, second = moveaxis(left, axis, -1), moveaxis(right, axis, -1)
    if first.shape[-1] != second.shape[-1]:
        raise ShapeError(f"Shapes {left.shape} and {right.shape} differ on axis {axis}.")
    return sum(conj(first) * second, axis=-1, dtype=left.dtype)
