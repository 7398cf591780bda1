"""Time single layers beside PyTorch eager: `python -m benchmarks.layers [part of a name ...]`.

Each figure is for a layer's value and all of its gradients, at a size that people use. The two
frameworks take turns in one process, from equal weights, after a check that their results agree.
PyTorch has channels-last images, and an allocator that keeps its memory.
"""

import argparse
import functools
import os
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch.nn import functional

import pullback as pb
from benchmarks.compare import header, row
from benchmarks.contest import KEEP_MEMORY
from pullback import linalg, nn

ROUNDS, SECONDS_A_TURN = 5, 0.1
# Long enough for the other framework's workers to stop spinning.
PAUSE = 0.05


def normal(*shape, dtype=np.float32):
    return lambda random: random.standard_normal(shape, dtype)


def positive(*shape, dtype=np.float32):
    return lambda random: random.random(shape, dtype) * 3 + 0.1


def distinct(*shape):
    """Frameworks may differ on which of two equal elements gets the gradient."""
    return lambda random: random.permutation(np.prod(shape)).astype(np.float32).reshape(shape)


def definite(*shape, dtype=np.float32):
    def make(random):
        a = random.standard_normal(shape, dtype)
        return a @ a.mT / shape[-1] + np.eye(shape[-1], dtype=dtype)

    return make


def function(ours, theirs, *makers):
    """A case is a function that gives `(ours, theirs, pairs of results to compare)`."""

    def case(random):
        arrays = [make(random) for make in makers]
        tensors = [torch.from_numpy(x).requires_grad_() for x in arrays]
        calls = contestants(ours, list(map(pb.asarray, arrays)), theirs, tensors, tensors, random)
        return *calls, zip(*(call() for call in calls), strict=True)

    return case


def module(name, shape, *arguments, is_image=True, **options):
    def case(random):
        ours = getattr(nn, name.replace("Norm2d", "Norm"))(*arguments, **options)
        theirs = getattr(torch.nn, name)(*arguments, **options)
        if is_image and len(shape) > 3:
            last = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
            theirs = theirs.to(memory_format=last)

        def through(x):
            return theirs(x.movedim(-1, 1)).movedim(1, -1) if is_image else theirs(x)

        x = (distinct if "MaxPool" in name else normal)(*shape)(random)
        tensor, weights = torch.from_numpy(x).requires_grad_(), dict(theirs.named_parameters())
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "weights.safetensors")
            state = {name: x.contiguous() for name, x in theirs.state_dict().items()}
            safetensors.torch.save_file(state, path)
            nn.load_weights(ours, path, layout="torch")
            calls = contestants(
                lambda x, model: model(x), [pb.asarray(x), ours],
                through, [tensor], [tensor, *weights.values()], random,
            )  # fmt: skip
            (*found, grads), expected = (call() for call in calls)
            nn.save_weights(pb.map_leaves(lambda _, x: x, ours, grads), path, layout="torch")
            stored = safetensors.torch.load_file(path)
        return *calls, zip([*found, *map(stored.get, weights)], expected, strict=True)

    return case


def contestants(ours, our_inputs, theirs, their_inputs, differentiated, random):
    """Return a function for each framework, which gives the value and then the gradients."""
    like = theirs(*their_inputs).detach().numpy()
    seed = random.standard_normal(like.shape, like.dtype)
    our_seed, their_seed = pb.asarray(seed), torch.from_numpy(seed)

    @pb.compile
    def compiled(inputs, seed):
        value, pullback = pb.value_with_pullback(lambda inputs: ours(*inputs), inputs)
        return value, *pullback(seed)

    def eager():
        value = theirs(*their_inputs)
        return value.detach(), *torch.autograd.grad(value, differentiated, their_seed)

    return lambda: compiled(our_inputs, our_seed), eager


def same(name, *makers):
    return function(getattr(pb, name), getattr(torch, name), *makers)


def attention(*shape):
    theirs = functools.partial(functional.scaled_dot_product_attention, is_causal=True)
    return function(functools.partial(nn.attention, causal=True), theirs, *[normal(*shape)] * 3)


def linear(rows, inputs, outputs):
    return module("Linear", (rows, inputs), inputs, outputs, is_image=False)


def convolution(shape, outputs, kernel, **options):
    name = f"Conv{len(shape) - 2}d"
    return module(name, shape, shape[-1], outputs, kernel, padding=kernel // 2, **options)


TOKENS, WORDS = np.random.default_rng(0).integers(0, 32_000, (2, 4096))
LAYERS = {
    "linear": linear(1024, 768, 3072),
    "linear, few rows": linear(8, 4096, 4096),
    "linear, vocabulary": linear(256, 512, 32_000),
    "matmul, batched": same("matmul", normal(96, 128, 64), normal(96, 64, 128)),
    "matmul, float64": same("matmul", *[normal(768, 768, dtype=np.float64)] * 2),
    "attention, 256 tokens": attention(8, 12, 256, 64),
    "attention, 2048 tokens": attention(1, 8, 2048, 64),
    "conv 3x3": convolution((16, 56, 56, 64), 64, 3),
    "conv 3x3, stride 2": convolution((16, 56, 56, 64), 128, 3, stride=2),
    "conv 1x1": convolution((16, 28, 28, 128), 512, 1),
    "conv 7x7 stem": convolution((8, 224, 224, 3), 64, 7, stride=2),
    "conv 3x3 stem": convolution((16, 128, 128, 3), 32, 3),
    "conv depthwise 3x3": convolution((16, 56, 56, 144), 144, 3, groups=144),
    "conv depthwise, stride 2": convolution((16, 112, 112, 96), 96, 3, groups=96, stride=2),
    "conv depthwise 7x7": convolution((16, 28, 28, 192), 192, 7, groups=192),
    "conv grouped": convolution((16, 28, 28, 256), 256, 3, groups=32),
    "conv 1-D": convolution((16, 1000, 128), 128, 5),
    "conv 3-D": convolution((2, 16, 32, 32, 32), 32, 3),
    "conv transposed": module("ConvTranspose2d", (16, 16, 16, 256), 256, 128, 4, 2, 1),
    "max pool 2x2": module("MaxPool2d", (16, 112, 112, 64), 2),
    "max pool, overlapping": module("MaxPool2d", (16, 112, 112, 64), 3, 2, 1),
    "average pool, overlapping": module("AvgPool2d", (16, 35, 35, 256), 3, 1, 1),
    "upsample, nearest": module("Upsample", (8, 64, 64, 64), scale_factor=2),
    "upsample, bilinear": module("Upsample", (8, 64, 64, 64), scale_factor=2, mode="bilinear"),
    "batch norm": module("BatchNorm2d", (16, 56, 56, 128), 128),
    "group norm": module("GroupNorm", (8, 64, 64, 128), 32, 128),
    "layer norm": module("LayerNorm", (4096, 768), 768, is_image=False),
    "gelu": function(nn.gelu, functional.gelu, normal(1024, 3072)),
    "softmax": function(nn.softmax, lambda x: x.softmax(-1), normal(4096, 1024)),
    "cross-entropy": function(
        lambda x: nn.cross_entropy(x, WORDS[:256]),
        lambda x: functional.cross_entropy(x, torch.from_numpy(WORDS[:256])),
        normal(256, 32_000),
    ),
    "embedding": function(
        lambda table: table[TOKENS],
        lambda table: functional.embedding(torch.from_numpy(TOKENS), table),
        normal(32_000, 256),
    ),
    # The `view` makes PyTorch transpose the gradient in memory too.
    "transpose": function(
        lambda x: x.mT, lambda x: x.view(-1).view_as(x).mT.contiguous(), normal(2048, 4096)
    ),
    "power": same("pow", positive(1024, 1024), normal(1024, 1024)),
    "atan2": same("atan2", *[normal(1024, 1024)] * 2),
    "sinh": same("sinh", normal(1024, 1024)),
    "exp, float64": same("exp", normal(1024, 1024, dtype=np.float64)),
    "log, float64": same("log", positive(1024, 1024, dtype=np.float64)),
    "tanh, float64": same("tanh", normal(1024, 1024, dtype=np.float64)),
    "sin, float64": same("sin", normal(1024, 1024, dtype=np.float64)),
    "cumulative sum": function(
        lambda x: pb.cumulative_sum(x, axis=-1), lambda x: x.cumsum(-1), normal(1024, 2048)
    ),
    "sort": function(pb.sort, lambda x: x.sort().values, distinct(256, 2048)),
    "top_k, vocabulary": function(
        lambda x: pb.top_k(x, 50).values, lambda x: x.topk(50).values, distinct(64, 50_257)
    ),
    "top_k, experts": function(
        lambda x: pb.top_k(x, 2).values, lambda x: x.topk(2).values, distinct(8192, 64)
    ),
    "solve, many small": function(
        linalg.solve, torch.linalg.solve, definite(4096, 8, 8), normal(4096, 8, 2)
    ),
    "solve, large": function(
        linalg.solve, torch.linalg.solve, definite(1024, 1024), normal(1024, 64)
    ),
    "cholesky, many small": function(
        linalg.cholesky, torch.linalg.cholesky, definite(1024, 16, 16)
    ),
    "cholesky, large": function(linalg.cholesky, torch.linalg.cholesky, definite(1024, 1024)),
}


def require_agreement(name, pairs):
    for ours, theirs in pairs:
        theirs = theirs.numpy()
        tolerance = (1e-3 if theirs.dtype == np.float32 else 1e-11) * abs(theirs).max()
        np.testing.assert_allclose(np.asarray(ours), theirs, 0, tolerance, err_msg=name)


def seconds(call, clock):
    """Return the median call of one turn."""
    time.sleep(PAUSE)
    times = [clock()]
    while times[-1] - times[0] < SECONDS_A_TURN:
        call()
        times.append(clock())
    return np.median(np.diff(times))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--one-thread", action="store_true", help="and compare processor time")
    parser.add_argument("--profile", action="store_true", help="also print Pullback's kernels")
    options = parser.parse_args()
    for part in options.names:
        if not any(part in name for name in LAYERS):
            parser.error(f"no layer has {part!r} in its name. They are: {'; '.join(LAYERS)}")
    warnings.filterwarnings("ignore", "This line has compiled")  # Once for each layer.
    clock, ratios = time.process_time if options.one_thread else time.perf_counter, []
    if options.one_thread:
        os.environ["PULLBACK_THREADS"] = "1"
        torch.set_num_threads(1)
    header("Layer", "Pullback, ms", "PyTorch, ms", "Times as fast")
    for name in [name for name in LAYERS if any(part in name for part in options.names)]:
        torch.manual_seed(0)
        *calls, pairs = LAYERS[name](np.random.default_rng(0))
        require_agreement(name, pairs)
        rounds = [[seconds(call, clock) for call in calls] for _ in range(options.rounds)]
        times = (1e3 * statistics.median(each) for each in zip(*rounds, strict=True))
        ratios.append(statistics.median(theirs / ours for ours, theirs in rounds))
        row(name, *(f"{each:.2f}" for each in (*times, ratios[-1])))
        if options.profile:
            with pb.profile() as profile:
                calls[0]()
            print(profile.table("kernel"))
    row("**geometric mean**", "", "", f"**{statistics.geometric_mean(ratios):.2f}**")


if __name__ == "__main__":
    if not KEEP_MEMORY.items() <= os.environ.items():  # The allocator reads these as it starts.
        os.execve(sys.executable, sys.orig_argv, os.environ | KEEP_MEMORY)
    main()
