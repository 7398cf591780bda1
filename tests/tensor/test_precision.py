import numpy as np
import pytest

import pullback as pb
from pullback import nn
from tests.helpers import assert_equal

POSITIONS = np.arange(1024, 1028, dtype=np.float32)


def test_a_product_that_adds_nothing_is_not_narrowed():
    positions, speeds = pb.asarray(POSITIONS), pb.ones(1)
    convolution = nn.Conv1d(1, 1, 1, bias=False, weight_init=pb.ones)
    with pb.precision("bfloat16"):
        results = [
            positions[:, None] @ speeds[None],
            speeds[None, :, None] @ positions[None, None],
            pb.einsum("i,j->ij", positions, speeds),
            convolution(positions[None, :, None]),
        ]
    for result in results:
        assert_equal(result.flatten(), POSITIONS)


def test_a_block_chooses_the_precision_of_its_products():
    product = pb.compile(lambda x: x @ pb.eye(4))
    for _ in range(3):
        with pb.precision("bfloat16"):
            assert product(pb.asarray(POSITIONS)).tolist() == [1024] * 4
            with pb.precision("float32"):
                assert_equal(product(pb.asarray(POSITIONS)), POSITIONS)
    with pytest.raises(pb.PullbackError, match="'float16'"):
        pb.precision("float16")
