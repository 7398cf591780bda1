import numpy as np
import pytest

import pullback as pb


@pytest.mark.parametrize("device", [None, "cpu", "xla-cpu"])
@pytest.mark.parametrize("rows", [3, 300_000])
def test_a_row_that_is_hit_very_often_has_a_gradient_that_is_right_to_rounding(rows, device):
    tokens = np.ones((2, 100_000), int)
    tokens[0, :3] = [0, -1, 0]
    gradient = pb.compile(lambda table, at: pb.gradient(lambda x: (x[at] * 0.1).sum(), table))
    with pb.device(device) if device else pb.eager():
        found = np.asarray(gradient(pb.zeros((rows, 2)), pb.asarray(tokens)))
    counts = np.bincount(tokens.ravel() % rows, minlength=rows)
    np.testing.assert_allclose(found, np.stack([counts * 0.1] * 2, axis=1), rtol=2e-7)


@pytest.mark.parametrize("row", [(32,), (5, 15)])
def test_the_gradient_of_a_large_table_adds_each_rows_updates_in_order(row, target):
    random = np.random.default_rng(0)
    tokens = random.zipf(1.3, (3, 700)) % 6000 - 3000
    seed = random.standard_normal((*tokens.shape, *row), np.float32)
    seed[0, 0, 0], seed[1, 1, 1] = np.nan, np.inf
    expected = np.zeros((3000, *row))
    np.add.at(expected, tokens, seed)
    gradient = pb.compile(lambda table, at: pb.value_with_pullback(lambda x: x[at], table)[1](seed))
    table = pb.zeros(expected.shape)
    np.testing.assert_array_equal(gradient(table, pb.asarray(tokens)), expected.astype(np.float32))
    tokens[2, 2] = 10**9
    with pytest.raises(IndexError):
        np.asarray(gradient(table, pb.asarray(tokens)))
