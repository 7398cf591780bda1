"""Division that rounds towards zero, as C's does."""

from pullback._graph.types import is_float
from pullback._tensor.elementwise import where
from pullback._tensor.float_bits import copysign
from pullback._tensor.tensor import Tensor


def truncated_remainder(x: Tensor, y: Tensor) -> Tensor:
    if is_float(x.dtype):
        return copysign(abs(x) % abs(y), x)
    rest = x % y
    return where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)


def truncated_quotient(x: Tensor, y: Tensor) -> Tensor:
    return (x - truncated_remainder(x, y)) // y
