"""The matrix exponential, by scaling and squaring (Higham, 2005)."""

import math

from pullback._graph.ops.linalg import require_matrices
from pullback._graph.types import float64, real_dtype
from pullback._runtime.context import context
from pullback._tensor.creation import as_float, astype, eye
from pullback._tensor.elementwise import abs, ceil, isfinite, log2, maximum, where
from pullback._tensor.following import followed
from pullback._tensor.tensor import Operand, Tensor
from pullback._transforms.autodiff.derivatives import without_derivative
from pullback._transforms.control.loops import while_loop
from pullback.linalg._solvers import in_double, solve

# The degree of a Padé approximant, and the greatest 1-norm at which it is right to rounding.
_SINGLE, _DOUBLE = (7, 3.925724783138660), (13, 5.371920351148152)


@followed
def expm(a: Operand, /) -> Tensor:
    """Return the exponential of each matrix, which is the sum of `matrix_power(a, k) / k!`."""
    a = as_float(a)
    require_matrices("expm", a.shape, square=True)
    if not a.size:
        return +a
    x = in_double(a)  # Each squaring doubles the error, and a large element calls for many.
    degree, reach = _DOUBLE if real_dtype(a.dtype) == float64 else _SINGLE
    with context.changed(products_in=None, numbers_are_constants=True):
        norm = without_derivative(abs(x).sum(axis=-2, keepdims=True).max(axis=-1, keepdims=True))
        halvings = where(isfinite(norm), maximum(ceil(log2(norm / reach)), 0), 0)
        start = _pade(x * 0.5**halvings, degree), halvings
        power, _ = while_loop(lambda state: (state[1] > 0).any(), _squared, start)
    return astype(power, a.dtype)


def _squared(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    power, left = state
    return where(left > 0, power @ power, power), left - 1


def _pade(x: Tensor, degree: int) -> Tensor:
    square = x @ x
    powers = [eye(x.shape[-1], dtype=x.dtype), square]
    while len(powers) <= degree // 2:
        powers.append(powers[-1] @ square)

    def terms(parity: int) -> Tensor:
        orders = range(parity, degree + 1, 2)
        weights = [math.comb(degree, k) / math.perm(2 * degree, k) for k in orders]
        first, *rest = (w * power for w, power in zip(weights, powers, strict=True))
        return first + sum(reversed(rest))

    even, odd = terms(0), x @ terms(1)
    return solve(even - odd, even + odd, check=False)
