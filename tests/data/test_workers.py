import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import traceback

import numpy as np
import pytest

import pullback as pb
from pullback import data

both_kinds = pytest.mark.parametrize("threads", [False, True], ids=["processes", "threads"])


def running():
    threads = [x for x in threading.enumerate() if x.name.startswith("pullback-loader")]
    return len(threads) + len(multiprocessing.active_children())


def at_five(action):
    return data.map(range(12), lambda index: action() if index == 5 else index)


@both_kinds
def test_workers_load_later_batches_while_the_loop_is_busy(threads):
    reached = multiprocessing.Event()
    batches = iter(data.Loader(at_five(reached.set), 1, workers=2, threads=threads))
    assert [int(next(batches)[0]) for _ in range(2)] == [0, 1]
    assert reached.wait(60)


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
        pass

    def fail():
        raise Local("odd")

    with pytest.raises(pb.PullbackError, match="raised Local: odd") as caught:
        list(data.Loader(at_five(fail), 2, workers=1))
    assert "in fail" in str(caught.value.__cause__)


def test_pullbacks_own_errors_cross_with_their_hint():
    with pytest.raises(pb.ShapeError, match=r"data\.pad"):
        list(data.Loader([[1], [1, 2]], 2, workers=1))


@pytest.mark.parametrize(
    ("death", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "signal 9"),
        (lambda: os._exit(3), "exit code 3"),
        (lambda: sys.exit(0), "exit code 0"),
    ],
)
def test_a_dead_worker_is_an_error_and_not_a_hang(death, message):
    with pytest.raises(RuntimeError, match=f"died with {message}"):
        list(data.Loader(at_five(death), 2, workers=2))
    assert running() == 0


def test_a_worker_killed_in_the_middle_of_a_large_batch_is_an_error():
    batches = iter(data.Loader(data.map(range(9), lambda _: np.zeros(2**20)), 1, workers=1))
    next(batches)
    multiprocessing.active_children()[0].kill()
    with pytest.raises(RuntimeError, match="signal 9"):
        list(batches)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_workers_leave_stop_signals_to_the_training_process(number):
    source = at_five(lambda: os.kill(os.getpid(), number) or 5)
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
def test_busy_workers_end_with_the_training_process(ending):
    script = f"""
import os, time
from pullback import data
batches = iter(data.Loader(data.map(range(9), lambda x: time.sleep(200 * x) or 7), 1, workers=3))
print(int(next(batches)[0]), flush=True)
{ending}
"""
    # The output ends only when every process that inherited it has gone.
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert (result.stdout, result.stderr) == (b"7\n", b"")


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
