"""Scopes, copies, and where each value ends up."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from pullback._backends import devices
from pullback._backends.xla import memory
from tests.helpers import assert_close, assert_equal, counting

pytestmark = pytest.mark.usefixtures("quick_xla")

FIRST, SECOND = "xla-cpu:0", "xla-cpu:1"
both_ways = pytest.mark.parametrize("run", [lambda f: f, pb.compile], ids=["plain", "compiled"])


def devices_in(tree):
    return {x.device for x in pb.leaves(tree).values()}


@pytest.fixture
def sent(monkeypatch):
    """The shape and the destination of each copy to an XLA device."""
    found, real = [], memory.copied

    def noting(values, device):
        found.extend((x.type.shape, device) for x in values)
        return real(values, device)

    monkeypatch.setattr(memory, "copied", noting)
    return found


def test_what_is_made_in_a_scope_stays_on_its_device():
    outside = pb.ones(2)
    with pb.device("xla-cpu"):
        made = [pb.asarray([1.0]), pb.zeros(2), pb.random.normal((2,)), outside + 1]
        with pb.device("cpu"):
            inner = pb.arange(3)
    assert devices_in(made) == {FIRST}
    pb.barrier()
    assert devices_in(made) == {FIRST}
    assert (outside.device, inner.device, pb.random.normal(()).device) == ("cpu",) * 3


@both_ways
def test_an_op_runs_where_its_inputs_are_whatever_the_scope(run):
    x = pb.to_device(pb.ones(3), SECOND)
    with pb.device(FIRST):
        y = run(lambda x: 2 * x + 1)(x)
    assert (y.device, y.tolist()) == (SECOND, [3, 3, 3])


@both_ways
def test_activations_go_to_the_weights_and_indices_to_the_table(run):
    x, weight = pb.ones((2, 3), device=FIRST), pb.ones((3, 4), device=SECOND)
    rows = pb.asarray([0], device="cpu")
    results = run(lambda: (x @ weight, x[rows], x * weight.sum()))()
    assert [y.device for y in results] == [SECOND, FIRST, FIRST]
    assert [float(y.sum()) for y in results] == [24, 3, 72]


@both_ways
@pytest.mark.parametrize("home", [None, "cpu", FIRST])
def test_a_value_that_is_changed_in_place_stays_on_its_device(run, home):
    def change(x, y):
        x += y
        x[0] = y[1]

    x = pb.ones(2, device=home)
    run(change)(x, pb.asarray([2.0, 5.0], device=SECOND))
    assert (x.device, x.tolist()) == (home or "cpu", [5, 6])


def test_a_loop_on_a_device_does_not_take_the_random_generator_with_it():
    x = pb.zeros(3, device=SECOND)
    y, _ = pb.scan(lambda y, _: (y + pb.random.uniform((3,)), None), x, pb.arange(4))
    assert (y.device, pb.random.uniform((3,)).device) == (SECOND, "cpu")
    assert 0 < float(y.min()) < 4


@both_ways
def test_gradients_flow_back_across_copies_to_any_order(run):
    def cubes(x):
        return (pb.to_device(x, SECOND) ** 3).sum()

    def derivatives(x):
        return pb.gradient(cubes, x), pb.gradient(lambda x: pb.gradient(cubes, x).sum(), x)

    first, second = run(derivatives)(pb.asarray([1.0, 2.0], device=FIRST))
    assert devices_in([first, second]) == {FIRST}
    assert_close([first, second], [[3, 12], [6, 12]])


def test_a_value_crosses_once_for_each_destination_in_its_life(sent):
    weight = pb.compile(lambda x: x + 1)(pb.zeros((5, 5), device=FIRST))
    other = pb.compile(lambda x: x + 2)(pb.zeros((5, 5), device=SECOND))
    sent.clear()
    thrice = pb.compile(lambda: weight @ other + weight.T @ other + weight * other)
    assert float(thrice()[0, 0]) == float(thrice()[0, 0]) == 22
    assert float(pb.compile(lambda: weight - other)()[0, 0]) == -1
    assert sent == [((5, 5), SECOND)]


def test_a_dropout_mask_is_drawn_where_it_is_used_and_is_the_same_there(sent):
    dropout, x = pb.compile(nn.Dropout(0.5)), np.ones((20, 20), np.float32)
    pb.random.seed(3)
    expected = dropout(x)
    pb.random.seed(3)
    assert_equal(dropout(pb.to_device(x, SECOND)), expected)
    assert [shape for shape, _ in sent if shape] == [(20, 20)]


def test_to_device_copies_a_model_with_its_ties_buffers_and_frozen_and_lazy_parts():
    shared = nn.Linear(2, 2)
    model = nn.Sequential(shared, nn.BatchNorm(2), shared, nn.Linear(2, 2).freeze())
    model.lazy, model.setting = nn.Linear(None, 1), np.ones(2)
    moved = pb.to_device(model, SECOND)
    moved.lazy(pb.ones((1, 2)))
    assert devices_in(moved) == devices_in(copy.deepcopy(moved)) == {SECOND}
    assert devices_in(model) == {"cpu"}
    assert moved[0].weight is moved[2].weight
    assert isinstance(moved[1].running_mean, nn.Buffer) and isinstance(moved.setting, np.ndarray)
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    grads = pb.leaves(pb.gradient(lambda m: m(x).sum(), moved))
    assert not any(path.startswith("3.") for path in grads)
    assert_close(moved(x), model(x))


def test_a_copy_that_is_thrown_away_is_pointed_out():
    with pytest.warns(pb.PullbackWarning, match="to_device returns a copy"):
        pb.to_device(nn.Linear(1, 1), FIRST)


def test_a_graph_that_was_traced_elsewhere_runs_in_the_scope_of_its_call():
    graph, x = pb.graph.trace(nn.Linear(9, 9), pb.ones((9, 9))), pb.asarray(np.ones((9, 9), "f4"))
    with pb.device(SECOND):
        y = graph(x)
    assert_close(y, graph(x))
    assert y.device == y._node.value.device == SECOND


def test_a_compiled_function_follows_the_scope_and_the_device_of_its_argument():
    fresh = pb.compile(lambda: pb.ones(2) + 1)
    beside = pb.compile(lambda x: pb.ones(2, device=x.device))
    for name in ["cpu", FIRST, SECOND] * 2:
        with pb.device(name):
            assert fresh().device == name
        assert beside(pb.zeros(1, device=name)).device == name


@pytest.mark.parametrize("run", [lambda f: f, pb.compile], ids=["plain", "compiled"])
def test_a_model_split_over_three_devices_trains_as_on_one(run):
    def trained(places):
        pb.random.seed(0)
        layers = []
        for place in places:
            with pb.device(place):
                layers.append(nn.Sequential(nn.Linear(9, 9), nn.BatchNorm(9), nn.relu))
        model, optimizer = nn.Sequential(*layers), optim.SGD(lr=0.1, momentum=0.9)
        x, labels = pb.random.normal((16, 9)), pb.random.integers(0, 9, (16,))

        @run
        def step():
            grads = pb.gradient(lambda model: nn.cross_entropy(model(x), labels), model)
            optimizer.update(model, grads)
            return grads

        pb.barrier()
        return model, optimizer, [step() for _ in range(3)][-1]

    places = ["cpu", FIRST, SECOND]
    (whole, _, _), (split, optimizer, grads) = trained(["cpu"] * 3), trained(places)
    for path, tensor in pb.leaves(split).items():
        assert tensor.device == places[int(path[0])], path
        assert tensor._node.value.device == tensor.device, path
        np.testing.assert_allclose(tensor, pb.leaves(whole)[path], rtol=1e-4, atol=1e-5)
    for path, grad in pb.leaves(grads).items():
        assert devices_in([grad, optimizer.state[path]]) == {places[int(path[0])]}


def test_small_work_is_interpreted_on_any_device():
    with pb.device(FIRST), counting() as counts:
        assert float(pb.ones(3).sum()) == 3
    assert counts.compilations == 0


@pytest.mark.parametrize(
    ("name", "error", "text"),
    [
        ("cuda:0", ValueError, "called 'gpu:N'"),
        ("gpu:-1", ValueError, "A device is 'cpu'"),
        ("", ValueError, "A device is 'cpu'"),
        ("xla-cpu:8", RuntimeError, "the last is 'xla-cpu:7'"),
        (0, TypeError, "not 0"),
    ],
)
def test_a_device_that_does_not_exist_is_refused_at_once(name, error, text):
    for use in (pb.device, lambda name: pb.to_device([], name)):
        with pytest.raises(error, match=text) as raised:
            use(name)
        assert isinstance(raised.value, pb.PullbackError)


@pytest.mark.skipif(devices.default() != "cpu", reason="This machine has a GPU.")
def test_a_missing_gpu_says_what_to_install():
    with pytest.raises(pb.PullbackError, match=r'pip install "jax\[cuda13\]'):
        pb.device("gpu:0")


def output_of(code, path="", **environment):
    environment["PYTHONPATH"] = os.pathsep.join([str(path), *sys.path])
    script = f"import sys, pullback as pb\n{code}"
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True
    )
    return (done.stdout + done.stderr).strip()


@pytest.mark.skipif(devices.in_use, reason="A device is chosen or installed.")
def test_cpu_never_imports_jax_and_asking_for_a_device_without_it_says_what_to_install():
    code = """
with pb.device("cpu"):
    x = pb.compile(lambda x: x + 1)(pb.to_device(pb.ones(2), "cpu"))
print(x.device, "jax" in sys.modules)
sys.modules["jax"] = None
pb.device("gpu:0")"""
    lines = output_of(code).splitlines()
    assert lines[0] == "cpu False"
    assert lines[-1].strip().startswith('Run: pip install "jax[cuda13]')


def test_the_environment_names_the_default_device():
    code = "x = pb.compile(lambda: pb.ones(2) + 1)(); print(x.device, x._node.value.device)"
    assert output_of(code, PULLBACK_DEVICE=SECOND) == f"{SECOND} {SECOND}"
    assert "PULLBACK_DEVICE names it" in output_of(code, PULLBACK_DEVICE="cuda")


@pytest.mark.skipif(devices.in_use, reason="A device is chosen or installed.")
def test_an_installed_gpu_is_the_default_and_a_plugin_without_one_is_not(tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins" / "pretend.py").write_text("def initialize(): pass")
    code = """
print("jax" in sys.modules, pb.ones(1).device)
from pullback._backends import devices
from pullback._backends.xla import hardware
hardware.count = lambda kind: 1
devices.default.cache_clear()
print(pb.ones(1).device)"""
    assert output_of(code, tmp_path).split() == ["False", "cpu", "gpu:0"]
