"""From a key to draws. A sampler that rejects takes one key, however many rounds it needs."""

import math
from collections.abc import Callable
from typing import Any

from pullback._graph import ops
from pullback._graph.types import Dtype, Shape, boolean, float32, float64, int32, int64, uint64
from pullback._runtime.context import context
from pullback._tensor.applying import apply
from pullback._tensor.creation import astype, constant
from pullback._tensor.elementwise import (
    abs,
    cos,
    digamma,
    exp,
    expm1,
    floor,
    isfinite,
    lgamma,
    log,
    log1p,
    maximum,
    minimum,
    sqrt,
    where,
)
from pullback._tensor.following import followed
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.custom import custom_derivative, derivative_of
from pullback._transforms.control.loops import while_loop

# Given a source of fractions, it returns candidates and whether each is accepted.
_Proposal = Callable[[Callable[[], Tensor]], tuple[Tensor, Tensor]]

# Below this rate a Poisson count is found by search, and it is then surely below the limit.
_SMALL_RATE, _SMALL_COUNT = 10, 64


def bits(key: Tensor, shape: Shape) -> Tensor:
    return apply(ops.threefry, key, astype(apply(ops.iota, shape=shape), uint64))


def fractions(key: Tensor, shape: Shape, dtype: Dtype) -> Tensor:
    """Return floats from 0 up to but without 1. They are exact, so equal on every back end."""
    digits, whole = (24, int32) if dtype == float32 else (53, int64)
    top = astype(bits(key, shape) >> constant(64 - digits, uint64), whole)
    return astype(top, dtype) * constant(2.0**-digits, dtype)


def normal(first: Tensor, second: Tensor) -> Tensor:
    """Box and Muller's transform of two fractions."""
    dtype = first.dtype
    radius = sqrt(constant(-2, dtype) * log(constant(1, dtype) - first))
    return radius * cos(constant(math.tau, dtype) * second)


def _nth_fractions(key: Tensor, n: Tensor, shape: Shape) -> Tensor:
    return fractions(apply(ops.threefry, key, n), shape, float64)


def _first_accepted(key: Tensor, propose: _Proposal, shape: Shape) -> Tensor:
    """Its rounds use the key's fractions from number 1 on."""

    def another_round(state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        is_done, kept, used = state

        def draw() -> Tensor:
            nonlocal used
            used = used + 1
            return _nth_fractions(key, used, shape)

        candidates, is_accepted = propose(draw)
        return is_done | is_accepted, where(is_done, kept, candidates), used

    start: tuple[Tensor, ...] = (
        constant(False, boolean, shape),
        constant(0, float64, shape),
        constant(0, uint64),
    )
    return while_loop(lambda state: ~state[0].all(), another_round, start)[1]


@custom_derivative
@followed
def log_gamma(key: Tensor, alpha: Tensor) -> Tensor:
    """Return the logarithms of gamma draws, by Marsaglia and Tsang's method (2000).

    With a small `alpha` the draws themselves would underflow, and their ratios be lost.
    """
    with context.changed(numbers_are_constants=True):
        is_valid = isfinite(alpha) & (alpha > 0)
        d = where(is_valid, where(alpha < 1, alpha + 1, alpha), 1) - 1 / 3

        def propose(draw: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
            x = normal(draw(), draw())
            log_v = 3 * log1p(x / sqrt(9 * d))
            return log_v, log(draw()) < x * x / 2 + d * (log_v - expm1(log_v))

        logarithm = log(d) + _first_accepted(key, propose, alpha.shape)
        boost = log1p(-_nth_fractions(key, constant(0, uint64), alpha.shape)) / alpha
        return where(is_valid, where(alpha < 1, logarithm + boost, logarithm), log(alpha))


@derivative_of(log_gamma, wrt="alpha")
def _log_gamma(key: Tensor, alpha: Tensor) -> Any:
    y = log_gamma(key, alpha)
    return y, lambda seed: apply(ops.chain, seed, log_gamma_slope(y, alpha))


@followed
def log_gamma_slope(y: Tensor, alpha: Tensor) -> Tensor:
    """How the logarithm `y` of a draw `x` moves with `alpha`, if its quantile stays the same.

    That is Figurnov, Mohamed and Mnih's implicit gradient (2018). It is the integral of
    `(y + u - digamma(alpha)) * exp(alpha * u - x * expm1(u))`, from 0 to either infinity. A series
    and a quadrature find it at a cost that does not grow with `alpha`.
    """
    with context.changed(numbers_are_constants=True):
        x = exp(y)
        small, psi = minimum(x, 2), digamma(alpha + 25)
        series = constant(0, float64)
        for k in reversed(range(25)):
            series, psi = (psi - y + small * series) / (alpha + k), psi - 1 / (alpha + k)

        large, alpha, y = (each[..., None] for each in (maximum(x, 2), alpha, y))
        scale = where(large > alpha, 1.0, constant(-1, float64)) / (
            abs(large - alpha) + sqrt(large)
        )
        steps = (astype(apply(ops.iota, shape=(60,)), float64) - 29) / 8  # Double exponential.
        nodes = exp(steps - exp(-steps))
        u, weights = scale * nodes, nodes * (1 + exp(-steps)) / 8
        heights = (u + (y - digamma(alpha))) * exp(alpha * u - large * expm1(u))
        return where(x < 2, series, (heights * weights).sum(axis=-1) * scale[..., 0])


def poisson(key: Tensor, rate: Tensor) -> Tensor:
    with context.changed(numbers_are_constants=True):
        is_small = rate < _SMALL_RATE
        searched = _poisson_by_search(key, where(is_small, rate, 0))
        return where(is_small, searched, _poisson_by_rejection(key, where(is_small, 1e6, rate)))


def _poisson_by_search(key: Tensor, rate: Tensor) -> Tensor:
    """Take each count's probability off a fraction, until none of it is left."""

    def step(state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        rest, chance, counts, k = state
        chance = chance * rate / (k + 1)
        return rest - chance, chance, where(rest >= 0, k + 1, counts), k + 1

    chance, zero = exp(-rate), constant(0, float64)
    rest = _nth_fractions(key, constant(0, uint64), rate.shape) - chance
    start: tuple[Tensor, ...] = rest, chance, constant(0, float64, rate.shape), zero
    return while_loop(lambda s: (s[0] >= 0).any() & (s[3] < _SMALL_COUNT), step, start)[2]


def _poisson_by_rejection(key: Tensor, rate: Tensor) -> Tensor:
    """Hörmann's transformed rejection (1993)."""
    b = 0.931 + 2.53 * sqrt(rate)
    a, sure, area = 0.02483 * b - 0.059, 0.9277 - 3.6224 / (b - 2), 1.1239 + 1.1328 / (b - 3.4)

    def propose(draw: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
        u, v = draw() - 0.5, draw()
        edge = 0.5 - abs(u)
        k = floor((2 * a / edge + b) * u + rate + 0.43)
        is_under = log(v * area / (a / (edge * edge) + b)) <= _log_poisson(k, rate)
        return k, ((edge >= 0.07) & (v <= sure)) | ((k >= 0) & (edge > 0) & is_under)

    return _first_accepted(key, propose, rate.shape)


def _log_poisson(k: Tensor, rate: Tensor) -> Tensor:
    """With large counts, Stirling's formula lets the large terms cancel before they are rounded."""
    large = (k - rate) - k * log1p((k - rate) / rate) - log(math.tau * k) / 2 - 1 / (12 * k)
    return where(k < 1e4, k * log(rate) - rate - lgamma(k + 1), large)
