"""What happens around an XLA executable: donation, checks, failures and JAX's settings."""

import copy
import os
import signal
import types

import jax
import numpy as np
import pytest

import pullback as pb
from pullback import data, nn, optim, train
from pullback._backends import programs
from pullback._backends.xla import executable, memory, settings
from tests.helpers import assert_close, assert_equal, place, values_of

pytestmark = pytest.mark.usefixtures("quick_xla")


def array_of(tensor):
    return tensor._node.value.array


def last_program():
    return next(reversed(programs.compiled._programs.values())).executable


@pb.compile
def double(x):
    x *= 2


@pytest.fixture
def x():
    """Ones and twos in the device's memory."""
    return pb.compile(lambda x: x + 1)(pb.asarray([0.0, 1.0]))


def classifier(labels, **options):
    inputs = np.random.default_rng(0).normal(size=(len(labels), 4)).astype(np.float32)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 3))
    loader = data.Loader((inputs, np.array(labels)), batch_size=2)
    return train.Learner(model, optim.Adam(), nn.cross_entropy, loader, progress=False, **options)


def test_a_step_overwrites_a_value_that_nobody_holds(x):
    old = array_of(x)
    double(x)
    assert old.is_deleted()
    assert x.tolist() == [2, 4]


def test_a_step_spares_a_value_that_a_copy_or_pending_work_or_a_pullback_holds(x):
    duplicate = copy.deepcopy(x)
    double(x)
    later = x + 1
    double(x)
    _, pullback = pb.value_with_pullback(lambda x: x * x, x)
    double(x)
    elsewhere = pb.to_device(x, "xla-cpu:0")
    pb.barrier()
    double(x)
    found = values_of([duplicate, later, pullback(pb.ones(2)), elsewhere, x])
    assert list(found.values()) == [[1, 2], [3, 5], [8, 16], [8, 16], [16, 32]]


def test_two_tensors_with_one_value_are_both_changed(x):
    def change(x, y):
        x += 1
        y *= 3

    pb.compile(change)(x, y := +x)
    assert (x.tolist(), y.tolist()) == ([2, 3], [3, 6])


def test_an_array_that_was_read_does_not_change(x):
    read, view = np.asarray(x), x._node.value.view()
    double(x)
    assert (read.tolist(), view.tolist(), x.tolist()) == ([1, 2], [1, 2], [2, 4])


class Shrink(train.Callback):
    def after_step(self, learner):
        learner.model[0].weight *= 0.99


@pytest.mark.parametrize("callbacks", [[], [Shrink()]], ids=["plain", "edited"])
def test_a_training_step_is_one_launch_that_donates_and_never_waits(monkeypatch, callbacks):
    learner, events, olds = classifier([0, 1, 2] * 6, callbacks=callbacks), [], []

    def note(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: events.append(name) or real(*args))

    note(memory.DeviceBuffer, "view")
    note(executable.Launch, "__call__")

    def watch(event, learner):
        if event is train.Event.AFTER_BATCH:
            events.append("end")
            olds.append(
                list(map(array_of, pb.leaves([learner.model, learner.optimizer.state]).values()))
            )

    learner.callbacks.append(watch)
    learner.fit(epochs=1)
    ends = [position for position, name in enumerate(events) if name == "end"]
    assert events[ends[2] : ends[-1]] == ["end", "__call__"] * 6
    assert all(array.is_deleted() for step in olds[2:-1] for array in step)


def test_a_bad_label_raises_in_its_own_step_and_leaves_the_weights():
    learner = classifier([0, 1, 2, 0, 1, 3])
    with pytest.raises(IndexError, match="Label 3 is out of range"):
        learner.fit(epochs=1)
    pb.random.seed(0)
    (whole := classifier([0, 1, 2, 0, 1, 2])).fit(steps=2)
    assert learner.step == 2
    assert values_of(learner.model) == values_of(whole.model)


def test_an_index_that_the_device_computes_is_checked_before_anything_changes(x):
    @pb.compile
    def step(x):
        x *= 2
        return x[x.sum().astype(pb.int64)]

    with pytest.raises(IndexError, match=f"(?s)Index 6 is out of range.*{place(-2)}"):
        step(x)
    assert x.tolist() == [1, 2]


def test_a_launch_that_runs_out_of_memory_changes_nothing(x, monkeypatch):
    def refuse(*arrays):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    double(x)
    with monkeypatch.context() as patch:
        patch.setattr(last_program()._executables[-1], "compiled", refuse)
        with pytest.raises(MemoryError, match="memory of 'xla-cpu:0' is full"):
            double(x)
    double(x)
    assert x.tolist() == [4, 8]


def test_ctrl_c_during_a_launch_arrives_after_it(x, monkeypatch):
    double(x)
    stage = last_program()._executables[-1]

    def interrupted(*arrays, real=stage.compiled):
        results = real(*arrays)
        signal.raise_signal(signal.SIGINT)
        return results

    monkeypatch.setattr(stage, "compiled", interrupted)
    with pytest.raises(KeyboardInterrupt):
        double(x)
    assert x.tolist() == [4, 8]


def test_a_second_ctrl_c_during_a_launch_neither_loses_nor_repeats_the_batch(monkeypatch):
    (whole := classifier([0, 1, 2] * 4)).fit(epochs=1)
    pb.random.seed(0)
    learner, real = classifier([0, 1, 2] * 4), executable.Launch.__call__

    def interrupted(launch):
        real(launch)
        for _ in range(2 * (learner.step == 3)):
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(executable.Launch, "__call__", interrupted)
        learner.fit(epochs=1)
    learner.fit(epochs=1)
    assert values_of(learner.model) == values_of(whole.model)


def test_a_rare_op_runs_on_the_host_between_stages_and_inside_a_loop():
    a = np.random.default_rng(0).normal(size=(2, 9, 8))
    outside = pb.compile(lambda a: pb.linalg.pinv(a * 2) + 1)(a)
    assert [stage.device for stage in last_program().stages] == ["xla-cpu:0", "cpu", "xla-cpu:0"]
    _, inside = pb.scan(lambda _, a: (None, pb.linalg.pinv(a * 2) + 1), None, pb.asarray(a))
    assert_close([outside, inside], [np.linalg.pinv(a * 2) + 1] * 2, 1e-12)


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_python_op_keeps_its_dtypes_its_gradient_and_its_errors(x, in_a_loop):
    def cube(x):
        assert x.dtype == np.float64
        if x.max() > 2:
            raise KeyError("too large")
        return x**3

    op = pb.graph.PythonOp(cube, lambda seed, y, x: 3 * x**2 * seed)

    def total(x):
        return (pb.scan(lambda _, row: (None, op(row)), None, x)[1] if in_a_loop else op(x)).sum()

    @pb.compile
    def step(x):
        x += pb.gradient(total, x.astype(pb.float64) / 3).astype(x.dtype) * 6

    step(x)
    assert_close(x, [3, 10])
    with pytest.raises(pb.PullbackError, match="raised KeyError") as raised:
        step(x)
    assert isinstance(raised.value.__cause__, KeyError)
    assert_close(x, [3, 10])


def test_a_profile_times_each_launch(x):
    with pb.profile() as profile:
        double(x)
    assert "XLA on xla-cpu:0" in str(profile)


def test_loader_workers_run_beside_a_device_but_cannot_read_from_it(x):
    assert_equal(next(iter(data.Loader([1, 2], 2, workers=1))), np.array([1, 2]))
    with pytest.raises(RuntimeError, match="forked process"):
        next(iter(data.Loader([x, x], 2, workers=1)))


def test_the_settings_of_a_users_own_jax_code_are_left_alone():
    before, environment = dict(jax.config.values), dict(os.environ)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        y = pb.compile(lambda x: x + x[0] / 3)(np.ones((2, 2)))
    assert_close(y, np.full((2, 2), 4 / 3), 1e-15)
    assert (dict(jax.config.values), dict(os.environ)) == (before, environment)
    assert jax.numpy.asarray(np.ones(1)).dtype == np.float32


def test_executables_are_kept_in_the_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(tmp_path))
    with settings.cached_on_disk("gpu"):  # There even a quick compilation is kept.
        jax.jit(lambda x: x * 17).lower(1.0).compile()
    kept = list((tmp_path / "xla").iterdir())
    assert kept
    jax.jit(lambda x: x * 19).lower(1.0).compile()
    assert list((tmp_path / "xla").iterdir()) == kept


def test_a_damaged_executable_in_the_cache_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(tmp_path))

    def run():
        with settings.cached_on_disk("gpu"):
            return jax.jit(lambda x: x * 29).lower(1.0).compile()(2.0)

    run()
    (entry,) = (tmp_path / "xla").glob("*-cache")
    entry.write_bytes(damaged := entry.read_bytes()[:100])
    assert run() == 58
    assert (replaced := entry.read_bytes()) != damaged
    assert run() == 58
    assert entry.read_bytes() == replaced


def test_the_cache_folder_is_trimmed_after_a_long_compilation(tmp_path, monkeypatch):
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(settings, "_MOST_CACHED_BYTES", 0)
    monkeypatch.setattr(settings, "time", types.SimpleNamespace(monotonic=[5, 0].pop))
    with settings.cached_on_disk("gpu"):
        jax.jit(lambda x: x * 23).lower(1.0).compile()
        assert any((tmp_path / "xla").iterdir())
    assert not any((tmp_path / "xla").iterdir())


def test_a_flag_of_the_users_replaces_our_option(monkeypatch):
    options = settings.compiler_options("gpu")
    assert jax.jit(lambda x: x + 1, compiler_options=options)(1) == 2  # XLA knows their names.
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_exclude_nondeterministic_ops=false")
    assert options.keys() - settings.compiler_options("gpu") == {
        "xla_gpu_exclude_nondeterministic_ops"
    }
