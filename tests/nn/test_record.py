import numpy as np
import pytest

import pullback as pb
from pullback import nn
from tests.helpers import assert_close


class Net(nn.Module):
    def __init__(self):
        self.body = nn.Sequential(nn.Linear(2, 3), nn.tanh, nn.Linear(3, 3))
        self.heads = [nn.Linear(3, 1)]
        self.tied = self.body[0]

    def __call__(self, x):
        y = self.body(x)
        y += 1
        return self.heads[0](y)


X = np.array([[1, 2], [3, -1]], np.float32)


def test_modules_lists_each_once_by_its_path():
    model = Net()
    assert list(model.modules()) == ["", "body", "body.0", "body.2", "heads.0"]
    assert model.modules()["heads.0"] is model.heads[0]


def test_outputs_are_kept_as_they_were_returned_and_blocks_nest():
    model = Net()
    with nn.record(model, "body*", "tied") as outer, nn.record(model.heads, "0") as inner:
        y = model(X)
    model(2 * X)
    assert list(outer) == ["body.0", "tied", "body.2", "body"]
    assert_close(outer["body"], model.body(X))
    assert_close(outer["tied"], model.body[0](X))
    assert_close(inner["0"], y)


def test_a_compiled_loss_on_an_inner_output_has_its_gradient_and_is_replayed(followed_calls):
    def loss(model, x):
        with nn.record(model, "body.0") as outputs:
            model(x)
        return outputs["body.0"].sum()

    model, step = Net(), pb.compile(lambda model, x: pb.gradient(lambda m: loss(m, x), model))
    for scale in range(6):
        followed_calls.clear()
        grads = step(model, pb.asarray(scale * X))
        assert_close(grads.body[0].weight, np.outer(scale * X.sum(0), np.ones(3)))
    assert not followed_calls


def test_a_block_around_a_compiled_call_or_a_gradient_sees_every_call():
    model = Net()
    compiled = pb.compile(lambda x: model(x))
    for _ in range(4):
        compiled(X)
    with nn.record(model, "body.0") as outputs:
        for scale in range(6):
            compiled(scale * X)
            assert_close(outputs["body.0"], scale * X @ model.tied.weight + model.tied.bias)
        grads = pb.gradient(lambda model: (model(X), outputs["body.0"].sum())[1], model)
    assert_close(grads.body[0].bias, [2, 2, 2])


def test_what_cannot_be_recorded_is_an_error():
    model = Net()
    with (
        pytest.raises(ValueError, match=r"'body\.1' matches no module"),
        nn.record(model, "body.1"),
    ):
        pass
    with pytest.raises(pb.PullbackError, match=r"nn\.record"), nn.record(model, "body"):
        pb.scan(lambda state, x: (state, model(x)), pb.zeros(()), pb.asarray(X))
