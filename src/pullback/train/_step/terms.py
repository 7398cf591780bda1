"""The terms of a loss or a metric, which can each be joined over batches.

A term is a sum over the batch, divided by a count, by the number of samples or by nothing. The
value for several batches is each term's sums added up, and divided by its counts added up.
"""

from typing import Any, NamedTuple

import numpy as np

from pullback._graph import ops
from pullback._graph.types import float64
from pullback._tensor.applying import apply
from pullback._tensor.creation import astype, constant
from pullback._tensor.elementwise import where
from pullback._tensor.following import followed
from pullback._tensor.shape import broadcast_to, concat, stack
from pullback._tensor.tensor import Tensor

# Terms are named by numbers, which ranks can exchange in a tensor. These two are fixed.
SAMPLES, TOTAL = "0", "1"


class Term(NamedTuple):
    """A `weight` is a count, unless it has doubt and is the same in all batches."""

    value: Tensor
    weight: Tensor
    has_doubt: bool = False

    def tally(self) -> Tensor:
        return tally_of(self.weight, self.has_doubt)


def main_name(names: Any) -> str:
    """Name the term that stands for the whole, where something belongs to no one term."""
    for name in names:
        if name != SAMPLES:
            return str(name)
    return SAMPLES


@followed
def tally_of(weight: Tensor, has_doubt: bool = False) -> Tensor:
    """Return `[weight, weight ** 2, 1, doubt]`, which adds up over batches."""
    weight = apply(ops.without_derivative, astype(weight, float64))
    rest = [constant(x, float64, weight.shape) for x in (1, has_doubt)]
    return stack([weight, weight * weight, *rest])


def divisor_of(tally: Tensor) -> Tensor:
    """Return what divides the sum of `weight * value` over the batches of a tally."""
    weight, batches = tally[0], where(tally[2] == 0, 1, tally[2])
    return where(weight == 0, 1, where(_is_count(tally), weight, weight / batches))


@followed
def sums_of(value: Tensor, weight: Tensor, has_doubt: bool, so_far: Tensor | None) -> Tensor:
    """Return a term's `[*tally, weight * value, value]`, added to any sums so far."""
    value, tally = astype(value, float64), tally_of(weight, has_doubt)
    if tally.shape[1:] != value.shape:
        tally = stack([broadcast_to(row, value.shape) for row in tally])
    # With `chain`, a mean over nothing adds zero even if it is NaN.
    sums = concat([tally, stack([apply(ops.chain, tally[0], value), value])])
    return sums if so_far is None else so_far + sums


def upgraded(pair: Tensor) -> Tensor:
    """Return the sums for a `[total, weight]` from a snapshot of version 1."""
    return concat([tally_of(pair[1]), pair[:1], pair[:1]])


def joined(sums: Any) -> Any:
    """Return a term's value for all the batches of its sums, which are a NumPy array."""
    mean = np.divide(sums[4], sums[0], out=np.zeros_like(sums[0]), where=sums[0] != 0)
    return np.where(_is_count(sums), mean, sums[5])


def _is_count(tally: Any) -> Any:
    weight, squares, batches, doubt = (tally[n] for n in range(4))
    return (doubt == 0) | (batches * squares > weight * weight * (1 + 1e-12))
