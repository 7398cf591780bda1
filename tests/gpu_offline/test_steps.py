"""What XLA makes of real training steps for an H100."""

import numpy as np

import pullback as pb
from tests.gpu_offline import h100


def test_a_rounding_stays_when_the_value_is_widened_again():
    error = pb.compile(lambda x: x.astype(pb.bfloat16).astype(pb.float32) - x)
    program = h100.last_launch(lambda: np.asarray(error(pb.asarray(np.ones(4096, np.float32)))))
    assert any(each.type.startswith("bf16") for each in program.having("convert"))
