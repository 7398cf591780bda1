"""The ResNet example, with the real weights, against a forward pass written in PyTorch."""

import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from torch.nn import functional

import pullback as pb
from examples import resnet
from pullback import nn
from tests.helpers import counting


@pytest.fixture(scope="module")
def weights():
    return safetensors.torch.load_file(hf_hub_download(resnet.REPOSITORY, "model.safetensors"))


def logits_in_pytorch(weights, x):
    def normalised_convolution(x, convolution, norm, stride):
        kernel = weights[f"{convolution}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        names = "running_mean", "running_var", "weight", "bias"
        return functional.batch_norm(x, *(weights[f"{norm}.{name}"] for name in names))

    x = functional.max_pool2d(normalised_convolution(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{number}" for stage in (1, 2, 3, 4) for number in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = normalised_convolution(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
        if stride == 2:
            x = normalised_convolution(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = (x + normalised_convolution(y, f"{block}.conv2", f"{block}.bn2", 1)).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def test_the_logits_are_pytorchs_in_one_native_program(weights):
    images = np.random.default_rng(0).normal(size=(2, 224, 224, 3)).astype(np.float32)
    model = resnet.pretrained().eval()
    with counting() as added:
        logits = np.asarray(pb.compile(model)(pb.asarray(images)))
    assert (added.compiled_runs, added.interpreted_runs) == (1, 0)
    expected = logits_in_pytorch(weights, torch.from_numpy(images).movedim(-1, 1))
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)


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


def test_fine_tuning_holds_the_body_at_first_and_then_trains_all(stripes, weights, tmp_path):
    original = weights["layer4.1.bn2.weight"].numpy()
    options = [*stripes, f"--run-dir={tmp_path / 'run'}"]
    frozen = resnet.main([*stripes, "--epochs=2"]).model
    np.testing.assert_array_equal(frozen.body.layer4[1].bn2.weight, original)

    learner = resnet.main([*options, "--epochs=6", f"--save={tmp_path / 'tuned.safetensors'}"])
    assert (np.asarray(learner.model.body.layer4[1].bn2.weight) != original).any()
    assert learner.history[-1]["valid/accuracy"] >= 0.85
    with learner.isolated(), counting() as added:  # A snapshot's probe is no part of a step.
        learner.fit(more_epochs=1)
    assert added.compilations == added.interpreted_runs == 0 < added.compiled_runs
    assert nn.load_weights(frozen, tmp_path / "tuned.safetensors") == ([], [])
