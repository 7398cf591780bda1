"""Turning the NaN of a failed op into an error."""

from pullback._graph import ops
from pullback._tensor.applying import apply
from pullback._tensor.elementwise import isfinite
from pullback._tensor.reduction import all
from pullback._tensor.tensor import Tensor


def checked(result: Tensor, *inputs: Tensor, message: str) -> Tensor:
    """Return `result`, which raises when computed if finite matrices gave one that is not.

    NaN that was already there passes through, as in any other op, so that it is not blamed on the
    matrix's rank and `find_nans` can find its source.
    """
    holds = _is_finite(result)
    for x in inputs:
        holds = holds | ~_is_finite(x)
    return apply(ops.checked, result, holds, message=message)


def _is_finite(x: Tensor) -> Tensor:
    return all(isfinite(x), axis=(-2, -1))
