"""The layers of `torch.nn`, in training mode."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from tests.peers.from_torch.comparing import Applying, assert_alike, floats, tokens

pytestmark = pytest.mark.usefixtures("eagerly")

SEQUENCE, IMAGE, VOLUME = (2, 4, 8), (2, 4, 6, 7), (2, 4, 3, 4, 5)


def block(kind, **options):
    return kind(8, 2, 16, dropout=0.0, batch_first=True, **options)


LAYERS = {
    SEQUENCE: lambda: [
        *[nn.Linear(8, 3), nn.LayerNorm(8), nn.LayerNorm((4, 8), bias=False), nn.RMSNorm(8)],
        *[nn.Conv1d(4, 6, 3, 2, 1), nn.ConvTranspose1d(4, 2, 3, 2, 1, 1), nn.BatchNorm1d(4)],
        *[nn.MaxPool1d(3, 2, 1), nn.AvgPool1d(2), nn.AdaptiveAvgPool1d(3), nn.PReLU(4)],
        *[nn.InstanceNorm1d(4, affine=True), nn.Upsample(scale_factor=2, mode="linear")],
        *[nn.LSTM(8, 5, 2, bidirectional=True, batch_first=True), nn.GRU(8, 5, bias=False)],
        *[nn.RNN(8, 5, nonlinearity="relu"), nn.LSTM(8, 5, proj_size=3)],
        parametrizations.weight_norm(nn.Conv1d(4, 2, 3)),
        parametrizations.spectral_norm(nn.Linear(8, 3)),
    ],
    IMAGE: lambda: [
        *[nn.Conv2d(4, 6, 3, groups=2, dilation=2, padding="same"), nn.Conv2d(4, 4, 3, groups=4)],
        *[nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"), nn.Conv2d(4, 2, (1, 3), (2, 1))],
        *[nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), nn.GroupNorm(2, 4), nn.BatchNorm2d(4)],
        *[nn.BatchNorm2d(4).eval(), nn.BatchNorm2d(4, affine=False, track_running_stats=False)],
        *[nn.InstanceNorm2d(4, track_running_stats=True), nn.LocalResponseNorm(3)],
        *[nn.LPPool2d(2, 2), nn.ZeroPad2d(1), nn.Softmax2d(), nn.Flatten()],
    ],
    VOLUME: lambda: [
        *[nn.Conv3d(4, 2, 2), nn.ConvTranspose3d(4, 2, 2, 2), nn.BatchNorm3d(4), nn.MaxPool3d(2)],
        *[nn.AvgPool3d(2), nn.AdaptiveAvgPool3d(2), nn.Upsample((2, 5, 3), mode="trilinear")],
    ],
    (3, 8): lambda: [
        *[nn.LSTMCell(8, 4), nn.GRUCell(8, 4), nn.RNNCell(8, 4), nn.GRU(8, 4), nn.BatchNorm1d(8)],
        Applying(lambda self, x: self.layer(x, x), layer=nn.Bilinear(8, 8, 2)),
    ],
}


def side_by_side(layers):
    return Applying(lambda self, x: [each(x) for each in self.layers], layers=nn.ModuleList(layers))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("shape", LAYERS, ids=str)
def test_layers_have_pytorchs_values_gradients_and_statistics(shape):
    assert_alike(side_by_side(LAYERS[shape]()), (floats(*shape),))


def test_tables():
    bags = [nn.EmbeddingBag(40, 4, mode=mode, padding_idx=5) for mode in ("sum", "mean", "max")]
    tables = side_by_side([nn.Embedding(40, 4, padding_idx=5), *bags])
    assert_alike(tables, (tokens(3, 5, below=9),))


@pytest.mark.parametrize("training", [True, False])
def test_attention_and_transformers_with_masks(training):
    def forward(self, x, padding):
        causal = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        memory = self.encoder(x, src_key_padding_mask=padding)
        y = self.decoder(x, memory, tgt_mask=causal, tgt_is_causal=True)
        return self.attention(y, memory, memory, key_padding_mask=padding)

    module = Applying(
        forward,
        encoder=nn.TransformerEncoder(block(nn.TransformerEncoderLayer), 1),
        decoder=block(nn.TransformerDecoderLayer, norm_first=True),
        attention=nn.MultiheadAttention(8, 2, batch_first=True),
    )
    padding = torch.arange(4) >= torch.tensor([[4], [2]])
    assert_alike(module.train(training), (floats(*SEQUENCE), padding))
