"""Running values are float32, whatever the weights are."""

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim, train

NAMES = ["SGD", "Adam", "AdamW", "Adamax", "RAdam", "RMSprop", "Adagrad", "LARS", "Muon"]
ROUNDING = 2**-8


def descended(optimizer, weight, steps):
    for _ in range(steps):
        optimizer.update(weight, pb.ones_like(weight))
    return float(weight[0, 0])


@pytest.mark.parametrize("name", [*NAMES, "Adadelta"])
def test_steps_too_small_for_a_bfloat16_weight_add_up(name):
    rate = {"Adadelta": 0.2, "LARS": 0.1, "RMSprop": 1e-4}.get(name, 1e-3)
    half, full = (
        descended(getattr(optim, name)(rate), pb.ones((2, 2), dtype=dtype), 100)
        for dtype in (pb.bfloat16, pb.float32)
    )
    assert full < 0.99
    assert half == pytest.approx(full, abs=ROUNDING / 2)


@pytest.mark.parametrize("device", ["cpu", "xla-cpu"])
@pytest.mark.parametrize("dtype", [pb.bfloat16, pb.float16], ids=str)
def test_a_weight_that_was_assigned_wins_over_its_float32_copy(dtype, device):
    weight, optimizer = pb.ones((2, 2), dtype=dtype).to_device(device), optim.SGD(1e-4)
    assert descended(optimizer, weight, 100) == pytest.approx(0.99, abs=ROUNDING / 2)
    weight[0] = 0.75
    assert descended(optimizer, weight, 100) == pytest.approx(0.74, abs=ROUNDING / 2)
    assert float(weight[1, 0]) == pytest.approx(0.98, abs=ROUNDING / 2)


def test_state_from_before_there_were_float32_copies_goes_on():
    weight, optimizer = pb.ones((2, 2), dtype=pb.bfloat16), optim.Adam(0.125)
    descended(optimizer, weight, 2)
    del optimizer.state[""]["master"]
    assert descended(optimizer, weight, 2) == pytest.approx(0.5, abs=ROUNDING)


def test_the_moving_average_of_a_bfloat16_weight_follows_it():
    weight, average = pb.ones(1, dtype=pb.bfloat16), train.WeightAverage(0.999)
    values = [1] * 300 + [1.25] * 300
    for value in values:
        weight[0] = value
        average.update(weight)
    found = average.averaged(weight)
    expected = np.average(values, weights=0.999 ** np.arange(600)[::-1])
    assert (found.dtype, float(found[0])) == (pb.bfloat16, pytest.approx(expected, abs=ROUNDING))


def test_the_statistics_of_a_bfloat16_batch_norm_follow_the_data_across_a_restart(tmp_path):
    def fitted(steps):
        model = pb.map_leaves(lambda x: x.astype(pb.bfloat16), nn.BatchNorm(1, momentum=0.002))
        batches = [(pb.asarray([[0.5], [-0.5]], dtype=pb.bfloat16), np.zeros((2, 1)))] * 50
        options = {"run_dir": tmp_path, "progress": False}
        train.Learner(model, optim.SGD(0), nn.mse_loss, batches, **options).fit(steps=steps)
        return float(model.running_var[0])

    for steps in (25, 50):
        assert fitted(steps) == pytest.approx(0.5 + 0.5 * 0.998**steps, rel=1e-4)


class Scale(nn.Module):
    def __init__(self):
        self.weight = pb.ones(1, dtype=pb.bfloat16)

    def __call__(self, x):
        return (x * self.weight).mean()


def test_512_accumulated_gradients_of_one_have_a_mean_of_one():
    batches, average = [pb.ones((1, 1), dtype=pb.bfloat16)] * 512, train.WeightAverage()
    learner = train.Learner(Scale(), optim.SGD(0.25), None, batches, accumulate=512, progress=False)
    learner.fit(epochs=1)
    assert (learner.grads.weight.dtype, learner.grads.weight.tolist()) == (pb.bfloat16, [1])
    learner.callbacks, learner.accumulate = [average], 1
    learner.fit(steps=3)
    assert learner.evaluate(batches[:1])["loss"] == pytest.approx(0.375, abs=ROUNDING)
    assert learner.model.weight.tolist() == [0.25]
