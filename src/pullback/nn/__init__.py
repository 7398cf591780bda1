"""Modules, layers, activations and losses.

Layers take PyTorch's arguments in the same order, and initialise their weights from the same
distributions. Channels are last, and the batch axis is required. A size is one integer, or one for
each spatial axis. There is no `inplace`, no `return_indices`, no `output_size` in the call of a
transposed convolution, no negative padding, no `proj_size`, and no running statistics in
`InstanceNorm`. `batch_first` is always true. Norms of float16 or bfloat16 compute in float32 and
return the input's dtype.

`padding` may be "valid" or "same" at any stride, in pooling too. "same" turns a length `n` into
`ceil(n / stride)`, and puts an odd element of padding at the end.

**Lazy layers.** An input size of None is taken from the first input or from loaded weights, and
gives the same weights as the explicit size would. Before that, the layer can be copied, frozen and
saved, but its parameters cannot be tied.

**Initialisers** take a shape `(*kernel, in, out)`. `fan_in` is `in` times the size of the kernel,
and `fan_out` is `out` times that size. `Linear` and the plain, transposed and depthwise
convolutions accept any function of a shape as `weight_init` and `bias_init`. To initialise an
existing tensor, write `layer.weight[...] = nn.orthogonal(layer.weight.shape)`.

**Losses** return the mean of their terms. `reduction="sum"` adds them up, and "none" returns them
all. Unlike in PyTorch, integer and boolean targets are converted, the loss of 16-bit predictions is
float32, and predictions of shape `(n, 1)` with targets of shape `(n,)` are an error.
"""

import typing as _typing

from pullback._base import habits as _habits
from pullback._tensor.elementwise import tanh
from pullback.nn._activations import (
    elu,
    gelu,
    glu,
    hardsigmoid,
    hardswish,
    leaky_relu,
    log_sigmoid,
    log_softmax,
    logsumexp,
    mish,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    softmax,
    softplus,
)
from pullback.nn._adaptive_pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AdaptiveMaxPool3d,
    GlobalAvgPool,
    GlobalMaxPool,
)
from pullback.nn._attention import attention
from pullback.nn._buffer import Buffer
from pullback.nn._cache import KeyValueCache
from pullback.nn._cells import GRUCell, LSTMCell, RNNCell
from pullback.nn._containers import Identity, Sequential
from pullback.nn._convolution import Conv1d, Conv2d, Conv3d
from pullback.nn._ctc import ctc_loss
from pullback.nn._dropout import (
    AlphaDropout,
    Dropout,
    Dropout1d,
    Dropout2d,
    Dropout3d,
    DropPath,
    GaussianNoise,
)
from pullback.nn._embedding import Embedding
from pullback.nn._grid_sampling import grid_sample
from pullback.nn._initialisers import (
    glorot_normal,
    glorot_uniform,
    he_normal,
    he_uniform,
    lecun_normal,
    lecun_uniform,
    orthogonal,
    truncated_normal,
)
from pullback.nn._linear import Linear
from pullback.nn._lora import adapters, add_lora, merge_lora
from pullback.nn._losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    hinge_loss,
    huber_loss,
    kl_div,
    l1_loss,
    log_cosh_loss,
    mse_loss,
    poisson_nll_loss,
)
from pullback.nn._module import Module
from pullback.nn._multihead import MultiheadAttention
from pullback.nn._normalization import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from pullback.nn._padding import Pad
from pullback.nn._pixel_shuffle import PixelShuffle
from pullback.nn._pooling import AvgPool1d, AvgPool2d, AvgPool3d, MaxPool1d, MaxPool2d, MaxPool3d
from pullback.nn._prelu import PReLU
from pullback.nn._recording import record
from pullback.nn._recurrent import GRU, LSTM, RNN, Recurrent
from pullback.nn._reshaping import EnsureShape, Flatten, Reshape, ensure_shape
from pullback.nn._rotary import rotary
from pullback.nn._separable_convolution import (
    DepthwiseConv1d,
    DepthwiseConv2d,
    DepthwiseConv3d,
    SeparableConv1d,
    SeparableConv2d,
    SeparableConv3d,
)
from pullback.nn._similarity import cosine_similarity, normalize
from pullback.nn._spectral_norm import SpectralNorm
from pullback.nn._summary import summary
from pullback.nn._transformer import TransformerBlock
from pullback.nn._transposed_convolution import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from pullback.nn._upsampling import Upsample
from pullback.nn._weights import load_weights, save_weights

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AlphaDropout",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BatchNorm",
    "Buffer",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "DepthwiseConv1d",
    "DepthwiseConv2d",
    "DepthwiseConv3d",
    "DropPath",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "Embedding",
    "EnsureShape",
    "Flatten",
    "GRUCell",
    "GaussianNoise",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GroupNorm",
    "Identity",
    "InstanceNorm",
    "KeyValueCache",
    "LSTMCell",
    "LayerNorm",
    "Linear",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Module",
    "MultiheadAttention",
    "PReLU",
    "Pad",
    "PixelShuffle",
    "RMSNorm",
    "RNNCell",
    "Recurrent",
    "Reshape",
    "SeparableConv1d",
    "SeparableConv2d",
    "SeparableConv3d",
    "Sequential",
    "SpectralNorm",
    "TransformerBlock",
    "Upsample",
    "adapters",
    "add_lora",
    "attention",
    "binary_cross_entropy_with_logits",
    "cosine_similarity",
    "cross_entropy",
    "ctc_loss",
    "elu",
    "ensure_shape",
    "gelu",
    "glorot_normal",
    "glorot_uniform",
    "glu",
    "grid_sample",
    "hardsigmoid",
    "hardswish",
    "he_normal",
    "he_uniform",
    "hinge_loss",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "leaky_relu",
    "lecun_normal",
    "lecun_uniform",
    "load_weights",
    "log_cosh_loss",
    "log_sigmoid",
    "log_softmax",
    "logsumexp",
    "merge_lora",
    "mish",
    "mse_loss",
    "normalize",
    "orthogonal",
    "poisson_nll_loss",
    "record",
    "relu",
    "relu6",
    "rotary",
    "save_weights",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "summary",
    "tanh",
    "truncated_normal",
]

if not _typing.TYPE_CHECKING:  # A type checker would take any misspelt name as defined.
    __getattr__ = _habits.module_getattr(__name__, __all__)
