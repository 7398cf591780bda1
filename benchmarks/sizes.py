"""Sizes that vary, from an empty cache, against PyTorch eager: `python -m benchmarks.sizes`.

Each contestant has a process of its own. It prints a Markdown table.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

from benchmarks.contest import KEEP_MEMORY

WORDS, WIDTH, HEADS, CLASSES = 1000, 256, 4, 4
FEATURES = 32, 64, 64, 7
ROUNDS = 3
EARLIER = 10  # So many sizes come before those that are timed alone.


def lengths():
    return (np.random.default_rng(0).permutation(101)[:60] + 30).tolist()


def texts(size):
    random = np.random.default_rng(1)
    return [
        (random.integers(WORDS, size=(size, n)), random.integers(CLASSES, size=size))
        for n in lengths()
    ]


def graphs():
    """Each has 150 to 650 nodes, and two to six edges for each."""
    random = np.random.default_rng(2)
    for nodes in [5 * n for n in lengths()]:
        edges = random.integers(nodes, size=(2, random.integers(2 * nodes, 6 * nodes)))
        x = random.standard_normal((nodes, FEATURES[0]), np.float32)
        yield (x, *edges), random.integers(FEATURES[-1], size=nodes)


class Pullback:
    def __init__(self):
        import pullback as pb
        from pullback import nn, optim, train

        class Text(nn.Module):
            def __init__(self, blocks=4):
                self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(256, WIDTH)
                self.blocks = nn.Sequential(
                    *[nn.TransformerBlock(WIDTH, HEADS, 4 * WIDTH, 0.0) for _ in range(blocks)]
                )
                self.head = nn.Linear(WIDTH, CLASSES)

            def __call__(self, tokens):
                x = self.words(tokens) + self.places(pb.arange(tokens.shape[1]))
                return self.head(self.blocks(x).mean(axis=1))

        class Network(nn.Module):
            def __init__(self):
                self.layers = list(map(nn.Linear, FEATURES, FEATURES[1:]))

            def __call__(self, x, sources, targets):
                for number, layer in enumerate(self.layers):
                    x = layer(nn.relu(x) if number else x)
                    x = x + pb.segment_sum(x[sources], targets, x.shape[0])
                return x

        def fit(model, batches):
            moments = []

            class Clock(train.Callback):
                def after_batch(self, learner):
                    moments.append(time.perf_counter())

            batches = [(*x, y) if type(x) is tuple else (x, y) for x, y in batches]
            learner = train.Learner(
                model, optim.Adam(), nn.cross_entropy, batches, callbacks=[Clock()]
            )
            pb.barrier()
            moments.append(time.perf_counter())
            learner.fit(1)
            return np.diff(moments)

        def predictor(model):
            compiled = pb.compile(model.eval())
            return lambda x: np.asarray(compiled(x))

        self.Text, self.Network, self.fit, self.predictor = Text, Network, fit, predictor


class PyTorch:
    def __init__(self):
        import torch
        from torch import nn

        class Text(nn.Module):
            def __init__(self, blocks=4):
                super().__init__()
                self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(256, WIDTH)
                sizes = WIDTH, HEADS, 4 * WIDTH, 0.0
                self.blocks = nn.Sequential(
                    *[nn.TransformerEncoderLayer(*sizes, batch_first=True) for _ in range(blocks)]
                )
                self.head = nn.Linear(WIDTH, CLASSES)

            def forward(self, tokens):
                x = self.words(tokens) + self.places(torch.arange(tokens.shape[1]))
                return self.head(self.blocks(x).mean(1))

        class Network(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList(map(nn.Linear, FEATURES, FEATURES[1:]))

            def forward(self, x, sources, targets):
                for number, layer in enumerate(self.layers):
                    x = layer(x.relu() if number else x)
                    x = x.index_add(0, targets, x.index_select(0, sources))
                return x

        def fit(model, batches):
            optimizer = torch.optim.Adam(model.parameters(), fused=True)
            moments = [time.perf_counter()]
            for x, y in batches:
                inputs = map(torch.from_numpy, x if type(x) is tuple else [x])
                nn.functional.cross_entropy(model(*inputs), torch.from_numpy(y)).backward()
                optimizer.step()
                optimizer.zero_grad()
                moments.append(time.perf_counter())
            return np.diff(moments)

        def predictor(model):
            return torch.inference_mode()(lambda x, model=model.eval(): model(torch.from_numpy(x)))  # noqa: B008

        self.Text, self.Network, self.fit, self.predictor = Text, Network, fit, predictor


def epoch(framework):
    return framework.fit(framework.Text(), texts(16)).sum()


def inference(framework):
    predict, moments = framework.predictor(framework.Text()), []
    for tokens, _ in texts(1):
        predict(tokens)
        moments.append(time.perf_counter())
    return np.diff(moments)[EARLIER - 1 :].mean()


def graph_network(framework):
    return framework.fit(framework.Network(), list(graphs()))[EARLIER:].mean()


def deep(framework):
    return framework.fit(framework.Text(30), [(np.ones((2, 32), int), np.ones(2, int))])[0]


ROWS = {
    "A first epoch of 60 batches of 16, each of another length from 30 to 130": (epoch, 0.8),
    "Inference on one text of a new length, after ten others": (inference, 0.33),
    "A small graph network's step at a new size, after ten others": (graph_network, 0.25),
}


def apart(part, framework, cache):
    environment = (
        os.environ | {"PULLBACK_CACHE_DIR": cache} | (KEEP_MEMORY if framework is PyTorch else {})
    )
    command = [sys.executable, "-m", "benchmarks.sizes", part.__name__, framework.__name__]
    return json.loads(
        subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    )


def one_round(part, frameworks):
    with tempfile.TemporaryDirectory() as cache:
        return [apart(part, each, cache) for each in frameworks]


def main():
    print(
        "| What | Pullback, ms | PyTorch, ms | Speed | Range | Target |\n|---|---|---|---|---|---|"
    )
    for title, (part, target) in ROWS.items():
        rounds = 1000 * np.array([one_round(part, (Pullback, PyTorch)) for _ in range(ROUNDS)])
        (ours, theirs), ratios = np.median(rounds, axis=0), rounds[:, 1] / rounds[:, 0]
        speed = f"{np.median(ratios):.2f} | {ratios.min():.2f} to {ratios.max():.2f}"
        print(f"| {title} | {ours:.1f} | {theirs:.1f} | {speed} | {target} |", flush=True)
    first, *later = one_round(deep, [Pullback] * (1 + ROUNDS))
    print(f"\nThe first step of 30 blocks: {first:.2f} s, then {np.median(later):.2f} s in others.")


if __name__ == "__main__":
    if sys.argv[1:]:
        with contextlib.redirect_stdout(sys.stderr):
            seconds = globals()[sys.argv[1]](globals()[sys.argv[2]]())
        print(float(seconds))
    else:
        main()
