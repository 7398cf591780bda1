"""For complex matrices, symmetric means Hermitian."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from pullback._graph import ops
from pullback._graph.ops import linalg
from pullback._graph.types import boolean, float32, float64, is_complex, real_dtype
from pullback._tensor.applying import apply
from pullback._tensor.creation import astype, constant, eye, zeros_like
from pullback._tensor.elementwise import abs, conj, imag, maximum, real, where
from pullback._tensor.patterns import tril, triu
from pullback._tensor.reduction import max, sum
from pullback._tensor.shape import broadcast_to, concat
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.rules.elementwise import chain
from pullback._transforms.autodiff.table import joint_vjp_of, vjp_of

Seeds: TypeAlias = Sequence[Tensor | None]
Tensors: TypeAlias = Sequence[Tensor]
Cotangents: TypeAlias = dict[int, Tensor]

# Eigenvalues or singular values tie if they are this many roundings of the largest apart.
_TIE = 8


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
    of_b = apply(linalg.solve_triangular, _adjoint(inputs[0]), seeds[0], upper=not upper)
    if 0 not in wanted:
        return {1: of_b}
    return {0: (triu if upper else tril)(-of_b @ _adjoint(results[0])), 1: of_b}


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
        return _adjoint(_pinv(_adjoint(seed), _adjoint(y), _adjoint(a), rtol))
    left, right = _adjoint(seed) @ (y @ _adjoint(y)), _adjoint(y) @ (y @ _adjoint(seed))
    return left - a @ (y @ left) + right - right @ (y @ a) - _adjoint(y) @ (seed @ _adjoint(y))


@vjp_of(linalg.cholesky)
def _cholesky(seed: Tensor, lower: Tensor, a: Tensor) -> Tensor:
    upper = _adjoint(lower)
    half = apply(linalg.solve_triangular, upper, _mirrored(upper @ seed) / 2, upper=True)
    return _symmetric(apply(linalg.solve_triangular, upper, _adjoint(half), upper=True))


@joint_vjp_of(linalg.eigh)
def _eigh(seeds: Seeds, results: Tensors, inputs: Tensors, wanted: list[int]) -> Cotangents:
    values, vectors = results
    of_values, of_vectors = seeds
    scaled = vectors * or_zeros(of_values, values)[..., None, :]
    if of_vectors is not None:
        turn = _turn(_adjoint(vectors) @ of_vectors, values, is_weighted=of_values is not None)
        scaled = scaled + vectors @ turn
    return {0: _symmetric(scaled @ _adjoint(vectors))}


@joint_vjp_of(linalg.eig)
def _eig(seeds: Seeds, results: Tensors, inputs: Tensors, wanted: list[int]) -> Cotangents:
    """The vectors keep their length. Their phase is left out, and `linalg.eig` then sets it."""
    (values, vectors), (of_values, of_vectors) = results, seeds
    is_diagonal, left = eye(values.shape[-1], dtype=boolean), _adjoint(vectors)
    middle = where(is_diagonal, or_zeros(of_values, values)[..., None], 0)
    if of_vectors is not None:
        stretch = real(sum(conj(vectors) * of_vectors, axis=-2, keepdims=True))
        gaps = where(is_diagonal, 1, conj(values[..., None, :] - values[..., None]))
        pulls = left @ (of_vectors - vectors * stretch)
        # If the values weight the vectors, no pull at a tie hides a slope, which 0 / 0 makes NaN.
        turn = chain(pulls, 1 / gaps) if of_values is None else pulls / gaps
        middle = where(is_diagonal, middle, turn)
    cotangent = apply(linalg.solve, left, middle @ left)
    return {
        0: cotangent if is_complex(inputs[0].dtype) else astype(real(cotangent), inputs[0].dtype)
    }


@joint_vjp_of(linalg.qr)
def _qr(
    seeds: Seeds, results: Tensors, inputs: Tensors, wanted: list[int], *, complete: bool
) -> Cotangents:
    (a,), (of_q, of_r) = inputs, map(or_zeros, seeds, results)
    size = min(a.shape[-2:])
    q, of_q = _reduced(results[0], of_q, size)
    r, of_r = results[1][..., :size, :size], of_r[..., :size, :]
    # The columns of a wide matrix beyond the first square do not shape `q`. They only meet it.
    of_rest = of_r[..., size:]
    of_q = of_q + a[..., size:] @ _adjoint(of_rest)
    middle = _mirrored(r @ _adjoint(of_r[..., :size]) - _adjoint(of_q) @ q)
    return {0: concat([_over_transposed(of_q + q @ middle, r), q @ of_rest], axis=-1)}


@joint_vjp_of(linalg.svd)
def _svd(
    seeds: Seeds, results: Tensors, inputs: Tensors, wanted: list[int], *, complete: bool
) -> Cotangents:
    (u, values, vh), (of_u, of_values, of_vh) = results, map(or_zeros, seeds, results)
    size, row = values.shape[-1], values[..., None, :]
    (u, of_u), (v, of_v) = _reduced(u, of_u, size), _reduced(_adjoint(vh), _adjoint(of_vh), size)
    scaled = u * of_values[..., None, :]
    if seeds[0] is None and seeds[2] is None:
        return {0: scaled @ _adjoint(v)}
    left, right = _adjoint(u) @ of_u, _adjoint(v) @ of_v
    # Apart like this, the turn of `u` against `v` keeps its derivative where two values tie.
    together = _turn(left + right, values, is_weighted=seeds[1] is not None)
    opposed = _divided(_skew(left - right), row + row.mT, values)
    cotangent = (scaled + u @ (together + opposed)) @ _adjoint(v)
    if u.shape[-2] > size:
        cotangent = cotangent + _divided(of_u - u @ left, row, values) @ _adjoint(v)
    if v.shape[-2] > size:
        cotangent = cotangent + u @ _adjoint(_divided(of_v - v @ right, row, values))
    return {0: cotangent}


def _reduced(basis: Tensor, seed: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return the first columns of an orthonormal basis, and a seed for them that serves for all.

    The other columns are taken to turn no more than they must to stay orthogonal to the first.
    """
    if basis.shape[-1] == size:
        return basis, seed
    first, rest = basis[..., :size], basis[..., size:]
    return first, seed[..., :size] - rest @ (_adjoint(seed[..., size:]) @ first)


def _turn(pulls: Tensor, values: Tensor, is_weighted: bool) -> Tensor:
    """Return the cotangent of the vectors' turn among themselves, given their seed in their basis.

    Where two values tie, the pull on their turn and their gap may both be rounding. The quotient is
    then zero for a function of the space that they span. For one that weights the vectors by their
    values it is a slope which no seed holds, and so NaN.
    """
    if values.size == 0:
        return pulls
    row, turning = values[..., None, :], _skew(pulls)
    gaps, sizes = row - row.mT, max(abs(pulls), axis=-2)[..., None, :]
    noise = math.sqrt(_rounding(pulls)) * maximum(sizes, sizes.mT)
    ties = _is_lost(gaps, values) & ((gaps == 0) | (abs(turning) <= noise))
    turn = where(ties, 0, turning / where(ties, 1, gaps))
    if not is_weighted:
        return turn
    is_pair = ties & ~eye(values.shape[-1], dtype=boolean) & ~_is_lost(row, values)
    unknown = chain(pulls, constant(math.nan, pulls.dtype))  # So its derivative is NaN too.
    return where(is_pair & (abs(_symmetric(pulls)) > noise), unknown + unknown.mT, turn)


def _divided(x: Tensor, gaps: Tensor, values: Tensor) -> Tensor:
    """Return `x / gaps`, but zero where a gap is lost in the rounding of the `values`."""
    if values.size == 0:
        return x
    ties = _is_lost(gaps, values)
    return where(ties, 0, x / where(ties, 1, gaps))


def _is_lost(x: Tensor, values: Tensor) -> Tensor:
    return abs(x) <= _TIE * _rounding(x) * max(abs(values), axis=-1)[..., None, None]


def _rounding(x: Tensor) -> float:
    return float(np.finfo(float64 if real_dtype(x.dtype) == float64 else float32).eps)


def _over_transposed(x: Tensor, a: Tensor) -> Tensor:
    """Return `x` times the inverse of the adjoint of `a`, which is upper triangular."""
    return _adjoint(apply(linalg.solve_triangular, a, _adjoint(x), upper=True))


def _mirrored(x: Tensor) -> Tensor:
    """Return the symmetric matrix that has the lower triangle of `x`."""
    return where(eye(x.shape[-1], dtype=boolean), real(x), tril(x) + _adjoint(tril(x, k=-1)))


def _adjoint(x: Tensor) -> Tensor:
    return conj(x).mT


def _symmetric(x: Tensor) -> Tensor:
    return (x + _adjoint(x)) / 2


def _skew(x: Tensor) -> Tensor:
    return (x - _adjoint(x)) / 2


def or_zeros(seed: Tensor | None, result: Tensor) -> Tensor:
    return zeros_like(result) if seed is None else seed
