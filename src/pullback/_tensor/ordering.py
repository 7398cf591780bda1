"""Sorting and searching. NaN counts as greater than every number, and -0 as equal to 0."""

from typing import Any, Literal, NamedTuple

from pullback._base.errors import ArgumentError, ShapeError
from pullback._base.habits import checks_keywords
from pullback._graph import ops
from pullback._graph.ops import ordering
from pullback._graph.traced_sizes import for_rounds, is_free
from pullback._graph.types import boolean, int64, is_complex
from pullback._tensor.applying import apply
from pullback._tensor.arguments import as_axis, as_integer
from pullback._tensor.creation import as_tensor, constant, promote
from pullback._tensor.elementwise import isnan, where
from pullback._tensor.indexing import take_along_axis
from pullback._tensor.shape import reshape
from pullback._tensor.tensor import Operand, Tensor


class TopKResult(NamedTuple):
    values: Tensor
    indices: Tensor


@checks_keywords
def argsort(
    x: Operand, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    """Return the positions that sort `x` along an axis. Equal elements always keep their order."""
    x = as_tensor(x)
    axis = as_axis(axis, x.shape)
    if not descending:
        return apply(ordering.argsort, x, axis=axis)
    return apply(ordering.top_positions, x, axis=axis, count=x.shape[axis], largest=True)


@checks_keywords
def sort(x: Operand, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """Return `x` sorted along an axis. Each element's gradient goes back to where it came from.

    The sort is stable in both directions. NaN sorts as the greatest value, and -0 equals 0.
    """
    x = as_tensor(x)
    return take_along_axis(x, argsort(x, axis=axis, descending=descending), axis=axis)


@checks_keywords
def top_k(
    x: Operand, /, k: int, *, axis: int = -1, mode: Literal["largest", "smallest"] = "largest"
) -> TopKResult:
    """Return the `k` largest or smallest elements along an axis, in order, and their positions.

    The result is `(values, indices)`. Of equal elements, the first is taken.
    """
    x, k = as_tensor(x), as_integer(k, "k", least=0)
    axis = as_axis(axis, x.shape)
    require_choice("mode", mode, "largest", "smallest")
    indices = apply(ordering.top_positions, x, axis=axis, count=k, largest=mode == "largest")
    return TopKResult(take_along_axis(x, indices, axis=axis), indices)


def searchsorted(
    x1: Operand,
    x2: Operand,
    /,
    *,
    side: Literal["left", "right"] = "left",
    sorter: "Operand | None" = None,
) -> Tensor:
    """Return where each element of `x2` would go in the ascending vector `x1`.

    It goes to the given `side` of the elements that equal it. If `x1` is not sorted, `sorter`
    holds the positions that sort it.
    """
    table, values = promote(x1, x2)
    require_choice("side", side, "left", "right")
    if table.ndim != 1:
        raise ShapeError(f"searchsorted searches a vector, but got shape {table.shape}.")
    if sorter is not None:
        sorter = as_tensor(sorter)
        if sorter.shape != table.shape:
            raise ShapeError(f"A sorter of shape {sorter.shape} does not fit shape {table.shape}.")
        table = table[sorter]
    # A binary search. The answer is one of the `candidates` places that begin at `first`.
    first, candidates = constant(0, int64, values.shape), for_rounds(table.size) + 1
    while candidates > 1:
        half = candidates // 2
        met = apply(ops.gather, table, first + constant(half - 1, int64))
        passes = _precedes(met, values) if side == "left" else ~_precedes(values, met)
        if is_free(table.size):
            passes &= first + constant(half, int64) <= constant(table.size, int64)
        first = where(passes, first + constant(half, int64), first)
        candidates -= half
    return first


def isin(x1: Operand, x2: Operand, /, *, invert: bool = False) -> Tensor:
    """Return whether each element of `x1` equals any of `x2`, or with `invert` none."""
    values, members = promote(x1, x2)
    if members.size == 0:
        return constant(invert, boolean, values.shape)
    if is_complex(members.dtype):  # They have no order to search in.
        found = (values[..., None] == reshape(members, members.size)).any(axis=-1)
        return ~found if invert else found
    table = sort(reshape(members, members.size))
    found = apply(ops.gather, table, searchsorted(table, values)) == values
    return ~found if invert else found


def require_choice(name: str, value: Any, *choices: str) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")


def _precedes(x: Tensor, y: Tensor) -> Tensor:
    return (x < y) | (isnan(y) & ~isnan(x))
