import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback

import numpy as np
import pytest

import pullback as pb
from pullback import data
from pullback.data._workers import spawned

pytestmark = pytest.mark.usefixtures("start_method")
both_kinds = pytest.mark.parametrize("threads", [False, True], ids=["processes", "threads"])


def running():
    threads = [x for x in threading.enumerate() if x.name.startswith("pullback-loader")]
    return len(threads) + len(multiprocessing.active_children()) + len(busy_spawned())


def busy_spawned():
    return [x for x in SPAWNED if x._process.poll() is None and x not in spawned._idle]


SPAWNED = []


@pytest.fixture(autouse=True)
def noting_spawned_workers(monkeypatch):
    begin = spawned.SpawnedWorker.begin
    monkeypatch.setattr(
        spawned.SpawnedWorker, "begin", lambda x, *rest: SPAWNED.append(x) or begin(x, *rest)
    )


def at_five(action):
    return data.map(range(12), lambda index: action() if index == 5 else index)


@both_kinds
def test_workers_load_later_batches_while_the_loop_is_busy(threads, tmp_path):
    reached, deadline = tmp_path / "reached", time.monotonic() + 60
    batches = iter(
        data.Loader(at_five(lambda: reached.touch() or 5), 1, workers=2, threads=threads)
    )
    assert [int(next(batches)[0]) for _ in range(2)] == [0, 1]
    while not reached.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert len(list(batches)) == 10


@both_kinds
def test_reading_ahead_is_bounded(threads):
    items = iter(range(100))
    batches = iter(data.Loader(items, 1, workers=2, prefetch=3, threads=threads))
    next(batches), next(batches)
    assert next(items) == 2 + 2 * 3


@both_kinds
def test_an_exception_arrives_in_its_turn_with_its_type_and_traceback(threads):
    def faulty_transform():
        raise KeyError("no such label")

    seen = []
    with pytest.raises(KeyError, match="no such label") as caught:
        for batch in data.Loader(at_five(faulty_transform), 2, workers=2, threads=threads):
            seen += np.asarray(batch).tolist()
    assert seen == [0, 1, 2, 3]
    report = "".join(traceback.format_exception(caught.value))
    assert "in faulty_transform" in report
    assert "at sample 5" in report
    assert running() == 0


def test_a_streams_exception_comes_after_the_batches_before_it():
    batches = iter(data.Loader((6 // (3 - x) for x in range(9)), 1, workers=2))
    assert [int(next(batches)[0]) for _ in range(3)] == [2, 3, 6]
    with pytest.raises(ZeroDivisionError):
        next(batches)


def test_an_exception_that_cannot_be_pickled_still_surfaces():
    class Local(Exception):
        def __init__(self, text, *, code):
            super().__init__(text)

    def fail():
        raise Local("odd", code=1)

    with pytest.raises(pb.PullbackError, match="raised Local: odd") as caught:
        list(data.Loader(at_five(fail), 2, workers=1))
    assert "in fail" in str(caught.value.__cause__)


def test_pullbacks_own_errors_cross_with_their_hint():
    with pytest.raises(pb.ShapeError, match=r"data\.pad"):
        list(data.Loader([[1], [1, 2]], 2, workers=1))


@pytest.mark.parametrize(("death", "code"), [(os._exit, 3), (sys.exit, 0)])
def test_a_dead_worker_is_an_error_and_not_a_hang(death, code):
    with pytest.raises(RuntimeError, match=f"died with exit code {code}"):
        list(data.Loader(at_five(lambda: death(code)), 2, workers=1))
    assert running() == 0


def test_a_worker_killed_in_the_middle_of_a_large_batch_is_an_error():
    source = data.map(range(9), lambda _: np.full(2**20, os.getpid()))
    batches = iter(data.Loader(source, 1, workers=1))
    os.kill(int(np.asarray(next(batches))[0, 0]), 9)
    with pytest.raises(RuntimeError, match=r"died with (signal|exit code) 9"):
        list(batches)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_workers_leave_stop_signals_to_the_training_process(number):
    source = at_five(lambda: signal.raise_signal(number) or 5)
    assert [int(x[0]) for x in data.Loader(source, 1, workers=1)] == list(range(12))


def test_large_items_and_batches_do_not_block_each_other():
    stream = (np.full(2**18, x) for x in range(8))
    assert [int(x[0, -1]) for x in data.Loader(stream, 1, workers=2)] == list(range(8))


@both_kinds
def test_abandoning_an_epoch_stops_the_workers(threads):
    for number, _ in enumerate(data.Loader(range(100), 2, workers=2, threads=threads)):
        if number == 3:
            assert running() > 0
            break
    assert running() == 0


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_busy_workers_end_with_the_training_process(ending, start_method, tmp_path):
    script = f"""
import os, time
from pullback import data
from pullback._base.system import processes
processes.FORK_IS_SAFE = {start_method == "forked"}
count = 3 if processes.FORK_IS_SAFE else 1
source = data.map(range(9), lambda x: time.sleep(200 * x) or 7)
batches = iter(data.Loader(source, 1, workers=count))
print(int(next(batches)[0]), end="", flush=True)
{ending}
"""
    # The output ends only when every process that inherited it has gone.
    command, variables = [sys.executable, "-c", script], os.environ | {"TMPDIR": str(tmp_path)}
    result = subprocess.run(command, capture_output=True, timeout=120, env=variables)
    assert (result.stdout, result.stderr) == (b"7", b"")
    assert not list(tmp_path.iterdir())


class Spawning:
    def __init__(self, parent):
        self.parent = parent

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return np.array([np.random.default_rng(x).integers(2**62) for x in self.parent.spawn(2)])


@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.Philox, np.random.SeedSequence])
def test_the_children_of_a_held_generator_follow_from_the_sample(kind):
    def epochs(**options):
        loader = data.Loader(source, 2, seed=1, **options)
        return [[batch.tolist() for batch in loader] for _ in range(2)]

    source = Spawning(kind(5))
    alone = epochs()
    assert len(np.unique(alone)) == 32 and epochs(workers=2) == alone
    with pytest.warns(pb.PullbackWarning, match="without its threads"):
        assert epochs(workers=2, threads=True) == alone
    assert source[0].tolist() == Spawning(kind(5))[0].tolist()
