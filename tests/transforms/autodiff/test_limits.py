"""Smooth functions that are written through a root or a tie, where a VJP is 0 / 0."""

import contextlib

import numpy as np
import pytest
import scipy.linalg

import pullback as pb
from pullback import linalg, nn
from tests.helpers import assert_close

EYE = np.eye(2)


@pytest.mark.parametrize(
    ("function", "point", "expected"),
    [
        (lambda x: pb.sqrt(x) ** 2, [0, 4], [1, 1]),
        (lambda x: (3 * x**0.5) ** 2.0, [0, 4], [9, 9]),
        (lambda x: pb.cos(pb.sqrt(x)), [0], [-0.5]),
        (lambda x: pb.sqrt(x) * pb.sqrt(x), [0], [1]),
        (lambda x: pb.acos(x) ** 2 + pb.acosh(x) ** 2 / 4, [1], [-1.5]),
        (lambda x: (pb.asin(x) - np.pi / 2) ** 2, [1], [-2]),
        (lambda x: pb.where(x > 0, pb.sqrt(x) ** 1.5, 0), [0, 1], [0, 0.75]),
        (lambda x: linalg.vector_norm(x) ** 1.5 + abs(x) ** 1.5, [0, 0], [0, 0]),
    ],
)
def test_a_gradient_through_an_infinite_slope(function, point, expected):
    for mode in (pb.eager, contextlib.nullcontext):
        with mode():
            found = pb.gradient(lambda x: function(x).sum(), pb.asarray(point, dtype=float))
        assert_close(found, expected)


@pytest.mark.parametrize(
    ("function", "point", "expected"),
    [
        (lambda x: (pb.sqrt(x) ** 2) ** 2, [0, 4], [2, 2]),
        (lambda x: pb.sqrt(x) ** 4, [0, 4], [np.nan, 2]),
        (lambda x: pb.cos(x**0.5), [0], [np.nan]),
        (lambda x: pb.acos(x) ** 2, [1], [np.nan]),
        (lambda x: pb.where(x > 0, pb.sqrt(x) ** 4, x * x), [0, 4], [2, 2]),
        (lambda x: pb.where(x > 0, pb.sqrt(x), 0) ** 4, [-1, 0, 4], [0, 0, 2]),
        (lambda x: pb.cos(pb.sqrt(x * x)), [0], [-1]),
    ],
)
def test_a_second_derivative_through_an_infinite_slope_is_right_or_nan(function, point, expected):
    with pb.eager():
        found = pb.hessian(lambda x: function(x).sum(), pb.asarray(point, dtype=float))
    np.testing.assert_allclose(found, np.diag(expected), atol=1e-6)


def as_complex(x):
    return x[0] + 1j * x[1]


SQUARES = {
    "abs": lambda x: (abs(x) ** 2).sum(),
    "abs twice": lambda x: abs(x) @ abs(x),
    "scaled": lambda x: (0.5 * (a := abs(x)) * a).sum() * 2,
    "tensor power": lambda x: (abs(x) ** pb.asarray(2.0) + x ** pb.asarray(2.0)).sum() / 2,
    "complex": lambda x: abs(as_complex(x)) ** 2,
    "complex norm": lambda x: linalg.vector_norm(as_complex(x)[None]) ** 2,
    "hypot": lambda x: pb.square(pb.hypot(x[0], x[1])),
    "norm": lambda x: linalg.vector_norm(x, keepdims=True)[0] ** 2,
    "norm by hand": lambda x: pb.sqrt(x @ x) ** 2,
    "compiled norm": lambda x: pb.compile(linalg.vector_norm)(x) ** 2,
    "kernel": lambda x: -4 * pb.exp(-((linalg.vector_norm(x) / 2) ** 2)),
    "cosine": lambda x: -2 * pb.cos(linalg.vector_norm(x)),
    "std": lambda x: 2 * pb.concat([x, -x]).std() ** 2,
    "loss": lambda x: 2 * nn.mse_loss(abs(x), pb.zeros(2)),
    "huber": lambda x: 4 * nn.huber_loss(x, pb.zeros(2)),
}


@pytest.mark.parametrize("name", SQUARES)
def test_the_hessian_of_a_squared_length_at_zero(name):
    with pb.eager():
        assert_close(pb.hessian(SQUARES[name], pb.zeros(2)), 2 * EYE)


@pytest.mark.parametrize("name", ["complex", "std"])
def test_so_it_is_when_compiled(name):
    assert_close(pb.hessian(SQUARES[name], pb.zeros(2)), 2 * EYE)
    assert_close(pb.compile(pb.hessian)(pb.compile(SQUARES[name]), pb.zeros(2)), 2 * EYE)


def transposed(f, x):
    values, vectors = linalg.eigh(x)
    return vectors * f(values) @ vectors.mT


def inverted(f, x):
    values, vectors = linalg.eigh(x)
    return vectors * f(values) @ linalg.inv(vectors)


def factored(f, x):
    values, vectors = linalg.eigh(x)
    half = vectors * pb.sqrt(f(values) + 1)
    return half @ half.mT


def singular(f, x):
    u, values, vh = linalg.svd((x + x.mT) / 2)
    return u * f(values) @ vh


_source = np.random.default_rng(0)
SEED, TURN = _source.normal(size=(3, 3)), np.linalg.qr(_source.normal(size=(3, 3))).Q


def frechet(theirs, x):
    """The derivative of a matrix function is a block of that function of a block matrix."""
    return theirs(np.block([[x, (SEED + SEED.T) / 2], [0 * x, x]]))[:3, 3:].real


@pytest.mark.parametrize("form", [transposed, inverted, factored, singular])
@pytest.mark.parametrize(
    ("ours", "theirs"), [(pb.sqrt, scipy.linalg.sqrtm), (pb.log, scipy.linalg.logm)]
)
def test_a_matrix_function_has_its_gradient_where_eigenvalues_tie(form, ours, theirs):
    for x in (np.eye(3), TURN * [1, 1, 3] @ TURN.T, TURN * [1, 2, 3] @ TURN.T):
        with pb.eager():
            found = pb.gradient(
                lambda x: (form(ours, x) * SEED).sum(), pb.asarray(x, dtype=pb.float64)
            )
        assert_close(found, frechet(theirs, x), 1e-7)


@pytest.mark.parametrize("form", [transposed, singular])
@pytest.mark.parametrize("gap", [3e-6, 3e-5])
def test_so_it_has_where_they_are_too_close_for_float32(form, gap):
    x = TURN * [1, 1 + gap, 3] @ TURN.T
    with pb.eager():
        found = pb.gradient(
            lambda x: (form(pb.sqrt, x) * SEED).sum(), pb.asarray(x, dtype="float32")
        )
    np.testing.assert_allclose(found, frechet(scipy.linalg.sqrtm, x), atol=2e-4)


def test_so_it_has_in_every_mode_and_across_a_call(gradient):
    def function(x):
        values, vectors = pb.compile(linalg.eigh)(x)
        return (vectors * pb.exp(values) @ linalg.inv(vectors) * SEED).sum()

    assert_close(gradient(function, pb.zeros((3, 3))), (SEED + SEED.T) / 2)


def test_so_it_has_in_forward_mode_and_as_the_second_derivative_of_a_function_of_the_values():
    x, along = pb.eye(3), (SEED + SEED.T) / 2
    with pb.eager():
        assert_close(pb.jvp(lambda x: inverted(pb.sqrt, x), (x,), (along,))[1], along / 2)
        slope = lambda x: pb.gradient(lambda x: pb.log(linalg.eigvalsh(x)).sum(), x)  # noqa: E731
        assert_close(pb.jvp(slope, (x,), (along,))[1], -along)


@pytest.mark.parametrize("shape", [(3, 2), (2, 3), (3, 3)], ids=str)
def test_a_matrix_of_low_rank_that_is_put_together_again_has_its_gradient(shape):
    def function(x):
        u, values, vh = linalg.svd(x, full_matrices=False)
        return (u * values @ vh * seed).sum()

    seed = SEED[: shape[0], : shape[1]]
    for x in (pb.zeros(shape), pb.ones(shape)):
        with pb.eager():
            assert_close(pb.gradient(function, x), seed, 1e-4)


def test_a_tie_whose_limit_lies_beyond_a_checkpoint_is_nan():
    def half(x):
        values, vectors = linalg.eigh(x)
        return vectors * values

    def function(x):
        return ((y := pb.checkpoint(half)(x)) @ y.mT)[0, 1]

    assert np.isnan(pb.gradient(function, pb.eye(2))[0, 1])


@pytest.mark.parametrize("way", ["plain", "compiled", "scan"])
def test_forward_mode_follows_a_seed_through_without_derivative(way):
    square = pb.custom_derivative(lambda x: x * x)
    double = pb.custom_derivative(lambda x: 2 * x)
    pb.derivative_of(double)(lambda x: (double(x), double))
    pb.derivative_of(square)(
        lambda x: (square(x), lambda seed: pb.without_derivative(seed) * x + double(seed) * x / 2)
    )

    def function(x):
        y = (
            pb.scan(lambda x, _: (square(x), None), x, pb.zeros(1))[0]
            if way == "scan"
            else square(x)
        )
        return y + pb.without_derivative(x)

    function = pb.compile(function) if way == "compiled" else function
    assert pb.jvp(function, (pb.asarray(3.0),), (1.0,))[1] == 6
    assert pb.compile(pb.jvp)(function, (pb.asarray(3.0),), (pb.asarray(1.0),))[1] == 6
