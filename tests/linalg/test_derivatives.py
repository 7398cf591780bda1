"""The derivatives that the table of samples does not reach: of whole functions, and at ties."""

import math

import numpy as np
import pytest

import pullback as pb
from pullback import linalg
from tests.helpers import assert_close
from tests.transforms.autodiff.test_rules import assert_gradient_matches, slope_along


def drawn(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def projector(columns):
    return columns @ columns.mT


def polar_factor(x):
    u, _, vh = linalg.svd(x, full_matrices=False)
    return u @ vh


def assert_smooth(function, *point, order=2):
    generator = np.random.default_rng(0)
    weights = generator.normal(size=function(*map(pb.asarray, point)).shape)

    def objective(tensors):
        return (weights * pb.sin(function(*tensors))).sum() + sum((x**4).sum() for x in tensors)

    with pb.eager():
        for reached in range(1, order + 1):
            assert_gradient_matches(objective, point, generator, f"order {reached}")
            objective = slope_along(objective, [generator.normal(size=x.shape) for x in point])


CASES = {
    "solve for a batch": (linalg.solve, drawn(3, 3), drawn(2, 3, 2)),
    "solve a batch": (linalg.solve, drawn(2, 3, 3) + 3 * np.eye(3), drawn(3)),
    "negative power": (lambda x: linalg.matrix_power(x, -3), drawn(2, 3, 3) + 4 * np.eye(3)),
    "upper factor": (lambda x: linalg.cholesky(projector(x), upper=True), drawn(2, 3, 5)),
    "cross": (linalg.cross, drawn(2, 3), drawn(3)),
    "trace": (lambda x: linalg.trace(x, offset=1), drawn(2, 3, 4)),
    "only Q": (lambda x: linalg.qr(x).Q, drawn(2, 4)),
    "only R": (lambda x: linalg.qr(x, mode="complete").R, drawn(2, 5, 2)),
    "only U": (lambda x: linalg.svd(x).U, drawn(2, 5)),
    "only Vh": (lambda x: linalg.svd(x).Vh, drawn(5, 2)),
    "only eigenvalues": (linalg.eigvalsh, drawn(2, 3, 3)),
    "complement by qr": (lambda x: projector(linalg.qr(x, mode="complete").Q[:, 2:]), drawn(5, 2)),
    "complement by svd": (lambda x: projector(linalg.svd(x).U[:, 2:]), drawn(5, 2)),
    "null space": (lambda x: projector(linalg.svd(x).Vh[2:].mT), drawn(2, 5)),
    "pinv at low rank": (lambda x, y: linalg.pinv(x @ y, rtol=1e-9), drawn(4, 2), drawn(2, 5)),
}


@pytest.mark.parametrize("case", CASES)
def test_functions_have_two_derivatives(case):
    assert_smooth(*CASES[case])


@pytest.mark.parametrize("ord", [1, -1, 2, -2, math.inf, -math.inf, 0.5, 3, "fro", "nuc"])
def test_norms_have_two_derivatives(ord):
    if not isinstance(ord, str):
        assert_smooth(lambda x: linalg.vector_norm(x, axis=-1, ord=ord), drawn(2, 4))
    if ord not in (0.5, 3):
        assert_smooth(lambda x: linalg.matrix_norm(x, ord=ord), drawn(2, 3, 4))


def test_the_gradient_of_a_norm_is_zero_for_a_zero_row():
    x = pb.asarray([[0.0, 0], [3, 4]])

    def slope(x, ord=2):
        return pb.gradient(lambda x: linalg.vector_norm(x, axis=1, ord=ord).sum(), x)

    for function in (slope, pb.compile(slope)):
        assert_close(function(x), [[0, 0], [0.6, 0.8]])
    assert_close(pb.gradient(lambda x: slope(x)[:, 0].sum(), x), [[0, 0], [0.128, -0.096]])
    for ord in (0.5, 1, 1.5, 3, math.inf, -1):
        assert slope(x, ord)[0].tolist() == [0, 0]
    assert_close(slope(pb.asarray([[0.0, 4]]), 0.5), [[0, 1]])


def test_the_gradient_of_det_at_a_singular_matrix_is_its_cofactors():
    slope = pb.compile(lambda x: pb.gradient(linalg.det, x))
    assert_close(slope(pb.asarray([[1.0, 3], [2, 6]])), [[6, -2], [-3, 1]])


@pytest.mark.parametrize("rank", range(4))
def test_det_has_three_derivatives_at_every_rank(rank):
    assert_smooth(
        lambda x: linalg.det(x + 1) + x.sum(), drawn(3, rank) @ drawn(rank, 3) - 1, order=3
    )


TURN = np.linalg.qr(drawn(4, 4)).Q
TIES = {
    "leading vector": (lambda x: projector(linalg.eigh(x).eigenvectors[:, 3:]), [1, 1, 1, 3]),
    "eigenspace": (lambda x: projector(linalg.eigh(x).eigenvectors[:, 2:]), [1, 1, 3, 3]),
    "sum over eigenvalues": (lambda x: pb.log(linalg.eigvalsh(x)).sum(), [2, 2, 2, 2]),
    "polar factor": (polar_factor, [1, 1, 1, 1]),
    "nuclear norm": (lambda x: linalg.matrix_norm(x, ord="nuc"), [1, 1, 2, 2]),
    "low rank": (lambda x: projector(linalg.svd(x[:, :3]).U[:, :1]), [3, 0, 0, 0]),
}


@pytest.mark.parametrize("case", TIES)
def test_a_function_that_is_smooth_where_values_tie_has_its_gradient(case):
    function, values = TIES[case]
    assert_smooth(function, TURN * values @ TURN.T, order=1)


def test_an_unused_singular_matrix_spoils_no_gradient_of_slogdet():
    x = pb.stack([2 * pb.eye(2), pb.ones((2, 2))])
    gradient = pb.gradient(lambda x: linalg.slogdet(x).logabsdet[0], x)
    assert_close(gradient, [np.eye(2) / 2, np.zeros((2, 2))])


@pytest.mark.parametrize("shape", [(0, 3, 3), (0, 0), (3, 0), (0, 3)], ids=str)
def test_empty_matrices_have_empty_gradients(shape):
    def total(x):
        square = x.mT @ x + pb.eye(shape[-1])
        results = [linalg.qr(x, mode="complete"), linalg.svd(x), linalg.pinv(x)]
        results += [linalg.det(square), linalg.eigh(square), linalg.cholesky(square)]
        return sum(y.sum() for y in pb.leaves(results).values())

    assert np.shape(np.asarray(pb.gradient(total, pb.ones(shape)))) == shape


def test_a_compiled_gradient_through_every_factorisation_is_the_plain_one():
    def total(x):
        positive = projector(x)
        results = [linalg.qr(x), linalg.svd(x, full_matrices=False), linalg.eigh(positive)]
        results += [linalg.cholesky(positive), linalg.inv(positive), linalg.slogdet(positive)]
        return sum(pb.sin(y).sum() for y in pb.leaves(results).values())

    x = pb.asarray(drawn(2, 4))
    with pb.eager():
        expected = pb.gradient(total, x)
    assert_close(pb.gradient(pb.compile(total), x), np.asarray(expected), 1e-9)


def eigenvectors(x):
    return linalg.eigh(x).eigenvectors


@pytest.mark.parametrize("vectors", [eigenvectors, lambda x: linalg.svd(x).U[:, ::-1]])
def test_close_values_beside_a_large_one_still_turn_their_vectors(vectors):
    def function(x):
        return vectors(x)[0, 0] * vectors(x)[1, 0]

    slope = pb.gradient(function, pb.asarray(np.diag(np.float32([1e-7, 3e-7, 1]))))
    np.testing.assert_allclose(slope[0, 1] + slope[1, 0], 1 / (1e-7 - 3e-7), rtol=1e-4)


def test_a_matrix_root_at_a_tie_has_its_gradient():
    def root(x):
        values, vectors = linalg.eigh(x)
        return vectors * pb.sqrt(values) @ vectors.mT

    assert_close(pb.gradient(lambda x: root(x)[0, 1], pb.eye(2)), [[0, 0.25], [0.25, 0]])
    slope = pb.gradient(lambda x: linalg.trace(root(x)), pb.eye(2))
    np.testing.assert_allclose(slope, np.eye(2) / 2, atol=1e-6)


@pytest.mark.parametrize(("dtype", "exponent"), [(np.float32, 30), (np.float64, 200)])
def test_the_2_norm_neither_overflows_nor_vanishes(dtype, exponent):
    units = np.array([10.0**exponent, 1, 10.0**-exponent])
    rows = pb.asarray(np.outer(units, [3, 4]).astype(dtype))
    for wrap in (lambda function: function, pb.compile):
        norms, pullback = pb.value_with_pullback(
            wrap(lambda x: linalg.vector_norm(x, axis=1)), rows
        )
        np.testing.assert_allclose(norms, 5 * units, rtol=1e-6)
        np.testing.assert_allclose(pullback(pb.ones(3)), [[0.6, 0.8]] * 3, rtol=1e-6)
