"""For complex matrices, symmetric means Hermitian."""

from pullback._graph import ops
from pullback._graph.ops import linalg
from pullback._graph.types import boolean, is_complex
from pullback._tensor.applying import apply
from pullback._tensor.creation import eye
from pullback._tensor.elementwise import conj, imag, real, where
from pullback._tensor.patterns import tril, triu
from pullback._tensor.reduction import sum
from pullback._tensor.shape import broadcast_to, concat
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.rules.elementwise import chain
from pullback._transforms.autodiff.table import (
    Cotangents,
    Seeds,
    Tensors,
    joint_vjp_of,
    or_zeros,
    vjp_of,
)


@joint_vjp_of(linalg.solve)
def _solve(
    seeds: Tensors,
    results: Tensors,
    inputs: Tensors,
    wanted: list[int],
    *,
    transposed: bool = False,
) -> Cotangents:
    of_b = apply(linalg.solve, conj(inputs[0]), seeds[0], transposed=not transposed)
    if 0 not in wanted:
        return {1: of_b}
    x = conj(results[0])
    return {0: x @ -of_b.mT if transposed else -of_b @ x.mT, 1: of_b}


@joint_vjp_of(linalg.solve_triangular)
def _solve_triangular(
    seeds: Tensors, results: Tensors, inputs: Tensors, wanted: list[int], *, upper: bool
) -> Cotangents:
    of_b = apply(linalg.solve_triangular, adjoint(inputs[0]), seeds[0], upper=not upper)
    if 0 not in wanted:
        return {1: of_b}
    return {0: (triu if upper else tril)(-of_b @ adjoint(results[0])), 1: of_b}


@vjp_of(linalg.det)
def _det(seed: Tensor, y: Tensor, a: Tensor) -> Tensor:
    return chain(seed[..., None, None], conj(apply(linalg.cofactors, a)))


@vjp_of(linalg.cofactors)
def _cofactors(seed: Tensor, y: Tensor, a: Tensor) -> Tensor:
    """Row `i` of `seed * y` sums to the determinant of `a` with that row taken from `seed`.

    Unlike a formula with an inverse, this holds for singular matrices, and so at every order.
    """
    is_replaced = eye(a.shape[-1], dtype=boolean)[:, :, None]
    replaced = where(is_replaced, seed[..., None, :, :], conj(a)[..., None, :, :])
    return sum(where(is_replaced, 0, apply(linalg.cofactors, replaced)), axis=-3)


@joint_vjp_of(linalg.slogdet)
def _slogdet(seeds: Seeds, results: Tensors, inputs: Tensors, wanted: list[int]) -> Cotangents:
    (of_sign, seed), (a,) = seeds, inputs
    if is_complex(a.dtype):  # The sign's angle is the imaginary part of the logarithm.
        of_angle = imag(or_zeros(of_sign, results[0]) * conj(results[0]))
        seed = apply(ops.complex, or_zeros(seed, results[1]), of_angle)
    if seed is None:
        return {}
    identity = broadcast_to(eye(a.shape[-1], dtype=a.dtype), a.shape)
    return {
        0: chain(seed[..., None, None], conj(apply(linalg.solve, a, identity, transposed=True)))
    }


@vjp_of(linalg.pinv)
def _pinv(seed: Tensor, y: Tensor, a: Tensor, rtol: Tensor) -> Tensor:
    """The derivative at constant rank. Going through `svd` would fail where its values tie."""
    if a.shape[-2] < a.shape[-1]:  # The products below stay small for a tall matrix.
        return adjoint(_pinv(adjoint(seed), adjoint(y), adjoint(a), rtol))
    left, right = adjoint(seed) @ (y @ adjoint(y)), adjoint(y) @ (y @ adjoint(seed))
    return left - a @ (y @ left) + right - right @ (y @ a) - adjoint(y) @ (seed @ adjoint(y))


@vjp_of(linalg.cholesky)
def _cholesky(seed: Tensor, lower: Tensor, a: Tensor) -> Tensor:
    upper = adjoint(lower)
    half = apply(linalg.solve_triangular, upper, _mirrored(upper @ seed) / 2, upper=True)
    return symmetric(apply(linalg.solve_triangular, upper, adjoint(half), upper=True))


@joint_vjp_of(linalg.qr)
def _qr(
    seeds: Seeds, results: Tensors, inputs: Tensors, wanted: list[int], *, complete: bool
) -> Cotangents:
    (a,), (of_q, of_r) = inputs, map(or_zeros, seeds, results)
    size = min(a.shape[-2:])
    q, of_q = reduced(results[0], of_q, size)
    r, of_r = results[1][..., :size, :size], of_r[..., :size, :]
    # The columns of a wide matrix beyond the first square do not shape `q`. They only meet it.
    of_rest = of_r[..., size:]
    of_q = of_q + a[..., size:] @ adjoint(of_rest)
    middle = _mirrored(r @ adjoint(of_r[..., :size]) - adjoint(of_q) @ q)
    return {0: concat([_over_transposed(of_q + q @ middle, r), q @ of_rest], axis=-1)}


def reduced(basis: Tensor, seed: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return the first columns of an orthonormal basis, and a seed for them that serves for all.

    The other columns are taken to turn no more than they must to stay orthogonal to the first.
    """
    if basis.shape[-1] == size:
        return basis, seed
    first, rest = basis[..., :size], basis[..., size:]
    return first, seed[..., :size] - rest @ (adjoint(seed[..., size:]) @ first)


def _over_transposed(x: Tensor, a: Tensor) -> Tensor:
    """Return `x` times the inverse of the adjoint of `a`, which is upper triangular."""
    return adjoint(apply(linalg.solve_triangular, a, adjoint(x), upper=True))


def _mirrored(x: Tensor) -> Tensor:
    """Return the symmetric matrix that has the lower triangle of `x`."""
    return where(eye(x.shape[-1], dtype=boolean), real(x), tril(x) + adjoint(tril(x, k=-1)))


def adjoint(x: Tensor) -> Tensor:
    return conj(x).mT


def symmetric(x: Tensor) -> Tensor:
    return (x + adjoint(x)) / 2
