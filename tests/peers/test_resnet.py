"""The ResNet example, with the real weights."""

import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import hf_hub_download
from PIL import Image

import pullback as pb
from examples import resnet
from pullback import nn
from tests.helpers import counting

SCALE = "resnet.encoder.stages.3.layers.1.layer.1.normalization.weight"


@pytest.fixture
def stripes(tmp_path):
    """Noisy images of two classes: stripes that lie, and stripes that stand."""
    generator = np.random.default_rng(0)
    for axis, name in enumerate(["lying", "standing"]):
        (folder := tmp_path / "images" / name).mkdir(parents=True)
        for number in range(20):
            bands = np.expand_dims(generator.integers(200, size=(10, 3)).repeat(4, 0), 1 - axis)
            pixels = bands + generator.integers(56, size=(40, 40, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    return [str(tmp_path / "images"), "--size=32", "--batch-size=8"]


def test_fine_tuning_holds_the_body_at_first_and_then_trains_all(stripes, tmp_path):
    original = safetensors.numpy.load_file(
        hf_hub_download("microsoft/resnet-18", "model.safetensors")
    )[SCALE]
    options = [*stripes, f"--run-dir={tmp_path / 'run'}"]
    frozen = resnet.main([*stripes, "--epochs=2"]).model
    np.testing.assert_array_equal(pb.leaves(frozen)[SCALE], original)

    learner = resnet.main([*options, "--epochs=6", f"--save={tmp_path / 'tuned.safetensors'}"])
    assert (np.asarray(pb.leaves(learner.model)[SCALE]) != original).any()
    assert learner.history[-1]["valid/accuracy"] >= 0.85
    with learner.isolated(), counting() as added:  # A snapshot's probe is no part of a step.
        learner.fit(more_epochs=1)
    assert added.compilations == added.interpreted_runs == 0 < added.compiled_runs
    assert nn.load_weights(frozen, tmp_path / "tuned.safetensors") == ([], [])
