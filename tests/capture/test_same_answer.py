"""Compiling never changes the answer.

Each scenario takes a decorator, and yields what it observes. It is played once with `pb.compile`
and once eagerly with a decorator that does nothing, for long enough to trace, follow and replay.
"""

import random

import numpy as np
import pytest

import pullback as pb
from tests.capture.scenarios import changed_inputs, effects, training  # noqa: F401
from tests.capture.scenarios.common import SCENARIOS


def play(function, decorator):
    pb.random.seed(1)
    random.seed(1)
    np.random.seed(1)
    observed = []
    for seen in function(decorator):
        tensors = pb.leaves(seen)
        observed.append({path: np.asarray(x) for path, x in tensors.items()} or {"": seen})
    pb.set_default_float(pb.float32)
    return observed


@pytest.mark.parametrize("function", SCENARIOS)
def test_compiling_does_not_change_the_answer(function):
    with pb.eager():
        expected = play(function, lambda function: function)
    actual = play(function, pb.compile)

    assert expected
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.keys() == theirs.keys()
        for path, wanted in theirs.items():
            if isinstance(wanted, np.ndarray):
                np.testing.assert_allclose(ours[path], wanted, rtol=1e-4, atol=1e-6, strict=True)
            else:
                assert ours[path] == wanted
