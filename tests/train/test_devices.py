import numpy as np
import pytest

import pullback as pb
from pullback import train
from tests.train.toy import at, classifier, fitted, lose_snapshots_after, network, outcome

pytestmark = pytest.mark.usefixtures("quick_xla")


def in_a_scope(device, run_dir, *callbacks):
    with pb.device(device):
        return fitted(classifier(run_dir, *callbacks), epochs=2)


def by_moving_the_model(device, run_dir, *callbacks):
    learner = classifier(run_dir, *callbacks, model=lambda: pb.to_device(network(), device))
    return fitted(learner, epochs=2)


@pytest.mark.parametrize(
    ("run", "first", "second"),
    [
        (in_a_scope, "cpu", "xla-cpu:1"),
        (in_a_scope, "xla-cpu:1", "cpu"),
        (by_moving_the_model, "xla-cpu:0", "xla-cpu:1"),
    ],
)
def test_a_run_saved_on_one_device_resumes_with_all_its_state_on_another(
    tmp_path, run, first, second
):
    restored = {}

    def look(learner):
        state = {"model": learner.model, "adam": learner.optimizer.state}
        state["sums"] = learner._meter.sums.tensors
        restored.update({path: x.device for path, x in pb.leaves(state).items()})

    def callbacks():
        return train.Snapshots(train.Every(steps=7), keep=None), at("before_fit", look)

    unbroken = run(first, tmp_path, *callbacks())
    lose_snapshots_after(tmp_path, 14)
    resumed = run(second, tmp_path, *callbacks())
    assert {"model.0.weight", "adam.0.weight.steps", "sums.train/loss.0"} <= restored.keys()
    assert set(restored.values()) == {second}
    assert resumed.history[-1] == pytest.approx(unbroken.history[-1], rel=1e-5)
    for path, tensor in pb.leaves(resumed.model).items():
        assert tensor.device == tensor._node.value.device == second
        np.testing.assert_allclose(tensor, pb.leaves(unbroken.model)[path], atol=1e-5)
    assert pb.random.uniform(()).device == "cpu"


@pytest.mark.parametrize("step", [1, 14])
def test_on_one_device_a_resumed_run_ends_at_the_same_bits(tmp_path, step):
    def run():
        return in_a_scope(
            "xla-cpu:1", tmp_path, train.Snapshots(train.At(steps=[1, 14]), keep=None)
        )

    unbroken = outcome(run())
    lose_snapshots_after(tmp_path, step)
    assert outcome(run()) == unbroken
