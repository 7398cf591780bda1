"""Eigenvectors and singular vectors, whose VJPs divide by the gaps between their values."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pullback._capture.tracer import Tracer
from pullback._graph import ops
from pullback._graph.ops import linalg
from pullback._graph.types import boolean, float32, float64, is_complex, real_dtype
from pullback._runtime.context import context
from pullback._tensor.applying import apply
from pullback._tensor.creation import astype, constant, eye
from pullback._tensor.elementwise import abs, conj, maximum, real, where
from pullback._tensor.reduction import max, sum
from pullback._tensor.shape import broadcast_to
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.limits import Downstream, generic, unknown_slope
from pullback._transforms.autodiff.regions import Region
from pullback._transforms.autodiff.rules.elementwise import chain
from pullback._transforms.autodiff.rules.linalg import adjoint, reduced, symmetric
from pullback._transforms.autodiff.table import (
    LIMITS,
    Cotangents,
    Seeds,
    Tensors,
    joint_vjp_of,
    or_zeros,
)
from pullback._transforms.control import flat

# Eigenvalues or singular values tie if they are this many roundings of the largest apart.
_TIE = 8


class _Parting(NamedTuple):
    """What the ops after a decomposition tell of its ties."""

    place: int  # Which result the values are.
    direction: Tensor  # In which they move apart.
    drifts: Tensors  # How the seeds then change.
    probes: Tensors  # What they are for generic seeds further on.
    unknown: Tensor  # Zero, with a slope of NaN, since a limit's own derivative is not known.


@joint_vjp_of(linalg.eigh)
def _eigh(
    seeds: Seeds,
    results: Tensors,
    inputs: Tensors,
    wanted: list[int],
    parting: _Parting | None = None,
) -> Cotangents:
    (values, vectors), (of_values, of_vectors) = results, seeds

    def pulls(seeds: Any) -> Tensor:
        return adjoint(vectors) @ or_zeros(seeds[1], vectors)

    scaled = vectors * or_zeros(of_values, values)[..., None, :]
    if of_vectors is not None:
        turn = _turn(pulls(seeds), values)
        if parting:
            turn = _turn_at_ties(turn, pulls, seeds, values, parting)
        scaled = scaled + vectors @ turn
    return {0: symmetric(scaled @ adjoint(vectors))}


@joint_vjp_of(linalg.eig)
def _eig(seeds: Seeds, results: Tensors, inputs: Tensors, wanted: list[int]) -> Cotangents:
    """The vectors keep their length. Their phase is left out, and `linalg.eig` then sets it."""
    (values, vectors), (of_values, of_vectors) = results, seeds
    is_diagonal, left = eye(values.shape[-1], dtype=boolean), adjoint(vectors)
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


@joint_vjp_of(linalg.svd)
def _svd(
    seeds: Seeds,
    results: Tensors,
    inputs: Tensors,
    wanted: list[int],
    parting: _Parting | None = None,
    *,
    complete: bool,
) -> Cotangents:
    values, given = results[1], list(map(or_zeros, seeds, results))
    size = values.shape[-1]
    bases = results[0], adjoint(results[2])
    u, v = (x[..., :size] for x in bases)
    scaled = u * given[1][..., None, :]
    if seeds[0] is None and seeds[2] is None:
        return {0: scaled @ adjoint(v)}

    def inside(side: int, seeds: Tensors) -> Tensor:
        """The pull on the left (0) or right (1) vectors, within the space that they span."""
        return adjoint((u, v)[side]) @ of_basis(side, seeds)

    def outside(side: int, seeds: Tensors) -> Tensor:
        return of_basis(side, seeds) - (u, v)[side] @ inside(side, seeds)

    def of_basis(side: int, seeds: Tensors) -> Tensor:
        return reduced(bases[side], adjoint(seeds[2]) if side else seeds[0], size)[1]

    def pulls(seeds: Tensors) -> Tensor:
        return inside(0, seeds) + inside(1, seeds)

    def divided(top: Callable[[Tensors], Tensor], bottom: Callable[[Tensor], Tensor]) -> Tensor:
        """Where a divisor is lost in the rounding of the values, take the limit or else zero."""
        if values.size == 0:
            return top(given)
        is_lost = _is_lost(divisor := bottom(values[..., None, :]), values)
        limit = top(parting.drifts) / bottom(parting.direction) if parting else 0
        return where(is_lost, limit, top(given) / where(is_lost, 1, divisor))

    # Apart like this, the turn of `u` against `v` keeps its derivative where two values tie.
    together = _turn(pulls(given), values)
    if parting:
        together = _turn_at_ties(together, pulls, given, values, parting)
    opposed = divided(lambda x: _skew(inside(0, x) - inside(1, x)), lambda row: row + row.mT)
    cotangent = (scaled + u @ (together + opposed)) @ adjoint(v)
    if u.shape[-2] > size:
        cotangent = cotangent + divided(functools.partial(outside, 0), abs) @ adjoint(v)
    if v.shape[-2] > size:
        cotangent = cotangent + u @ adjoint(divided(functools.partial(outside, 1), abs))
    return {0: cotangent}


def _with_limits(
    rule: Callable[..., Cotangents],
    place: int,
    region: Region,
    seeds: Seeds,
    results: Tensors,
    inputs: Tensors,
    plain: Callable[[Seeds], Cotangents],
    **attributes: Any,
) -> Cotangents:
    """Pay for the limits only in a call that meets a tie. The values are result number `place`."""
    values = results[place]
    if seeds[place] is None or [x is None for x in seeds].count(False) == 1 or not values.size:
        return plain(seeds)
    row, size = values[..., None, :], values.shape[-1]
    ties = (_is_lost(row - row.mT, values) | _are_close(values)) & ~eye(size, dtype=boolean)
    has_tie = (ties | _is_lost(row, values) if rule is _svd else ties).any()

    def at_a_tie() -> list[Tensor]:
        downstream = Downstream(region)
        direction = astype(apply(ops.iota, shape=(1, size)) + 1, values.dtype)
        drifts = downstream.drifts({place: broadcast_to(direction[0], values.shape)})
        moved = generic(inputs[0], 0) * (inputs[0] - apply(ops.without_derivative, inputs[0]))
        unknown = unknown_slope(sum(moved, axis=(-2, -1), keepdims=True))
        parting = _Parting(place, direction, drifts, downstream.probed(), unknown)
        return [rule(seeds, results, inputs, [0], parting, **attributes)[0]]

    if context.eager:
        return {0: at_a_tie()[0]} if has_tie else plain(seeds)
    tracer = Tracer("A derivative rule")
    branches = flat.traced(tracer, at_a_tie), flat.traced(tracer, lambda: [plain(seeds)[0]])
    return {0: flat.cond(has_tie, tracer, *branches)[0]}


LIMITS[linalg.eigh] = functools.partial(_with_limits, _eigh, 0)
LIMITS[linalg.svd] = functools.partial(_with_limits, _svd, 1)


def _turn(pulls: Tensor, values: Tensor) -> Tensor:
    """Return the cotangent of the vectors' turn among themselves, given their seed in their basis.

    At a tie it is zero, which is right for a function of the space that the tied vectors span.
    """
    if values.size == 0:
        return pulls
    ties = _are_ties(pulls, values)
    return where(ties, 0, _skew(pulls) / where(ties, 1, values[..., None, :] - values[..., None]))


def _turn_at_ties(
    turn: Tensor, pulls: Callable[[Any], Tensor], seeds: Any, values: Tensor, parting: _Parting
) -> Tensor:
    """Put the limit in place of each 0 / 0: where what follows cannot tell tied vectors apart."""

    def strengths(seeds: Any, of_values: Tensor | float = 1) -> Tensor:
        return max(abs(pulls(seeds)), axis=-2) + abs(seeds[parting.place] * of_values)

    row, is_diagonal = values[..., None, :], eye(values.shape[-1], dtype=boolean)
    ties = _is_lost(row - row.mT, values) & ~is_diagonal
    # In `V f(w) inv(V)` the pulls cancel, so those on the values must give the scale.
    is_blind = abs(_skew(pulls(parting.probes))) <= _noise(strengths(parting.probes, values))
    gaps = where(is_diagonal, 1, parting.direction - parting.direction.mT)
    is_used = _of_pairs(strengths(parting.probes) + strengths(parting.drifts)) != 0
    limit = _skew(pulls(parting.drifts)) / gaps + where(is_used, parting.unknown, 0)
    # The limit may lie beyond the region, so where the pull on a turn is no guide, it is NaN.
    is_unknown = ties & _are_ties(pulls(seeds), values)
    unknown = chain(astype(_of_pairs(strengths(seeds)), turn.dtype), constant(math.nan, turn.dtype))
    # Close values may have a true and large turn, so the values' own pulls must not hide it.
    probed = pulls(parting.probes)
    is_smooth = _are_close(values) & (abs(_skew(probed)) <= _noise(max(abs(probed), axis=-2)))
    has_limit = (ties & is_blind) | (is_smooth & ~is_diagonal)
    return where(has_limit, limit, where(is_unknown, unknown, turn))


def _are_ties(pulls: Tensor, values: Tensor) -> Tensor:
    """Values that are only close still tie if the pull on their turn is rounding too."""
    gaps, noise = values[..., None, :] - values[..., None], _noise(max(abs(pulls), axis=-2))
    return _is_lost(gaps, values) & ((gaps == 0) | (abs(_skew(pulls)) <= noise))


def _are_close(values: Tensor) -> Tensor:
    """Whether a quotient by the gap loses more to rounding than its limit is off."""
    share = math.sqrt(_rounding(values) / values.shape[-1]) / 4
    return abs(values[..., None, :] - values[..., None]) <= share * _of_pairs(abs(values))


def _of_pairs(sizes: Tensor) -> Tensor:
    return maximum(sizes[..., None, :], sizes[..., None])


def _noise(sizes: Tensor) -> Tensor:
    """Return for each pair of vectors what is surely more than the rounding of their pulls."""
    return math.sqrt(_rounding(sizes)) * _of_pairs(sizes)


def _is_lost(x: Tensor, values: Tensor) -> Tensor:
    return abs(x) <= _TIE * _rounding(x) * max(abs(values), axis=-1)[..., None, None]


def _rounding(x: Tensor) -> float:
    return float(np.finfo(float64 if real_dtype(x.dtype) == float64 else float32).eps)


def _skew(x: Tensor) -> Tensor:
    return (x - adjoint(x)) / 2
