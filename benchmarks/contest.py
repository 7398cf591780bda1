"""One framework's run of one workload, in a process of its own."""

import importlib
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

# Keeps glibc from handing memory back after every step, which costs the peers page faults.
KEEP_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "MALLOC_ARENA_MAX": "1",
}


class Result(NamedTuple):
    seconds: float  # Of the median step after the warm-up.
    first_step: float
    peak_bytes: int
    losses: list[float]


def run(framework, workload, environment=None, **options):
    """Call `train_for` of `benchmarks.with_<framework>`. The options are its arguments."""
    with tempfile.TemporaryDirectory() as folder:
        letter = Path(folder, "letter")
        letter.write_bytes(pickle.dumps((framework, workload, options)))
        command, environment = [sys.executable, "-m", __name__, letter], environment or {}
        subprocess.run(command, env=os.environ | environment, check=True, stdout=subprocess.DEVNULL)
        return Result(*pickle.loads(letter.read_bytes()))


def require_same_losses(ours, theirs, tolerance=2e-3):
    losses = ours.losses[: len(theirs.losses)]
    np.testing.assert_allclose(losses, theirs.losses, tolerance, err_msg="The losses differ.")


def peak_bytes():
    # `getrusage` would count what the parent process held when it started this one.
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(status["VmHWM"].split()[0])


def main(letter):
    framework, workload, options = pickle.loads(letter.read_bytes())
    module = importlib.import_module(f"benchmarks.with_{framework}")
    times, losses = module.train_for(workload, workload.steps, **options)
    steps = np.diff(times)
    losses = losses[: workload.checked_steps]
    result = np.median(steps[workload.warm_up_steps :]), steps[0], peak_bytes(), losses
    letter.write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
