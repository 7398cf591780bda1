"""Two ranks of one thread against one such rank: `python -m benchmarks.ranks [workload]`.

Both train on the same batches, so each of the two ranks has half of every batch.
"""

import os
import statistics
import subprocess
import sys

import numpy as np

from benchmarks.workloads import WORKLOADS

TARGET, ROUNDS = 1.6, 7


def step_seconds(ranks, name):
    launch = [sys.executable, "-m", "pullback", "launch", "-n", str(ranks)]
    variables = os.environ | {"PULLBACK_THREADS": "1"}
    command = [*launch, "-m", "benchmarks.ranks", "--as-rank", name]
    return float(subprocess.check_output(command, env=variables))


def as_rank(name):
    from benchmarks.with_pullback import train_for
    from pullback import distributed

    workload = WORKLOADS[name]
    times, _ = train_for(workload, workload.steps, progress=False)
    if distributed.rank() == 0:
        print(np.median(np.diff(times)[workload.warm_up_steps :]))


def main(name="resnet"):
    rounds = [[step_seconds(ranks, name) for ranks in (1, 2)] for _ in range(ROUNDS)]
    one, two = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name}: a step takes {1000 * one:.1f} ms on one rank, and {1000 * two:.1f} ms on two.")
    print(f"Two ranks are {one / two:.2f} times as fast. The target on resnet is {TARGET}.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--as-rank"]:
        as_rank(sys.argv[2])
    else:
        main(*sys.argv[1:])
