"""The gradient of a table of which a step has used only some rows."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from pullback._base import trees
from pullback._base.errors import ShapeError
from pullback._graph import ops
from pullback._graph.node import Node
from pullback._graph.types import Array, Dtype, Shape, int64
from pullback._tensor.applying import apply
from pullback._tensor.creation import arange, astype, constant
from pullback._tensor.cumulative import cumulative_sum, shifted
from pullback._tensor.elementwise import where
from pullback._tensor.ordering import argsort
from pullback._tensor.shape import concat, reshape
from pullback._tensor.tensor import Tensor

SPARE = -1


class SparseGradient(trees.Struct):
    """The gradient of a sparse `Embedding`: row `rows[i]` is `values[i]`, and the others are zero.

    `rows` ascends and has no repeats. Shapes are static, so it has one entry for each lookup, and
    the unused entries come first and hold -1. With at least as many lookups as rows, it lists every
    row. Inside another transform, the gradient is an ordinary tensor.

    `pb.leaves` and `pb.map_leaves` see only `values`, so a mapped function should work element by
    element. Scaling, adding two such gradients and `all_reduce` keep it sparse, while other
    arithmetic gives a tensor. On several ranks, each step first exchanges the gradients' sizes, so
    its Python runs every time.
    """

    _computed = ("rows",)  # So no walk over a gradient's tensors meets them.
    __array_ufunc__ = None

    def __init__(self, rows: Tensor, values: Tensor, count: int) -> None:
        self.rows, self.values, self.count = rows, values, count

    @property
    def shape(self) -> Shape:
        return self.count, *self.values.shape[1:]

    @property
    def dtype(self) -> Dtype:
        return self.values.dtype

    def to_dense(self) -> Tensor:
        """Return the gradient as a tensor in the table's shape."""
        if self.rows.shape[0] == self.count:  # Every row is then in its own place.
            return +self.values
        return placed(self.values, self.rows, self.count)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.to_dense().__array__(dtype, copy)

    def __pos__(self) -> SparseGradient:
        return self._with(+self.values)

    def __neg__(self) -> SparseGradient:
        return self._with(-self.values)

    def __add__(self, other: Any) -> Any:
        return self._sum(operator.add, other)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self._sum(operator.sub, other)

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __mul__(self, other: Any) -> Any:
        if getattr(other, "shape", ()):
            return combined(operator.mul, self, other)
        return self._with(self.values * other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        if getattr(other, "shape", ()):
            return self.to_dense() / dense(other)
        return self._with(self.values / other)

    def __repr__(self) -> str:
        return f"SparseGradient(shape={self.shape}, rows={self.rows!r}, values={self.values!r})"

    @property
    def _node(self) -> Node:
        """As with a tensor, it changes with any edit."""
        return self.values._node

    def _with(self, values: Tensor) -> SparseGradient:
        return SparseGradient(self.rows, values, self.count)

    def _sum(self, function: Callable[[Any, Any], Any], other: Any) -> Any:
        is_zero = isinstance(other, int | float) and other == 0
        return +self if is_zero else combined(function, self, other)


def from_lookups(rows: Sequence[Tensor], values: Sequence[Tensor], count: int) -> SparseGradient:
    """Return the sum of `values[k][i]` at each row `rows[k][i]`, added in that order."""
    flat = [reshape(x, (y.size, *x.shape[y.ndim :])) for y, x in zip(rows, values, strict=True)]
    common, slots = distinct(concat([reshape(x, x.size) for x in rows]), count)
    return SparseGradient(common, placed(concat(flat), slots, common.shape[0]), count)


def from_dense(values: Tensor) -> SparseGradient:
    return SparseGradient(arange(values.shape[0]), values, values.shape[0])


def distinct(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return some rows as those of a `SparseGradient`, and where each has gone. -1 stays -1."""
    spare, size = constant(SPARE, int64), rows.shape[0]
    if size == 1:  # One row of values would broadcast over the table, where more are an error.
        common, slots = distinct(concat([rows, spare[None]]), count)
        return common, slots[:1]
    if size >= count or not size:
        return arange(min(size, count)), +rows
    ordered = apply(ops.gather, rows, order := argsort(rows))
    is_last = astype(ordered != shifted(ordered, -1, 0, count), int64)
    ends = cumulative_sum(is_last)
    slots = ends - is_last + (constant(size, int64) - ends[-1])
    none = constant(SPARE, int64, (size,))
    own = where(rows == spare, spare, apply(ops.scatter, none, order, slots))
    return apply(ops.scatter, none, slots, ordered), own


def placed(values: Tensor, slots: Tensor, size: int) -> Tensor:
    """Return the sums of `values` in `size` slots, without those whose slot is -1."""
    is_spare = along_rows(slots, values) == constant(SPARE, int64)
    values = where(is_spare, constant(0, values.dtype), values)
    return apply(
        ops.scatter_add, constant(0, values.dtype, (size, *values.shape[1:])), slots, values
    )


def resized(gradient: SparseGradient, size: int) -> SparseGradient:
    """Add or drop spare places. The gradient must have at most `size` rows."""
    rows, values, extra = gradient.rows, gradient.values, size - gradient.rows.shape[0]
    if max(size, rows.shape[0]) >= gradient.count:
        return from_dense(gradient.to_dense())
    if extra <= 0:
        return SparseGradient(rows[-extra:], values[-extra:], gradient.count)
    zeros = constant(0, values.dtype, (extra, *values.shape[1:]))
    rows = concat([constant(SPARE, int64, (extra,)), rows])
    return SparseGradient(rows, concat([zeros, values]), gradient.count)


def along_rows(flags: Tensor, like: Tensor) -> Tensor:
    return reshape(flags, flags.shape + (1,) * (like.ndim - 1))


def dense(value: Any) -> Any:
    return value.to_dense() if isinstance(value, SparseGradient) else value


def combined(function: Callable[..., Any], *parts: Any) -> Any:
    """Apply an elementwise function. If all parts are sparse, it sees only the rows of any."""
    if not all(isinstance(x, SparseGradient) for x in parts):
        return function(*map(dense, parts))
    first: SparseGradient = parts[0]
    if len(shapes := {x.shape for x in parts}) > 1:
        raise ShapeError(f"These sparse gradients are of different tables: {sorted(shapes)}.")
    rows, values = first.rows, [x.values for x in parts]
    if any(x.rows is not rows for x in parts):
        rows, slots = distinct(concat([x.rows for x in parts]), first.count)
        ends = itertools.accumulate([x.shape[0] for x in values])
        values = [
            placed(x, slots[end - x.shape[0] : end], rows.shape[0])
            for x, end in zip(values, ends, strict=True)
        ]
    result = function(*values)
    is_elementwise = isinstance(result, Tensor) and result.shape == values[0].shape
    return SparseGradient(rows, result, first.count) if is_elementwise else result


def whole_in(readers: trees.Readers) -> trees.Readers:
    """Return readers to which a sparse gradient is one leaf."""
    return trees.Readers(lambda kind: None if kind is SparseGradient else readers[kind])


def sparse_tables(flat: trees.Flat) -> set[Tensor]:
    """Return the tensors whose owners ask for sparse gradients."""
    owners = (x for n in flat.contents if isinstance(x := flat.values[n], trees.Struct))
    return {vars(x)[name] for x in owners for name in x._sparse_tables()}
