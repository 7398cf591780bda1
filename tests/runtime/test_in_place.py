"""A repeated step overwrites its state, and nobody can tell."""

import copy
import itertools
import signal
import types

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from pullback._backends.running import Native
from pullback._runtime import transaction
from tests.helpers import assert_equal, counting, values_of

Y = np.array([0, 1])


def address(tensor):
    return tensor._node.value.view().ctypes.data


@pytest.fixture(params=["replayed", "followed"])
def training(request):
    """A step that has run a few times, and all of its state."""
    model, optimizer, calls = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), optim.Adam(0.1), []

    def replayed(labels):
        grads = pb.gradient(lambda model: nn.cross_entropy(model(x), labels), model)
        optimizer.update(model, grads)

    def followed(labels):
        calls.append(None)
        replayed(labels)

    x, step = pb.ones((2, 3)), pb.compile(replayed if request.param == "replayed" else followed)
    for _ in range(6):
        step(Y)
    return step, [model, optimizer.state, optimizer]


def test_weights_and_state_stay_where_they_are(training):
    step, (*state, _) = training
    before, places = values_of(state), list(map(address, pb.leaves(state).values()))
    step(Y)
    assert list(map(address, pb.leaves(state).values())) == places
    assert all(before[path] != after for path, after in values_of(state).items())


@pytest.mark.parametrize(
    "hold",
    [
        lambda x: +x,
        lambda x: x.copy(),
        lambda x: x.T.T,
        lambda x: x * 1,
        lambda x: x[...],
        copy.copy,
        copy.deepcopy,
        np.asarray,
        np.from_dlpack,
    ],
)
def test_a_held_copy_keeps_its_value(training, hold):
    step, (model, *_) = training
    expected = model[0].weight.tolist()
    held = hold(model[0].weight)
    step(Y), step(Y)
    assert held.tolist() == expected != model[0].weight.tolist()


def test_a_pullback_keeps_the_weights_that_it_was_made_with(training):
    step, (model, *_) = training
    expected = np.asarray(model[0].weight).sum(axis=1)
    _, pullback = pb.value_with_pullback(lambda x: model[0](x).sum(), pb.ones(3))
    step(Y)
    np.testing.assert_allclose(np.asarray(pullback(pb.asarray(1.0))), expected, rtol=1e-5)


def test_a_failed_step_changes_nothing(training):
    step, (*state, optimizer) = training
    before = values_of(state), optimizer.updates
    with pytest.raises(IndexError):
        step(np.array([0, 2]))
    assert (values_of(state), optimizer.updates) == before


@pytest.mark.parametrize("moment", ["before", "within"])
def test_an_interrupted_step_is_undone_or_whole(training, monkeypatch, moment):
    step, (*state, optimizer) = training
    before, start = values_of(state), Native.start

    def interrupted(self, inputs):
        values, commit = start(self, inputs)
        if moment == "before":
            signal.raise_signal(signal.SIGINT)
        return values, lambda elsewhere: (signal.raise_signal(signal.SIGINT), commit(elsewhere))[1]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Native, "start", interrupted)
        step(Y)
    changed = {after != before[path] for path, after in values_of(state).items()}
    assert (changed, optimizer.updates) == (({False}, 6) if moment == "before" else ({True}, 7))


@pytest.mark.parametrize("swap", [1, 2])
def test_ctrl_c_while_its_handler_is_swapped_leaves_the_next_one_working(training, swap):
    (step, _), real, swaps = training, transaction._signal, itertools.count(1)

    def interrupted(number, handler):
        replaced = real.signal(number, handler)
        if next(swaps) == swap:
            signal.raise_signal(signal.SIGINT)
        return replaced

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stand_in = types.SimpleNamespace(signal=interrupted, getsignal=real.getsignal)
        patch.setattr(transaction, "_signal", stand_in)
        step(Y)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with pytest.raises(KeyboardInterrupt):
        transaction.Patient(signal.default_int_handler)(signal.SIGINT, None)


def test_a_row_is_written_in_place_with_no_compilation():
    buffer, expected = pb.zeros((100_000, 4)), np.zeros((100_000, 4), np.float32)
    pb.barrier()
    place = address(buffer)
    with counting() as counted:
        for row in range(0, 100, 7):
            buffer[row] = expected[row] = np.arange(4.0) + row
            pb.barrier()
    assert (address(buffer), counted.compilations) == (place, 0)
    assert_equal(buffer, expected)


@pytest.mark.parametrize("hold", [lambda x: +x, lambda x: x[:], lambda x: x + 0, np.asarray])
def test_writing_a_row_leaves_a_held_copy_alone(hold):
    buffer = pb.asarray(np.zeros((100_000, 2), np.float32))
    held = hold(buffer)
    buffer[3] = 1
    assert (float(held.sum()), float(buffer.sum())) == (0, 2)


def test_a_compiled_function_writes_any_row_with_one_program():
    buffer, rows = pb.asarray(np.zeros((50_000, 2), np.float32)), iter(range(50))

    @pb.compile
    def store(row):
        buffer[next(rows)] = row

    with counting() as counted:
        for number in range(50):
            store(np.full(2, number, np.float32))
    assert counted.compilations <= 1 and buffer[:50, 1].tolist() == list(range(50))
