"""Time a training step beside PyTorch and JAX: `python -m benchmarks.compare [workload ...]`.

A workload may also be one of the groups `standard`, `awkward` and `real`.

Each contestant runs in a process of its own, in alternating rounds. The first round has every peer
with each allocator. Later ones have only those that came near the fastest. A round's figure is its
median step, and its ratio is to the fastest peer in that round.
"""

import argparse
import json
import math
import statistics
import tempfile
from pathlib import Path

from benchmarks import contest, peak, with_pullback
from benchmarks.workloads import GROUPS, WORKLOADS

PEERS = {
    "PyTorch": ("pytorch", {}),
    "torch.compile": ("pytorch", {"compiled": True}),
    "JAX": ("jax", {}),
}
ALLOCATORS = {"default": {}, "keeping": contest.KEEP_MEMORY}
NEAR = 1.25


def measure(workload, rounds, entrants):
    """The `entrants` of the first round are pairs of a peer and an allocator."""
    weights = with_pullback.initial_weights(workload)
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as cache:  # So only the first round finds it cold.
        for _ in range(rounds):
            ours.append(contest.run("pullback", workload, {"PULLBACK_CACHE_DIR": cache}))
            theirs.append(results := {})
            for peer, allocator in entrants:
                framework, options = PEERS[peer]
                results[peer, allocator] = result = contest.run(
                    framework, workload, ALLOCATORS[allocator], weights=weights, **options
                )
                contest.require_same_losses(ours[-1], result)
            fastest = min(result.seconds for result in results.values())
            entrants = [each for each in entrants if results[each].seconds < NEAR * fastest]

    def best(peer, figure):
        return min((figure(each) for each in theirs[0] if each[0] == peer), default=math.nan)

    def milliseconds(entrant):
        return 1e3 * statistics.median(x[entrant].seconds for x in theirs if entrant in x)

    def first(peer, field):
        return best(peer, lambda entrant: getattr(theirs[0][entrant], field))

    return {
        "milliseconds": {"Pullback": 1e3 * statistics.median(x.seconds for x in ours)}
        | {peer: best(peer, milliseconds) for peer in PEERS},
        "ratios": [
            min(result.seconds for result in results.values()) / own.seconds
            for own, results in zip(ours, theirs, strict=True)
        ],
        "operations": with_pullback.operations(workload),
        "megabytes": [max(x.peak_bytes for x in ours) / 1e6, first("PyTorch", "peak_bytes") / 1e6],
        "first steps": [ours[0].first_step, ours[-1].first_step, first("JAX", "first_step")],
    }


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def header(*cells):
    print()
    row(*cells)
    print(f"|{'---|' * len(cells)}")


def named(parser, chosen):
    """Return the names of the chosen workloads and groups."""
    if unknown := set(chosen) - {*GROUPS, *WORKLOADS}:
        parser.error(f"no workload {min(unknown)!r}; there are {', '.join(GROUPS | WORKLOADS)}")
    return list(dict.fromkeys(x for each in chosen for x in GROUPS.get(each, [each])))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument(
        "--keeping", action="store_true", help="give only eager PyTorch the default allocator too"
    )
    parser.add_argument("--save", type=Path, help="write the figures as JSON, for benchmarks.chart")
    arguments = parser.parse_args()
    names = named(parser, arguments.workloads)
    entrants = [
        (peer, allocator)
        for peer in arguments.peers
        for allocator in (["keeping"] if arguments.keeping and peer != "PyTorch" else ALLOCATORS)
    ]
    rate, figures = peak.operations_a_second(), {}
    print(f"Bare multiplications and additions reach {rate / 1e9:.0f} GFLOP/s on all cores.")
    header("Workload", "Pullback, ms", *PEERS, "Times as fast", "Range", "Share of peak")
    for name in names:
        figures[name] = found = measure(WORKLOADS[name], arguments.rounds, entrants)
        times, ratios = found["milliseconds"], found["ratios"]
        row(
            f"`{name}`",
            *(f"{each:.2f}" for each in [*times.values(), statistics.median(ratios)]),
            f"{min(ratios):.2f} to {max(ratios):.2f}",
            f"{1e3 * found['operations'] / times['Pullback'] / rate:.0%}",
        )
        if arguments.save:  # A run that is cut short keeps what it has.
            arguments.save.write_text(json.dumps(figures))
    for title, group in GROUPS.items():
        if ratios := [statistics.median(figures[x]["ratios"]) for x in group if x in figures]:
            print(f"\nGeometric mean of the {title} ones: {statistics.geometric_mean(ratios):.2f}")
    header("Workload", "Peak MB", "PyTorch's", "Ratio", "First step, s", "Cached", "JAX's")
    for name, found in figures.items():
        ours, theirs = found["megabytes"]
        seconds = (f"{each:.2f}" for each in found["first steps"])
        row(f"`{name}`", f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}", *seconds)


if __name__ == "__main__":
    main()
