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
