"""Products of vectors, powers of matrices, and diagonals."""

from typing import Any

from pullback._base.errors import ShapeError
from pullback._base.habits import checks_keywords
from pullback._graph.ops.linalg import require_matrices
from pullback._tensor.arguments import as_integer
from pullback._tensor.creation import as_tensor, eye, promote
from pullback._tensor.patterns import diagonal
from pullback._tensor.reduction import sum
from pullback._tensor.shape import broadcast_to, stack, unstack
from pullback._tensor.tensor import Operand, Tensor
from pullback.linalg._solvers import inv


def outer(x1: Operand, x2: Operand, /) -> Tensor:
    """Return the matrix of `x1[i] * x2[j]`."""
    left, right = promote(x1, x2)
    if left.ndim != 1 or right.ndim != 1:
        raise ShapeError(f"outer takes two vectors, but got shapes {left.shape} and {right.shape}.")
    return left[:, None] * right


@checks_keywords
def cross(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Tensor:
    """Return the cross products of the 3-vectors along `axis`. The other axes broadcast."""
    left, right = promote(x1, x2)
    a, b = unstack(left, axis=axis), unstack(right, axis=axis)
    if len(a) != 3 or len(b) != 3:
        raise ShapeError(
            f"cross needs size 3 on axis {axis}, but got shapes {left.shape} and {right.shape}."
        )
    parts = [a[i] * b[j] - a[j] * b[i] for i, j in [(1, 2), (2, 0), (0, 1)]]
    return stack(parts, axis=axis)


def matrix_power(x: Operand, n: int, /) -> Tensor:
    """Return `x @ x @ ...` with `n` factors, or those of the inverse if `n` is negative."""
    x, n = as_tensor(x), as_integer(n, "The exponent")
    require_matrices("matrix_power", x.shape, square=True)
    if n == 0:
        return broadcast_to(eye(x.shape[-1], dtype=x.dtype), x.shape)
    power = base = inv(x) if n < 0 else +x
    for digit in f"{abs(n):b}"[1:]:
        power = power @ power @ base if digit == "1" else power @ power
    return power


def trace(x: Operand, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    """Return the sum of a diagonal of each matrix. Dtypes are `sum`'s."""
    x = as_tensor(x)
    require_matrices("trace", x.shape)
    return sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)
