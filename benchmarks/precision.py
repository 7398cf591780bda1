"""Mixed precision beside PyTorch's autocast: `python -m benchmarks.precision [workload ...]`."""

import argparse
import math
import statistics
import subprocess

from benchmarks import contest, with_pullback
from benchmarks.compare import header, named, row
from benchmarks.workloads import WORKLOADS


def one_round(workload, weights, autocast_steps):
    plain = contest.run("pullback", workload)
    ours = contest.run("pullback", workload, precision="bfloat16")
    if autocast_steps == 0:
        return plain.seconds, ours.seconds, math.nan
    if autocast_steps:
        workload = workload._replace(timed_steps=autocast_steps, warm_up_steps=1)
    try:
        theirs = contest.run(
            "pytorch", workload, contest.KEEP_MEMORY, weights=weights, bfloat16=True
        )
    except subprocess.CalledProcessError:  # Its LSTM fails on AVX2, and has said why.
        return plain.seconds, ours.seconds, math.nan
    contest.require_same_losses(ours, theirs, tolerance=2e-2)
    return plain.seconds, ours.seconds, theirs.seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["standard", "real"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--autocast-steps",
        type=int,
        help="time only so many, or none: without instructions for bfloat16 they are very slow",
    )
    arguments = parser.parse_args()
    names = named(parser, arguments.workloads)
    header("Workload", "float32, ms", "bfloat16, ms", "Autocast, ms", "Times as fast as autocast")
    for name in names:
        given = WORKLOADS[name], with_pullback.initial_weights(WORKLOADS[name])
        rounds = [one_round(*given, arguments.autocast_steps) for _ in range(arguments.rounds)]
        times = (1e3 * statistics.median(each) for each in zip(*rounds, strict=True))
        ratio = statistics.median(theirs / ours for _, ours, theirs in rounds)
        row(f"`{name}`", *(f"{each:.2f}" for each in (*times, ratio)))


if __name__ == "__main__":
    main()
