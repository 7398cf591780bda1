"""Threads, forks and the cache on disk, in real processes."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pullback as pb

TRAIN = """
import hashlib
import numpy as np
import pullback as pb
from pullback import data, nn, optim, train

pb.random.seed(0)
random = np.random.default_rng(0)
source = random.random((200, 20, 20, 3)), random.integers(10, size=200)
model = nn.Sequential(
    nn.Conv2d(3, 24, 3, padding="same"), nn.relu, nn.MaxPool2d(2), nn.Conv2d(24, 32, 3, stride=2),
    nn.Flatten(), nn.Dropout(0.2), nn.Linear(None, 10),
)
loader = data.Loader(source, batch_size=64, shuffle=True)
learner = train.Learner(model, optim.Adam(), loss=nn.cross_entropy, train=loader, progress=False)
learner.fit(epochs=2)
weights = b"".join(np.asarray(x).tobytes() for x in pb.leaves(model).values())
print(hashlib.sha256(weights).hexdigest(), pb.counters().compiled_runs)
"""

PRODUCT = """
import pullback as pb
product = pb.compile(lambda n: (pb.ones((300, 300)) * n @ pb.ones((300, 300))).max())
"""


def python(script, **environment):
    return subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=300,
    )


ALWAYS_WITH_HELPERS = """
from pullback._backends.cpu import machine_code
machine_code._CHARACTERS_A_PROCESS = 1
"""

LEAVING_ALL_TO_HELPERS = f"""{ALWAYS_WITH_HELPERS}
import time
from pullback._backends.cpu import object_files, threads

def wait_for_it(path, text, machine):
    deadline = time.monotonic() + 60
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    return object_files.read(path)

threads._scheduler()
object_files.cached = wait_for_it
"""


def output(script, **environment):
    finished = python(script, **environment)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.strip()


def test_training_gives_the_same_bits_with_any_number_of_threads():
    assert len({output(TRAIN, PULLBACK_THREADS=threads) for threads in (1, 2, 5)}) == 1


@pytest.mark.parametrize("threads", ["0", "two", "-1", "100000"])
def test_an_impossible_thread_count_is_named(threads):
    finished = python(PRODUCT + "product(1.0)", PULLBACK_THREADS=threads)
    assert (
        f"PULLBACK_THREADS must be a whole number from 1 to 1024, not '{threads}'"
        in finished.stderr
    )


@pytest.mark.posix
def test_a_forked_child_has_workers_of_its_own():
    script = """
import os, threading
product(1.0)
if (child := os.fork()) == 0:
    print(float(product(2.0)), threading.active_count(), flush=True)
    os._exit(0)
os.waitpid(child, 0)
print(float(product(3.0)))
"""
    assert output(PRODUCT + script, PULLBACK_THREADS=3).split() == ["600.0", "3", "900.0"]


def test_several_python_threads_run_programs_at_once():
    square = pb.compile(lambda x: (x + 1) @ (x + 1))

    def check(number):
        x = np.random.default_rng(number).integers(-3, 3, (200, 200)).astype(np.float32)
        return np.array_equal(np.asarray(square(x)), (x + 1) @ (x + 1))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(check, range(100)))


def test_a_second_process_takes_its_kernels_from_the_disk(tmp_path):
    script = PRODUCT + "print(float(product(2.0)))"
    assert output(script, PULLBACK_CACHE_DIR=tmp_path) == "600.0"
    no_compiler = "from pullback._backends.cpu import object_files\ndel object_files.object_code\n"
    assert output(no_compiler + script, PULLBACK_CACHE_DIR=tmp_path) == "600.0"


def test_helper_processes_compile_the_same_kernels(tmp_path):
    script = PRODUCT + "print(float(product(2.0)))"
    output(script, PULLBACK_CACHE_DIR=tmp_path / "alone", PULLBACK_THREADS=3)
    together = output(
        LEAVING_ALL_TO_HELPERS + script, PULLBACK_CACHE_DIR=tmp_path, PULLBACK_THREADS=3
    )
    assert together == "600.0"
    ours, theirs = (
        {path.name: path.read_bytes() for path in (folder / "kernels").iterdir()}
        for folder in (tmp_path / "alone", tmp_path)
    )
    assert ours == theirs


@pytest.mark.parametrize("executable", ["/no/such/python", "false", None])
def test_helpers_that_fail_are_done_without(tmp_path, executable):
    script = f"{ALWAYS_WITH_HELPERS}import sys\nsys.executable = {executable!r}\n"
    script += PRODUCT + "print(float(product(2.0)))"
    assert output(script, PULLBACK_CACHE_DIR=tmp_path, PULLBACK_THREADS=2) == "600.0"


def test_a_damaged_cache_is_rebuilt(tmp_path):
    script = PRODUCT + "print(float(product(2.0)))"
    output(script, PULLBACK_CACHE_DIR=tmp_path)
    intact = {path: path.read_bytes() for path in (tmp_path / "kernels").iterdir()}
    contents = list(intact.values())
    assert len(contents) >= 3
    damage = [contents[1], contents[1][:100], contents[2][:-1] + b"?"]
    for path, damaged in zip(intact, damage, strict=False):
        path.write_bytes(damaged)
    assert output(script, PULLBACK_CACHE_DIR=tmp_path) == "600.0"
    assert {path: path.read_bytes() for path in intact} == intact


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    script = PRODUCT + "print(float(product(2.0)))"
    assert output(script, PULLBACK_CACHE_DIR=tmp_path / "file" / "cache") == "600.0"
