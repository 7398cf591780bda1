"""Functions of `(batch, length, 4)` floats that must work at sizes that they were not traced at."""

import functools
import math

import numpy as np

import pullback as pb
from pullback import linalg, nn


def written(x):
    x = x * 1
    x[:, 0, 1] = 2
    x[:, 1:, :2] += x[:, :-1, 2:]
    x[pb.arange(x.shape[0]), -1, 3] = 0.5
    x[x > 1] = 0
    return x


def tokens(x):
    return (abs(x[..., 0]) * 9).astype(pb.int64) % 4


def image(x):
    """Its height is the length, and its width one more."""
    wider = pb.concat([x, x[:, -1:]], axis=1)
    return x[:, :, None] * wider[:, None]


def ctc_targets(batch, length):
    return pb.full((batch, 1), 2), pb.full(batch, length), pb.full(batch, 1)


def merged(x, y):
    return pb.concat([x.reshape(-1), y.reshape(-1)])


TABLE = np.linspace(0, 1, 40 * 4, dtype=np.float32).reshape(40, 4)

FUNCTIONS = {
    "creation": lambda x: x + pb.ones(x.shape) * pb.full(x.shape[1:], 2.0) + pb.zeros_like(x),
    "arange": lambda x: x * pb.arange(x.shape[1])[:, None] + pb.arange(3, x.shape[1] + 3)[:, None],
    "arange by steps": lambda x: merged(x, pb.arange(x.shape[1], 0, -2) * 1.0),
    "linspace": lambda x: x * pb.linspace(0, 1, x.shape[1])[:, None],
    "eye": lambda x: pb.eye(x.shape[1]) @ x,
    "reshape": lambda x: x.reshape(-1, 2).reshape(x.shape[0], -1).flatten(),
    "axes": lambda x: pb.moveaxis(x[:, None], 0, 2).squeeze(0).mT,
    "shifted slices": lambda x: merged(x[:, 1:] * x[:, :-1], x[:, -1] + x[:, 0]),
    "strided slices": lambda x: merged(x[::-1, ::2], x[:, 1::3]),
    "clamped slices": lambda x: merged(x[:, :3], merged(x[:, -4:], x[:, 2:])),
    "halves": lambda x: merged(x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :] * 2),
    "position table": lambda x: x + pb.asarray(TABLE)[: x.shape[1]],
    "index arrays": lambda x: x[pb.arange(x.shape[0]), tokens(x)[:, 0] % x.shape[1]],
    "take_along_axis": lambda x: pb.take_along_axis(x, tokens(x)[..., None], axis=-1),
    "writes": written,
    "joins": lambda x: pb.stack([pb.concat([x, x * 2], axis=1)] * 2, axis=1),
    "pad": lambda x: pb.pad(x, [(0, 0), (1, -x.shape[1] % 4), (0, 0)]),
    "pad by copies": lambda x: pb.pad(pb.pad(x, 2, "edge"), [(0, 0), (2, 1), (0, 0)], "reflect"),
    "patterns": lambda x: pb.tile(pb.repeat(pb.flip(x, axis=1), 2, axis=1), (2, 1, 1)),
    "roll": lambda x: merged(pb.roll(x, 2, axis=1), pb.diff(x, axis=1)),
    "statistics": lambda x: x.mean() + x.var(1) + x.max(1) + x.sum((0, 1)) + x.prod(-1).min(),
    "order": lambda x: pb.sort(x, axis=1, descending=True).cumsum(1) + x.argmax(1)[:, None],
    "search": lambda x: x * pb.searchsorted(pb.sort(x[0, :, 0]), x),
    "product": lambda x: x.prod(1),
    "triangles": lambda x: pb.tril(x @ x.mT) + pb.triu(x @ x.mT, k=1),
    "einsum": lambda x: pb.einsum("bti,bsi,bsj->btj", x / 9, x, x) + pb.einsum("btt->", x @ x.mT),
    "sizes as operands": lambda x: x / x.shape[1] + x.size - x * x.shape[1] ** -0.5,
    "sizes as tensors": lambda x: (
        x.sum() * pb.asarray(x.shape) * math.ceil(x.shape[1] / 3) + round(x.shape[1] / 2)
    ),
    "comparison": lambda x: x * (pb.arange(x.shape[1], dtype=pb.int32) < x.shape[0])[:, None],
    "softmax": lambda x: nn.softmax(x, axis=1) + nn.log_softmax(x, axis=0),
    "norm": lambda x: linalg.vector_norm(x, axis=1),
    "scan": lambda x: pb.scan(lambda h, row: (pb.tanh(h + row), h), x[:, 0], x.swapaxes(0, 1))[1],
    "cond": lambda x: pb.cond(x.sum() > 0, lambda: x / x.shape[1], lambda: x[:, ::-1]),
    "attention": lambda x: nn.attention(x, x, x, causal=True),
    "masked attention": lambda x: nn.attention(*[x[:, None]] * 3, (x[..., 0] > -1)[:, None, None]),
    "rotary": nn.rotary,
    "cross_entropy": lambda x: nn.cross_entropy(x, tokens(x), label_smoothing=0.1),
    "ctc_loss": lambda x: nn.ctc_loss(x, *ctc_targets(*x.shape[:2])),
    "losses": lambda x: nn.mse_loss(x, x * x) + nn.kl_div(x, x * x, reduction="batchmean"),
}

# Each makes a layer, and says how it is called.
LAYERS = {
    "Linear": (lambda: nn.Linear(4, 3), None),
    "Embedding": (lambda: nn.Embedding(4, 4, 0), lambda f, x: f(tokens(x)) * x),
    "LayerNorm": (lambda: nn.Sequential(nn.LayerNorm(4), nn.RMSNorm(4), nn.GroupNorm(2, 4)), None),
    "BatchNorm": (lambda: nn.BatchNorm(4, track_running_stats=False), lambda f, x: f(image(x))),
    "Flatten": (lambda: nn.Sequential(nn.Reshape(-1, 2), nn.Flatten()), None),
    "TransformerBlock": (
        lambda: nn.TransformerBlock(4, 2, 8, 0.0, rotary=nn.rotary, num_kv_heads=1),
        lambda f, x: f(x, causal=True),
    ),
    "cross attention": (lambda: nn.MultiheadAttention(4, 2), lambda f, x: f(x, x[:, ::2])),
    "Conv1d": (lambda: nn.Conv1d(4, 3, 3, stride=2, padding=1), None),
    "Conv1d, same": (lambda: nn.Conv1d(4, 3, 4, stride=3, padding="same"), None),
    "Conv1d, sparse": (lambda: nn.Conv1d(4, 3, 2, stride=4, padding="same"), None),
    "Conv1d, replicate": (lambda: nn.Conv1d(4, 3, 3, 2, "same", padding_mode="replicate"), None),
    "Conv2d": (lambda: nn.Conv2d(4, 2, 3, 2, "same", groups=2), lambda f, x: f(image(x))),
    "ConvTranspose1d": (lambda: nn.ConvTranspose1d(4, 3, 3, 2, 1, 1), None),
    "MaxPool1d": (lambda: nn.MaxPool1d(3, 2, 1, ceil_mode=True), None),
    "MaxPool2d": (lambda: nn.MaxPool2d(3, 2, "same"), lambda f, x: f(image(x))),
    "AvgPool1d": (lambda: nn.AvgPool1d(3, 2, 1), None),
    "AvgPool2d": (lambda: nn.AvgPool2d(2, 2, 1, True, False), lambda f, x: f(image(x))),
    "AdaptiveAvgPool2d": (lambda: nn.AdaptiveAvgPool2d((3, 1)), lambda f, x: f(image(x))),
    "AdaptiveMaxPool1d": (lambda: nn.AdaptiveMaxPool1d(2), None),
    "GlobalAvgPool": (nn.GlobalAvgPool, None),
    "Upsample": (lambda: nn.Upsample(scale_factor=2), None),
    "Upsample to a size": (lambda: nn.Upsample(6), None),
    "Upsample, linear": (lambda: nn.Upsample(scale_factor=1.5, mode="linear"), None),
    "Upsample, cubic": (lambda: nn.Upsample(5, mode="bicubic", align_corners=True), None),
    "LSTM": (lambda: nn.LSTM(4, 3, bidirectional=True), lambda f, x: f(x)[0]),
    "GRU": (lambda: nn.GRU(4, 3), lambda f, x: f(x, lengths=tokens(x)[:, 0] % x.shape[1] + 1)[0]),
}

RANDOM = {
    "random": lambda x: x * pb.random.normal(x.shape) + pb.random.integers(x.shape[1], shape=4),
    "permutation": lambda x: x[:, pb.random.permutation(x.shape[1])],
    "dropout": lambda x: nn.Dropout1d(0.3)(nn.Dropout(0.3)(nn.attention(x, x, x, dropout=0.2))),
}

NAMES = [*FUNCTIONS, *LAYERS]


def program(name):
    if name not in LAYERS:
        return (FUNCTIONS | RANDOM)[name]
    make, call = LAYERS[name]
    return functools.partial(call, make()) if call else make()


def with_gradient(function):
    return lambda x: (function(x), pb.gradient(lambda x: pb.sin(function(x)).sum(), x))


def sample(batch, length):
    return np.random.default_rng(length).normal(size=(batch, length, 4)).astype(np.float32)
