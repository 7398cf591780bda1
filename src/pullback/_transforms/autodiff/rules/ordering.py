from pullback._graph.ops import ordering
from pullback._graph.traced_sizes import for_rounds
from pullback._graph.types import HALVES, float32
from pullback._tensor.creation import astype
from pullback._tensor.cumulative import cumulative_sum, shifted
from pullback._tensor.elementwise import conj, isinf, where
from pullback._tensor.shape import flip
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.rules.elementwise import chain
from pullback._transforms.autodiff.table import vjp_of, without_slope

without_slope(ordering.argsort)
without_slope(ordering.top_positions)


@vjp_of(ordering.cumulative_sum)
def _cumulative_sum(seed: Tensor, y: Tensor, x: Tensor, *, axis: int) -> Tensor:
    return flip(cumulative_sum(flip(seed, axis=axis), axis=axis), axis=axis)


@vjp_of(ordering.cumulative_prod)
def _cumulative_prod(seed: Tensor, y: Tensor, x: Tensor, *, axis: int) -> Tensor:
    """Dividing by `x` would fail at zeros, so this only multiplies.

    The cotangent of each product is `total[i] = seed[i] + x[i + 1] * total[i + 1]`. Each round
    doubles the number of seeds that a total has taken in.
    """
    if x.dtype in HALVES:  # The roundings of a long product would add up.
        wide = (astype(each, float32) for each in (seed, y, x))
        return astype(_cumulative_prod(*wide, axis=axis), x.dtype)
    total, factor, reach = seed, shifted(conj(x), -1, axis, fill=0), 1
    while reach < for_rounds(x.shape[axis]):
        total = total + _times(shifted(total, -reach, axis, fill=0), factor)
        factor = _times(shifted(factor, -reach, axis, fill=0), factor)
        reach *= 2
    return _times(total, shifted(conj(y), 1, axis, fill=1))


def _times(a: Tensor, b: Tensor) -> Tensor:
    """Return `a * b`, which is zero if either is, even if the other has overflowed."""
    return where(isinf(a), chain(b, a), chain(a, b))
