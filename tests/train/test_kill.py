import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.train.toy import snapshots_in

SCRIPT = Path(__file__).with_name("killed_script.py")
# For each way to die: how many times, and the range of the count.
KILLS = {
    "event": (10, 1, 150),
    "timer": (5, 0, 30),
    "half written": (3, 1, 4),
    "before rename": (3, 1, 4),
    "before delete": (3, 1, 4),
}


def run(*arguments):
    command = [sys.executable, "-W", "error", SCRIPT, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def results(run_dir):
    with np.load(run_dir / "weights.npz") as weights:
        bits = {name: weights[name].tobytes() for name in weights}
    return bits, (run_dir / "log.jsonl").read_text()


def newest_step(run_dir):
    return max((int(path.stem.rpartition("-")[2]) for path in snapshots_in(run_dir)), default=0)


def test_a_run_killed_in_every_way_ends_where_the_unbroken_run_ends(tmp_path):
    unbroken, killed = tmp_path / "unbroken", tmp_path / "killed"
    assert run(unbroken).returncode == 0
    source = random.Random(0)
    kills = [
        (how, source.randint(least, most))
        for how, (times, least, most) in KILLS.items()
        for _ in range(1 if os.name == "nt" else times)  # Processes start slowly there.
    ]
    source.shuffle(kills)
    steps = set()
    for how, count in kills:
        result = run(killed, how, count)
        assert result.returncode == (9 if os.name == "nt" else -9), result.stderr
        if how in ("half written", "before rename"):
            assert list(killed.glob("snapshots/.*/*"))
        steps.add(newest_step(killed))
    assert len(steps) >= len(kills) * 10 // 24  # It went on, and did not just start again.
    assert run(killed).returncode == 0
    assert results(killed) == results(unbroken)
    assert len(list((killed / "snapshots").iterdir())) == 2
