"""Gamma, beta, Dirichlet, Poisson and Gumbel draws, against SciPy's distributions."""

import numpy as np
import pytest
from scipy import special, stats

import pullback as pb
from pullback import random
from tests.helpers import assert_close, assert_equal

COUNT = 20_000
ALPHAS = np.array([0.02, 0.3, 1, 2.5, 40, 1e5])


def fits(draws, distribution):
    return stats.kstest(np.asarray(draws), distribution.cdf).pvalue > 1e-3


def test_gamma():
    draws = np.asarray(random.gamma(ALPHAS, (COUNT, 1)))
    assert all(fits(x, stats.gamma(alpha)) for x, alpha in zip(draws.T, ALPHAS, strict=True))
    assert abs(np.corrcoef(draws.T) - np.eye(len(ALPHAS))).max() < 0.03


def test_a_gamma_draws_gradient_keeps_its_quantile():
    alpha = np.tile(ALPHAS, (50, 1))
    draws, pullback = pb.value_with_pullback(random.gamma, alpha)
    quantiles, step = special.gammainc(alpha, np.asarray(draws)), 1e-6 * alpha
    ahead, behind = (np.log(special.gammaincinv(alpha + h, quantiles)) for h in (step, -step))
    assert_close(pullback(1 / draws), (ahead - behind) / (2 * step), 1e-7)


def test_gradients_of_expectations_are_right_to_second_order():
    def third_moment(alpha):  # It is `alpha * (alpha + 1) * (alpha + 2)`.
        return (random.gamma(alpha, COUNT) ** 3).mean()

    curvature = pb.gradient(lambda alpha: pb.gradient(third_moment, alpha), pb.asarray(3.0))
    assert_close(curvature, 24, 0.02)
    slopes = pb.gradient(lambda a, b: random.beta(a, b, COUNT).mean(), 2.0, 3.0)
    assert_close(pb.stack(slopes), [3 / 25, -2 / 25], 0.02)


def test_beta_and_dirichlet():
    assert fits(random.beta(0.5, 3, COUNT), stats.beta(0.5, 3))
    shares = np.asarray(random.dirichlet([0.2, 1, 5], COUNT))
    assert (shares.shape, shares.dtype) == ((COUNT, 3), np.float32)
    assert_close(shares.sum(1), np.ones(COUNT))
    assert all(fits(x, stats.beta(a, 6.2 - a)) for x, a in zip(shares.T, [0.2, 1, 5], strict=True))


def test_tiny_parameters_give_draws_inside_the_support():
    shares = np.asarray(random.dirichlet([1e-4, 1e-4, 2e-4], COUNT))
    assert (shares > 0).all()
    assert_close(shares.mean(0), [0.25, 0.25, 0.5], 0.04)
    draws = np.asarray(random.beta(1e-3, 1e-3, COUNT))
    assert ((draws > 0) & (draws < 1)).all()


def test_poisson():
    rates = np.array([0, 0.1, 3, 9.9, 10, 57.3, 2e4, 1e15])
    draws = np.asarray(random.poisson(rates, (COUNT, 1)))
    assert draws.dtype == np.int64
    jitter = np.random.default_rng(0).random(COUNT)
    for counts, rate in zip(draws.T[:-1], rates, strict=False):
        below, at = stats.poisson.cdf(counts - 1, rate), stats.poisson.pmf(counts, rate)
        assert fits(below + jitter * at, stats.uniform), rate
    assert fits(draws[:, -1], stats.norm(1e15, 1e15**0.5))


def test_gumbel_and_complex_normal():
    assert fits(random.gumbel(COUNT), stats.gumbel_r)
    z = random.normal(COUNT, 1j, 2, dtype=pb.complex64)
    assert fits(z.real, stats.norm(0, 2**0.5))
    assert fits(z.imag, stats.norm(1, 2**0.5))


def test_draws_repeat_however_they_are_run():
    def draws():
        return pb.stack([random.gamma(np.float64(0.7), 5), random.poisson(30, 5)])

    with pb.eager():
        expected = [np.asarray(draws()) for _ in range(3)]
    random.seed(0)
    compiled = pb.compile(draws)
    for each in expected:
        assert_close(compiled(), each, 1e-12)
    assert (expected[0] != expected[1]).any()


def test_each_member_of_a_batch_draws_its_own():
    alpha = pb.full(2000, 2.0)
    assert fits(pb.vmap(random.gamma)(alpha), stats.gamma(2))
    assert_close(pb.gradient(lambda x: pb.vmap(random.gamma)(x).sum(), alpha).mean(), 1, 0.05)


def test_bad_parameters():
    assert_equal(random.gamma(np.array([np.nan, np.inf])), [np.nan, np.inf])
    for call in (
        lambda: random.gamma(0),
        lambda: random.beta(1, [2, -1]),
        lambda: random.dirichlet([0, 1]),
    ):
        with pytest.raises(ValueError, match="needs positive parameters"):
            call().tolist()
    for rate in (-1, np.nan, np.inf):
        with pytest.raises(ValueError, match="needs a rate from 0"):
            random.poisson(rate).item()
    with pytest.raises(pb.ShapeError, match="last axis"):
        random.dirichlet(1.0)


def test_a_count_that_its_dtype_cannot_hold_is_an_error():
    with pytest.raises(pb.PullbackError, match="too large for uint8"):
        random.poisson(1000.0, dtype=pb.uint8).item()
