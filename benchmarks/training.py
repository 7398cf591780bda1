"""What the training loop costs: `python -m benchmarks.training`. It exits with 1 over a limit."""

import contextlib
import io
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import pullback as pb
from pullback import data, nn, optim, train


def small_learner(batches: int, **options) -> train.Learner:
    random = np.random.default_rng(0)
    samples = random.normal(size=(8 * batches, 16)).astype("f"), random.integers(0, 4, 8 * batches)
    model = nn.Sequential(nn.Linear(16, 16), nn.relu, nn.Linear(16, 16), nn.relu, nn.Linear(16, 4))
    loader = data.Loader(samples, batch_size=8, shuffle=True)
    return train.Learner(
        model, optim.Adam(), nn.cross_entropy, loader, metrics=[train.accuracy], **options
    )


def step_milliseconds(learner: train.Learner, steps: int = 100) -> float:
    """Train on within an epoch, and return the mean step."""
    moments = []

    class Clock(train.Callback):
        def after_batch(self, learner):
            moments.append(time.perf_counter())

    learner.callbacks.append(clock := Clock())
    learner.fit(steps=learner.step + steps)
    learner.callbacks.remove(clock)
    return float(np.diff(moments).mean()) * 1e3


def default_callbacks(turns: int = 150) -> tuple[float, float]:
    """A step with no callbacks, and what progress, log, curves and snapshots add to it.

    The two learners take short turns, because a machine's speed drifts by more than the difference.
    """
    with tempfile.TemporaryDirectory() as folder:
        pair = small_learner(20_000, progress=False), small_learner(20_000, run_dir=folder)
        bare, full = np.transpose([list(map(step_milliseconds, pair)) for _ in range(turns)])
    return float(np.median(bare)), float(np.median(full - bare))


def snapshot_stall() -> float:
    """The most that a snapshot of 100 MB delays one step, beyond the median step, in seconds."""
    ballast = pb.asarray(np.ones(25_000_000, np.float32))
    stalls = []
    for _ in range(5):
        moments: list[float] = []
        clock = train.when(train.Every(steps=1), lambda _, m=moments: m.append(time.perf_counter()))
        with tempfile.TemporaryDirectory() as folder:
            callbacks = [clock, train.Snapshots(train.At(steps=1000))]
            learner = small_learner(5000, run_dir=folder, callbacks=callbacks, progress=False)
            learner.objects["ballast"] = ballast
            learner.fit(epochs=1)
        gaps = np.diff(moments)
        stalls.append(gaps[999:].max() - np.median(gaps))
    return statistics.median(stalls)


def memory_growth() -> float:
    """How much the resident size grows from step 10,000 to step 100,000, in MB."""
    sizes = []

    def measure(_):
        status = Path("/proc/self/status").read_text().split()
        sizes.append(int(status[status.index("VmRSS:") + 1]) / 1000)

    with tempfile.TemporaryDirectory() as folder:
        callbacks = [train.when(train.Every(steps=10_000), measure)]
        small_learner(2000, run_dir=folder, callbacks=callbacks).fit(steps=100_000)
    return max(sizes) - sizes[0]


def main() -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        growth = memory_growth()  # First, or memory freed from the others could hide a leak.
        step, added = default_callbacks()
        figures = [
            ("Default callbacks, for each step", added, 0.1, "ms"),
            ("Stall for a 100 MB snapshot", snapshot_stall(), 0.1, "s"),
            ("Memory growth over 100,000 steps", growth, 20, "MB"),
        ]
    print(f"{'A step of a small MLP, loading included':40}{step:8.3f} ms")
    for name, value, limit, unit in figures:
        print(f"{name:40}{value:8.3f} {unit:3} (limit {limit})")
    sys.exit(any(value >= limit for _, value, limit, _ in figures))


if __name__ == "__main__":
    main()
