"""Laziness: what runs when, and what is kept."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pullback as pb
from pullback._backends import buffer
from pullback._graph.graph import uncomputed
from pullback._runtime import pending
from pullback._runtime.context import context
from tests.helpers import assert_close, counting


def runs(counted):
    return counted.compiled_runs, counted.interpreted_runs


def test_nothing_runs_until_a_value_is_read():
    with counting() as building:
        y = pb.exp(pb.zeros((2, 3))).sum(0)
        assert (y.shape, y.dtype, len(y)) == ((3,), pb.float32, 3)
    with counting() as reading:
        assert y.tolist() == y.tolist() == [2, 2, 2]
    assert (runs(building), runs(reading)) == ((0, 0), (0, 1))


def test_read_runs_only_what_it_depends_on_and_keeps_what_is_held():
    shared = pb.arange(3) + 1
    wanted, other = shared * 2, shared * 3
    assert wanted.tolist() == [2, 4, 6]
    with counting() as for_shared:
        assert shared.tolist() == [1, 2, 3]
    with counting() as for_other:
        assert other.tolist() == [3, 6, 9]
    assert (runs(for_shared), runs(for_other)) == ((0, 0), (0, 1))


def test_barrier_runs_everything_as_one_program():
    with counting() as counted:
        first, second = pb.ones(2) * 2, pb.arange(2) - 1
        pb.barrier()
        pb.barrier()
        assert (first.tolist(), second.tolist()) == ([2, 2], [-1, 0])
    assert runs(counted) == (0, 1)


def test_heavy_work_compiles_once_whatever_its_numbers():
    x = pb.asarray(np.ones((2000, 2000), np.float32))
    with counting() as counted:
        assert [float((x * scale).max()) for scale in (1.0, 2.0, 3)] == [1, 2, 3]
    assert (counted.compilations, runs(counted)) == (1, (3, 0))


def test_eager_runs_each_op_at_once_on_numpy():
    x, function = pb.asarray([1.0]), pb.compile(lambda x: pb.exp(-x))
    with pb.eager(), counting() as counted:
        function(x)
    assert (counted.traces, runs(counted)) == (0, (0, 2))


def test_environment_can_start_eager_and_import_stays_light():
    script = (
        "import sys, pullback as pb; pb.ones(2); print(pb.counters().interpreted_runs, "
        "{'llvmlite', 'torch', 'matplotlib', 'jax'} & set(sys.modules))"
    )
    environment = os.environ | {"PULLBACK_EAGER": "1"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split() == ["1", "set()"]


@pytest.mark.parametrize("reads_something_else", [False, True])
def test_pending_work_is_bounded(monkeypatch, reads_something_else):
    monkeypatch.setattr(pending, "MOST_PENDING", 50)
    total = pb.asarray(0)
    for number in range(300):
        total = total + 1
        if reads_something_else:
            assert int(-pb.asarray(number)) == -number
        assert len(uncomputed([total._node])) <= 51
    assert int(total) == 300


@pytest.mark.parametrize("loop", ["read", "unread", "compiled", "random"])
def test_loop_holds_no_old_values(loop):
    def change(x):
        x += pb.random.uniform() if loop == "random" else 1

    x, step = pb.zeros(1000), pb.compile(change) if loop == "compiled" else change

    def memory_after(steps):
        for _ in range(steps):
            step(pb.asarray(np.zeros(1000)) if loop == "unread" else x)
            (-x).tolist()
        gc.collect()
        return buffer._pool.in_use

    assert memory_after(10) >= memory_after(70)


def test_interrupted_step_changes_nothing():
    x = pb.asarray([1.0])

    def step():
        with pending.step():
            x[0] += 1
            assert float(x) == 2
            x[0] *= 5
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        step()
    assert x.tolist() == [1]


def test_threads_share_a_pending_tensor():
    shared = pb.tanh(pb.arange(100.0) / 50)
    with ThreadPoolExecutor(4) as pool:
        totals = list(pool.map(lambda scale: float((shared * scale).sum()), range(40)))
    assert_close(totals, np.tanh(np.arange(100) / 50).sum() * np.arange(40))


def test_line_that_keeps_compiling_gets_one_notice_with_the_change():
    with context.changed(always_compile=True), pytest.warns(pb.PullbackWarning) as caught:
        for size in range(1, 11):
            assert float(pb.full((size, 11), 0.5, device="xla-cpu").sum()) == 5.5 * size
    (warning,) = caught
    assert "from float32 (7, 11) to float32 (8, 11) at " in str(warning.message)
    assert "data.pad(multiple=32)" in str(warning.message)
    assert warning.filename == __file__


def test_batches_sliced_from_a_tensor_share_one_program():
    rows = np.arange(120.0).reshape(40, 3)
    x, total = pb.asarray(rows), pb.compile(lambda batch: batch.sum())
    total(x[:4])
    before = pb.counters().compilations
    for start in range(0, 40, 4):
        assert float(total(x[start : start + 4])) == rows[start : start + 4].sum()
    assert pb.counters().compilations == before


def test_dlpack_reads_a_value_of_its_own():
    x = pb.arange(3) * 2
    exported = np.from_dlpack(x)
    x += 1
    assert (exported.tolist(), x.tolist()) == ([0, 2, 4], [1, 3, 5])
