"""Vectors of unit length, and the angles between them."""

from pullback._tensor.creation import as_float, astype, promote, widened
from pullback._tensor.elementwise import maximum
from pullback._tensor.following import followed
from pullback._tensor.shape import broadcast_arrays
from pullback._tensor.tensor import Operand, Tensor
from pullback.linalg import vector_norm
from pullback.nn._arguments import as_number


@followed
def normalize(x: Operand, p: float = 2.0, axis: int = -1, eps: float = 1e-12) -> Tensor:
    """`x / max(norm(x), eps)`, with the `p`-norm along an axis."""
    x = as_float(x)
    return astype(_unit(x, as_number(p, "p"), axis, eps), x.dtype)


@followed
def cosine_similarity(x1: Operand, x2: Operand, axis: int = -1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between the vectors along an axis. The other axes broadcast.

    A vector shorter than `eps` is divided by that, so one of zeros gives 0.
    """
    x1, x2 = map(as_float, promote(x1, x2))
    a, b = broadcast_arrays(x1, x2)
    return astype((_unit(a, 2, axis, eps) * _unit(b, 2, axis, eps)).sum(axis), x1.dtype)


def _unit(x: Tensor, p: float, axis: int, eps: float) -> Tensor:
    x, eps = widened(x), as_number(eps, "eps", least=0)
    return x / maximum(vector_norm(x, axis=axis, keepdims=True, ord=p), eps)
