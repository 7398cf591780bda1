"""The values and gradients of the layers for sequences against PyTorch's, from its weight files."""

import copy

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from transformers.models.llama import modeling_llama as llama

import pullback as pb
from pullback import nn
from tests.helpers import assert_close

_generator = np.random.default_rng(0)
X, MEMORY = (_generator.normal(size=(3, time, 8)).astype(np.float32) for time in (5, 4))
LENGTHS = np.array([2, 5, 3])
KEPT = np.arange(5) < LENGTHS[:, None]
FUTURE = torch.ones(5, 5, dtype=torch.bool).triu(1)


@pytest.fixture
def compare(tmp_path):
    def loaded(layer, tensors):
        save_file({name: x.contiguous() for name, x in tensors.items()}, tmp_path / "weights")
        nn.load_weights(layer, tmp_path / "weights", layout="torch")
        return layer

    def compare(ours, theirs, our_call, their_call, *inputs):
        """Each call takes its layer and the inputs, and gives a tree of tensors."""
        torch.manual_seed(0)
        for parameter in theirs.parameters():  # Some would start as all zeros or all ones.
            parameter.data += 0.1 * torch.randn_like(parameter)
        their_inputs = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in inputs]
        expected = torch.utils._pytree.tree_leaves(their_call(theirs, *their_inputs))
        sum(y.sin().sum() for y in expected).backward()

        def objective(layer, *inputs):
            outputs = list(pb.leaves(our_call(layer, *inputs)).values())
            return sum(pb.sin(y).sum() for y in outputs), outputs

        unloaded = copy.deepcopy(ours)
        (_, outputs), (of_layer, *of_inputs) = pb.compile(pb.value_with_gradient)(
            objective, loaded(ours, theirs.state_dict()), *inputs, has_aux=True
        )
        for y, wanted in zip(outputs, expected, strict=True):
            assert_close(y, wanted.detach().numpy(), 1e-4)
        for gradient, x in zip(of_inputs, their_inputs, strict=True):
            if x.requires_grad:
                assert_close(gradient, x.grad.numpy(), 2e-4)
        wanted = pb.leaves(loaded(unloaded, {k: x.grad for k, x in theirs.named_parameters()}))
        assert pb.leaves(of_layer).keys() == wanted.keys()
        for path, gradient in pb.leaves(of_layer).items():
            assert_close(gradient, wanted[path], 2e-4)

    return compare


def called(layer, *inputs):
    return layer(*inputs)


def test_embedding(compare):
    ours, theirs = nn.Embedding(5, 3, padding_idx=2), torch.nn.Embedding(5, 3, padding_idx=2)
    compare(ours, theirs, called, called, np.array([[0, 2, 4], [4, 4, 1]]))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("name", ["RNNCell", "LSTMCell", "GRUCell"])
def test_cell(compare, name, bias):
    def twice(cell, x):
        return cell(x[:, 1], cell(x[:, 0]))

    compare(getattr(nn, name)(None, 6, bias), getattr(torch.nn, name)(8, 6, bias), twice, twice, X)


@pytest.mark.parametrize("lengths", [None, LENGTHS])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RNN", {}),
        ("RNN", {"nonlinearity": "relu", "bidirectional": True, "bias": False}),
        ("LSTM", {"bias": False}),
        ("LSTM", {"num_layers": 2, "bidirectional": True}),
        ("GRU", {"bias": False}),
        ("GRU", {"num_layers": 2, "bidirectional": True}),
    ],
)
def test_recurrent_layer(compare, name, options, lengths):
    def state_of(start):
        return (start, 2 * start) if name == "LSTM" else start

    def their_call(layer, x, start):
        if lengths is None:
            return layer(x, state_of(start))
        outputs, state = layer(pack_padded_sequence(x, lengths, True, False), state_of(start))
        return pad_packed_sequence(outputs, True)[0], state

    ours = getattr(nn, name)(None, 6, **options)
    compare(
        ours,
        getattr(torch.nn, name)(8, 6, batch_first=True, **options),
        lambda layer, x, start: layer(x, state_of(start), lengths=lengths),
        their_call,
        X,
        _generator.normal(size=(len(ours.cells), 3, 6)).astype(np.float32),
    )


@pytest.mark.parametrize("groups", [1, 2])
def test_attention_with_an_additive_mask(compare, groups):
    shapes = [(2, 4, 3, 5), (2, groups, 6, 5), (2, groups, 6, 2), (4, 3, 6)]
    compare(
        nn.Sequential(),
        torch.nn.Sequential(),
        lambda _, *inputs: nn.attention(*inputs, scale=0.3),
        lambda _, *inputs: torch.nn.functional.scaled_dot_product_attention(
            *inputs, scale=0.3, enable_gqa=True
        ),
        *(_generator.normal(size=shape).astype(np.float32) for shape in shapes),
    )


def test_rotary(compare):
    angles = llama.LlamaRotaryEmbedding(llama.LlamaConfig(hidden_size=8, num_attention_heads=1))
    positions = torch.arange(100, 105)[None]
    compare(
        nn.Sequential(),
        torch.nn.Sequential(),
        lambda _, x: nn.rotary(x, positions.numpy()),
        lambda _, x: llama.apply_rotary_pos_emb(x, x, *angles(x, positions))[0],
        X[None],
    )


@pytest.mark.parametrize("bias", [True, False])
def test_self_attention(compare, bias):
    masks = {"key_padding_mask": torch.tensor(~KEPT), "attn_mask": FUTURE}
    compare(
        nn.MultiheadAttention(None, 2, bias=bias),
        torch.nn.MultiheadAttention(8, 2, bias=bias, batch_first=True),
        lambda layer, x: layer(x, mask=KEPT[:, None, None], causal=True),
        lambda layer, x: layer(x, x, x, **masks)[0],
        X,
    )


@pytest.mark.parametrize("width", [8, None])
def test_attention_to_keys_and_values_of_other_widths(compare, width):
    compare(
        nn.MultiheadAttention(width, 4, kdim=3, vdim=5),
        torch.nn.MultiheadAttention(8, 4, kdim=3, vdim=5, batch_first=True),
        called,
        lambda layer, *inputs: layer(*inputs)[0],
        *(X, MEMORY[..., :3], MEMORY[..., 3:]),
    )


@pytest.mark.parametrize("options", [{}, {"activation": "gelu", "norm_first": True, "bias": False}])
def test_encoder_block(compare, options):
    compare(
        nn.TransformerBlock(None, 2, 12, 0, **options),
        torch.nn.TransformerEncoderLayer(8, 2, 12, 0, batch_first=True, **options),
        lambda layer, x: layer(x, mask=KEPT[:, None, None]),
        lambda layer, x: layer(x, src_key_padding_mask=torch.tensor(~KEPT)),
        X,
    )


@pytest.mark.parametrize("norm_first", [False, True])
def test_decoder_block(compare, norm_first):
    kept = KEPT[:, :4]
    compare(
        nn.TransformerBlock(8, 2, 12, 0, norm_first=norm_first, cross_attention=True),
        torch.nn.TransformerDecoderLayer(8, 2, 12, 0, batch_first=True, norm_first=norm_first),
        lambda layer, *inputs: layer(*inputs, causal=True, memory_mask=kept[:, None, None]),
        lambda layer, *inputs: layer(*inputs, FUTURE, memory_key_padding_mask=torch.tensor(~kept)),
        X,
        MEMORY,
    )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda: nn.Embedding(64, 64), lambda: torch.nn.Embedding(64, 64)),
        (lambda: nn.GRU(16, 256), lambda: torch.nn.GRU(16, 256)),
        (
            lambda: nn.TransformerBlock(512, 2, 1024),
            lambda: torch.nn.TransformerEncoderLayer(512, 2, 1024),
        ),
        (
            lambda: nn.MultiheadAttention(64, 2, kdim=32),
            lambda: torch.nn.MultiheadAttention(64, 2, kdim=32),
        ),
    ],
)
def test_weights_start_with_pytorchs_spread(tmp_path, ours, theirs):
    torch.manual_seed(0)
    save_file(theirs().state_dict(), tmp_path / "weights")
    nn.load_weights(wanted := ours(), tmp_path / "weights", layout="torch")
    spreads = [[np.std(x) for x in pb.leaves(layer).values()] for layer in (ours(), wanted)]
    np.testing.assert_allclose(*spreads, rtol=0.1)
