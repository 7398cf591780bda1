"""Mixed precision beside PyTorch's autocast: `python -m benchmarks.precision`."""

import statistics

from benchmarks import contest, with_pullback
from benchmarks.compare import header, row
from benchmarks.workloads import STANDARD

ROUNDS = 3


def one_round(workload, weights):
    plain = contest.run("pullback", workload)
    ours = contest.run("pullback", workload, precision="bfloat16")
    theirs = contest.run("pytorch", workload, contest.KEEP_MEMORY, weights=weights, bfloat16=True)
    contest.require_same_losses(ours, theirs, tolerance=2e-2)
    return plain.seconds, ours.seconds, theirs.seconds


def main():
    header("Workload", "float32, ms", "bfloat16, ms", "Autocast, ms", "Times as fast as autocast")
    for name, workload in STANDARD.items():
        weights = with_pullback.initial_weights(workload)
        rounds = [one_round(workload, weights) for _ in range(ROUNDS)]
        times = (1e3 * statistics.median(each) for each in zip(*rounds, strict=True))
        ratio = statistics.median(theirs / ours for _, ours, theirs in rounds)
        row(f"`{name}`", *(f"{each:.2f}" for each in (*times, ratio)))


if __name__ == "__main__":
    main()
