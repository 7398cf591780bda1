"""The distinct elements of a tensor, in ascending order. Each NaN is distinct from the others.

How many there are decides the results' shapes, so these functions read their input.
"""

from typing import NamedTuple

from pullback._graph import ops
from pullback._graph.types import int64, is_complex
from pullback._tensor.applying import apply
from pullback._tensor.creation import arange, as_tensor, constant
from pullback._tensor.cumulative import cumulative_sum, shifted
from pullback._tensor.ordering import argsort
from pullback._tensor.shape import reshape
from pullback._tensor.tensor import Operand, Tensor


class UniqueAllResult(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCountsResult(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverseResult(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def unique_all(x: Operand, /) -> UniqueAllResult:
    """Return the distinct `values` of `x`, with three tensors of integers.

    `indices` holds the first place of each value in the flattened `x`, and `counts` how often it
    occurs. `values[inverse_indices]` is `x`.
    """
    x = as_tensor(x)
    elements, places = reshape(x, x.size), arange(x.size)
    if is_complex(x.dtype):  # By the real part, and then by the imaginary.
        order = argsort(elements.imag)
        order = order[argsort(elements.real[order])]
    else:
        order = argsort(elements)
    ordered = elements[order]
    is_new = (ordered != shifted(ordered, 1, axis=0, fill=0)) | (places == 0)
    starts = places[is_new]
    indices = order[starts]
    ranks = cumulative_sum(is_new) - 1
    inverse = apply(ops.scatter, constant(0, int64, places.shape), order, ranks)
    counts = shifted(starts, -1, axis=0, fill=x.size) - starts
    return UniqueAllResult(elements[indices], indices, reshape(inverse, x.shape), counts)


def unique_counts(x: Operand, /) -> UniqueCountsResult:
    """Return the distinct values of `x`, and how often each occurs."""
    found = unique_all(x)
    return UniqueCountsResult(found.values, found.counts)


def unique_inverse(x: Operand, /) -> UniqueInverseResult:
    """Return the distinct values of `x`, and for each element of `x` its place among them."""
    found = unique_all(x)
    return UniqueInverseResult(found.values, found.inverse_indices)


def unique_values(x: Operand, /) -> Tensor:
    """Return the distinct values of `x`. Each one's gradient goes to its first occurrence."""
    return unique_all(x).values
