"""Files written by PyTorch's exporter give PyTorch's outputs and gradients."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn

import pullback as pb
from tests.helpers import assert_close


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(4, 3, 2, bidirectional=True, batch_first=True), nn.GRU(6, 2)

    def forward(self, x):
        return self.gru(self.lstm(x)[0].transpose(0, 1))[0]


def vision():
    return nn.Sequential(
        *[nn.Conv2d(3, 8, 3, 2, 1, padding_mode="reflect"), nn.BatchNorm2d(8), nn.Hardswish()],
        *[nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.GroupNorm(2, 8), nn.PReLU(8)],
        *[nn.AvgPool2d(3, 2, ceil_mode=True), nn.Upsample(scale_factor=2, mode="bilinear")],
        *[nn.ConvTranspose2d(8, 8, 3, 2, 1, 1), nn.PixelShuffle(2), nn.MaxPool2d(2)],
        *[nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 3)],
    )


def transformer():
    # Wrapped, because PyTorch's exporter would turn the default of `is_causal` into a tensor.
    return nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True))


@pytest.mark.parametrize("opset", [14, 20])
@pytest.mark.parametrize(
    ("make", "shape"), [(vision, (3, 12, 12)), (transformer, (5, 8)), (Recurrent, (5, 4))]
)
def test_outputs_and_gradients_match(make, shape, opset, tmp_path):
    torch.manual_seed(0)
    theirs, path = make().eval(), tmp_path / "model.onnx"
    options = {"input_names": ["x"], "dynamic_axes": {"x": [0]}, "opset_version": opset}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(theirs, (torch.randn(1, *shape),), path, dynamo=False, **options)
    x = torch.randn(3, *shape, requires_grad=True)
    y = theirs(x)
    y.backward(seed := torch.randn_like(y))

    ours = pb.compile(pb.onnx.load(path))
    value, pullback = pb.value_with_pullback(ours, pb.asarray(x.detach().numpy()))
    assert_close(value, y.detach().numpy(), 1e-4)
    assert_close(pullback(pb.asarray(np.array(seed.numpy()))), x.grad.numpy(), 1e-4)
