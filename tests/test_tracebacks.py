import logging
import traceback

import pytest

import pullback as pb
from pullback import nn


class Model(nn.Module):
    def __init__(self, action):
        self.action, self.weight = action, pb.ones(2)

    def __call__(self):
        return self.action(self.weight)


def mismatched(x):
    return x + pb.ones(3)


def failing(x):
    raise KeyError("the user's own")


def loss(model):
    return model().sum()


def frames_of(action):
    try:
        pb.gradient(pb.compile(loss), Model(action))
    except Exception as error:
        return [frame.name for frame in traceback.extract_tb(error.__traceback__)]


@pytest.mark.parametrize("action", [mismatched, failing])
def test_traceback_holds_only_the_users_frames(action):
    assert frames_of(action) == ["frames_of", "loss", "__call__", action.__name__]


def test_debug_level_keeps_every_frame(caplog):
    caplog.set_level(logging.DEBUG, "pullback")
    assert {"value_with_gradient", "mismatched", "apply"} <= set(frames_of(mismatched))


def test_error_that_may_be_the_librarys_fault_keeps_every_frame():
    assert "value_with_gradient" in frames_of(lambda x: pb.exp(x.__class__.__new__(pb.Tensor)))


def test_compiled_function_shortens_its_own_tracebacks():
    with pytest.raises(pb.ShapeError) as caught:
        pb.compile(mismatched)(pb.ones(2))
    assert [frame.name for frame in traceback.extract_tb(caught.tb)][1:] == ["mismatched"]
