"""Kill random training scripts with SIGKILL, and compare each with its unbroken run.

Run it with `make soak`. Each start is forked from a process that has compiled the script.
"""

import argparse
import contextlib
import io
import itertools
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ["PULLBACK_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Threads do not fork.

from pullback import train
from tests.train.random_scripts import KILLS, files_of, interrupt_until_done, run_script

KILLS_OF_A_SCRIPT = 20


def soak(seed, wanted):
    """Return how many runs were completed, and the folders of those that ended differently."""
    home, choice = Path(tempfile.mkdtemp(prefix=f"soak-{seed}-")), random.Random(seed)
    with contextlib.redirect_stdout(io.StringIO()):
        run_script(seed, home / "unbroken")
    expected, wrong = files_of(home / "unbroken", True), []
    for runs in itertools.count(1):
        folder = home / f"killed-{runs}"
        try:
            wanted -= interrupt_until_done(seed, folder, choice, KILLS, wanted)
        except AssertionError:
            return runs, [*wrong, folder]
        wrong += [folder] * (files_of(folder, True) != expected)
        if not wanted:
            break
    if not wrong:
        shutil.rmtree(home)
    return runs, wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="that of the first script")
    parser.add_argument("--jobs", type=int, default=2)
    options, start = parser.parse_args(), time.monotonic()
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    train.Curves._write = lambda self, run: None  # Drawing takes longer than these runs do.
    firsts = range(0, options.kills, KILLS_OF_A_SCRIPT)
    shares = [min(KILLS_OF_A_SCRIPT, options.kills - first) for first in firsts]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        results = list(pool.map(soak, itertools.count(options.seed), shares))
    wrong = [folder for _, folders in results for folder in folders]
    for folder in wrong:
        print(f"{folder} differs from {folder.with_name('unbroken')}")
    print(
        f"{options.kills} kills of {sum(runs for runs, _ in results)} runs of {len(shares)} "
        f"scripts in {time.monotonic() - start:.0f} s: {len(wrong)} ended differently."
    )
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
