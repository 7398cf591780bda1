"""What capture costs: `python -m benchmarks.capture [name ...]`. It prints a Markdown table.

Each figure comes from a process of its own. Ratios are medians of alternating rounds.
"""

import argparse
import concurrent.futures
import contextlib
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from unittest import mock

import numpy as np

import pullback as pb
from benchmarks import contest, with_pullback
from benchmarks.workloads import WORKLOADS, mlp
from pullback import data, nn, optim, train
from pullback._backends.cpu.threads import Team

ROUNDS = 5


def apart(function, *arguments):
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, mp_context=context) as pool:
        return pool.submit(function, *arguments).result()


def median_seconds(function, calls):
    times = [time.perf_counter()]
    for _ in range(calls):
        function()
        times.append(time.perf_counter())
    return float(np.median(np.diff(times)))


def step_seconds(model, workload, steps, callbacks=(), **options):
    times = []

    class Clock(train.Callback):
        def after_batch(self, learner):
            times.append(time.perf_counter())

    loader = data.Loader(workload.data(steps), batch_size=workload.batch_shape[0])
    callbacks = [*callbacks, Clock()]
    with contextlib.redirect_stdout(sys.stderr):  # The progress display is part of the cost.
        train.Learner(
            model, optim.Adam(), nn.cross_entropy, loader, None, (), callbacks, **options
        ).fit(1)
    return float(np.median(np.diff(times)[len(times) // 10 :]))


def python_in_a_step(layers):
    """The whole step, with its loader and callbacks, less the time in native code."""
    workload, run, times = mlp(2, (4,) * layers + (10,), 0), Team.run, []

    def timed(*arguments):
        start = time.perf_counter()
        run(*arguments)
        times.append(time.perf_counter() - start)

    seconds = step_seconds(with_pullback.build(workload), workload, 10_000)
    with mock.patch.object(Team, "run", timed):
        step_seconds(with_pullback.build(workload), workload, 1000)
    # A step calls it before its commit point and after.
    return 1e3 * (seconds - np.median(np.reshape(times[-1000:], (-1, 2)).sum(1)))


def scale_loss(event, learner):
    if event == "after_loss":
        learner.loss = learner.loss * 0.5


def mlp_with_a_callback():
    workload = WORKLOADS["mlp"]
    return step_seconds(with_pullback.build(workload), workload, 1000, [scale_loss])


class Counting(nn.Module):
    def __init__(self, widths):
        self.layers = [nn.Linear(*pair) for pair in itertools.pairwise(widths)]
        self.calls = 0

    def __call__(self, x):
        self.calls += 1
        for layer in self.layers[:-1]:
            x = nn.relu(layer(x))
        return self.layers[-1](x) * float(os.environ.get("SCALE", "1"))


NARROW = mlp(64, (64,) * 8 + (10,), steps=1500)


def counting_model():
    return step_seconds(Counting(NARROW.sizes["widths"]), NARROW, NARROW.timed_steps)


def against(ours, workload, peers):
    weights, ratios = with_pullback.initial_weights(workload), []
    for _ in range(ROUNDS):
        theirs = [
            contest.run(framework, workload, contest.KEEP_MEMORY, weights=weights).seconds
            for framework in peers
        ]
        ratios.append(min(theirs) / apart(ours))
    return statistics.median(ratios)


def followed_op():
    """The slope between two lengths, with all that a call does for an op, running it included."""

    def timer(pairs):
        calls, x, y = [], pb.asarray(np.ones(4, "f")), pb.asarray(np.full(4, 0.5, "f"))

        @pb.compile
        def function(x):
            calls.append(None)
            for _ in range(pairs):
                x = pb.tanh(x * y)
            return x

        return lambda: median_seconds(lambda: function(x), 20)

    long, short = timer(150), timer(50)  # They take turns, since the machine's speed drifts.
    return 1e6 * statistics.median(long() - short() for _ in range(100)) / 200


def peak_memory(has_folder):
    """Over the 16 bytes of each parameter, with its gradient and Adam's state."""
    workload = mlp(32, (2048,) * 25, 0)
    with tempfile.TemporaryDirectory() as folder:
        model = with_pullback.build(workload)
        snapshots = [train.Snapshots(train.Every(steps=4))] * has_folder
        step_seconds(model, workload, 12, snapshots, run_dir=folder if has_folder else None)
    return contest.peak_bytes() / (16 * sum(x.size for x in pb.leaves(model).values()))


def row_write():
    buffer, row, rows = pb.zeros((10**6, 16)), pb.asarray(np.ones(16, "f")), itertools.count()
    pb.barrier()

    def write():
        buffer[next(rows)] = row
        pb.barrier()

    before = pb.counters().compilations
    seconds = median_seconds(write, 1000)
    assert pb.counters().compilations == before and float(buffer.sum()) == 16_000
    return 1e3 * seconds


class UNet(nn.Module):
    def __init__(self):
        self.convolutions = [nn.Conv2d(*pair, 3, padding=1) for pair in UNET]

    def __call__(self, x):
        first, down, middle, up, last = self.convolutions
        skip = nn.silu(first(x))
        low = nn.silu(middle(nn.silu(down(nn.MaxPool2d(2)(skip)))))
        return last(nn.silu(up(pb.concat([nn.Upsample(scale_factor=2)(low), skip], axis=-1))))


UNET = (1, 16), (16, 32), (32, 32), (48, 16), (16, 1)


def sample(model, x, read):
    for turn in range(50):
        x = x - model(x) / (turn + 2)
    return read(x)


def sampling():
    """Fifty turns of a small U-Net with no `pb.compile`, against PyTorch eager."""
    import torch
    from torch.nn import functional

    layers = [torch.nn.Conv2d(*pair, 3, padding=1) for pair in UNET]

    @torch.no_grad()
    def theirs(x):
        first, down, middle, up, last = layers
        skip = functional.silu(first(x))
        low = functional.silu(middle(functional.silu(down(functional.max_pool2d(skip, 2)))))
        joined = torch.cat([functional.interpolate(low, scale_factor=2), skip], 1)
        return last(functional.silu(up(joined)))

    model, x = UNet(), np.ones((4, 28, 28, 1), "f")
    ours = median_seconds(lambda: sample(model, pb.asarray(x), np.asarray), 9)
    x = torch.from_numpy(x).permute(0, 3, 1, 2)
    return median_seconds(lambda: sample(theirs, x, np.asarray), 9) / ours


FIGURES = {
    "3": ("Python in a replayed `Learner` step of 3 layers, in ms", apart, python_in_a_step, 3),
    "30": ("The same with 30 layers", apart, python_in_a_step, 30),
    "callback": (
        "`mlp` with a function callback that edits the loss, against the fastest peer",
        *(against, mlp_with_a_callback, WORKLOADS["mlp"], ["pytorch", "jax"]),
    ),
    "counting": (
        "8 layers of width 64 that count their calls and read `os.environ`, against PyTorch eager",
        *(against, counting_model, NARROW, ["pytorch"]),
    ),
    "op": ("A followed op, in microseconds", apart, followed_op),
    "memory": ("Peak memory with 100 million parameters and Adam", apart, peak_memory, False),
    "snapshots": ("The same with a `run_dir`", apart, peak_memory, True),
    "row": ("`buffer[i] = row` on a million rows, in ms", apart, row_write),
    "sampling": ("Sampling from a small U-Net, uncompiled, against PyTorch eager", apart, sampling),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=FIGURES, help=", ".join(FIGURES))
    print("| What | Figure |\n|---|---|")
    for name in parser.parse_args().names:
        title, measure, *arguments = FIGURES[name]
        print(f"| {title} | {measure(*arguments):.3g} |", flush=True)


if __name__ == "__main__":
    main()
