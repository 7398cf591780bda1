"""How the cost grows with threads, batch and depth: `python -m benchmarks.scaling`."""

import statistics
import subprocess
import sys
import tempfile

from benchmarks import contest
from benchmarks.compare import header, row
from benchmarks.workloads import STANDARD

ROUNDS = 3


def cold(workload, **environment):
    with tempfile.TemporaryDirectory() as cache:
        return contest.run("pullback", workload, {"PULLBACK_CACHE_DIR": cache} | environment)


def tenfold(name, what):
    workload = STANDARD[name]._replace(timed_steps=4)
    sizes = workload.sizes
    if what == "batch":
        return workload, workload.with_batch(10 * workload.batch_shape[0])
    if name == "gpt":
        return workload, workload._replace(sizes=sizes | {"blocks": 10 * sizes["blocks"]})
    channels = tuple(width for width in sizes["channels"] for _ in range(10))
    return workload, workload._replace(sizes={"channels": channels})


def import_seconds(module):
    code = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-c", code]))


def main():
    # An installed package has its bytecode. An editable one may not.
    subprocess.run([sys.executable, "-m", "compileall", "-q", "src"], check=True)
    ratios = [import_seconds("pullback") / import_seconds("torch") for _ in range(7)]
    print(f"`import pullback` over `import torch`: {statistics.median(ratios):.2f}")
    ratios = []
    for _ in range(ROUNDS):
        one, two = (cold(STANDARD["resnet"], PULLBACK_THREADS=count).seconds for count in "12")
        ratios.append(one / two)
    print(f"Two threads over one on `resnet`: {statistics.median(ratios):.2f}")
    header("Ten times the", "Step time", "First step", "Peak memory")
    for what in ("batch", "depth"):
        for name in ("resnet", "gpt"):
            small, large = map(cold, tenfold(name, what))
            growth = (after / before for before, after in zip(small[:3], large[:3], strict=True))
            row(f"{what} of `{name}`", *(f"{each:.1f}" for each in growth))


if __name__ == "__main__":
    main()
