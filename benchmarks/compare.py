"""Time a training step beside PyTorch: `python -m benchmarks.compare [workload ...]`.

Each contestant runs in a process of its own, in alternating rounds. A round's figure is its median
step, and its ratio is to the faster of PyTorch's two allocator settings in that round.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.workloads import WARM_UP_STEPS, WORKLOADS

# Keeps glibc from handing memory back after every step, which costs PyTorch page faults.
KEEP_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "MALLOC_ARENA_MAX": "1",
}


def contest(framework, name, folder):
    """Train in this process, and write the result to the folder."""
    workload = WORKLOADS[name]
    steps = WARM_UP_STEPS + workload.timed_steps
    if framework == "pullback":
        from benchmarks import with_pullback

        np.savez(folder / "weights.npz", *with_pullback.initial_weights(workload))
        times, losses = with_pullback.train_for(workload, steps)
    else:
        from benchmarks import with_pytorch

        weights = list(np.load(folder / "weights.npz").values())
        times, losses = with_pytorch.train_for(workload, steps, weights)
    seconds = float(np.median(np.diff(times[WARM_UP_STEPS:])))
    (folder / "result.json").write_text(json.dumps([seconds, losses[:WARM_UP_STEPS]]))


def in_own_process(framework, name, folder, environment):
    command = [sys.executable, "-m", __spec__.name, name, "--only", framework, "--folder", folder]
    subprocess.run(command, env=os.environ | environment, check=True, stdout=subprocess.DEVNULL)
    return json.loads(Path(folder, "result.json").read_text())


def one_round(name):
    with tempfile.TemporaryDirectory() as folder:
        ours, our_losses = in_own_process("pullback", name, folder, {})
        peers = [in_own_process("pytorch", name, folder, each) for each in ({}, KEEP_MEMORY)]
    for _, losses in peers:
        np.testing.assert_allclose(our_losses, losses, rtol=1e-3, err_msg="The losses differ.")
    return ours, min(seconds for seconds, _ in peers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no workload {min(unknown)!r}; there are {', '.join(WORKLOADS)}")
    if arguments.only:
        return contest(arguments.only, arguments.workloads[0], arguments.folder)
    print("| Workload | Pullback, ms | PyTorch, ms | Times as fast | Range of rounds |")
    print("|---|---|---|---|---|")
    for name in arguments.workloads:
        rounds = [one_round(name) for _ in range(arguments.rounds)]
        ours, theirs = (1e3 * statistics.median(each) for each in zip(*rounds, strict=True))
        ratios = [peer / own for own, peer in rounds]
        print(
            f"| {name} | {ours:.2f} | {theirs:.2f} | {statistics.median(ratios):.2f} "
            f"| {min(ratios):.2f} to {max(ratios):.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
