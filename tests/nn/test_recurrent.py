import numpy as np
import pytest

import pullback as pb
from pullback import nn
from tests.helpers import assert_close, counting, values_of

X = np.random.default_rng(0).normal(size=(3, 4, 2)).astype(np.float32)
LENGTHS = [4, 2, 0]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def halves(cell, x, h):
    weights = {name: np.asarray(value) for name, value in pb.leaves(cell).items()}
    return (v @ weights[f"weight_{s}"] + weights[f"bias_{s}"] for v, s in [(x, "ih"), (h, "hh")])


def test_cells_equal_their_formulas():
    x, (h, c) = X[:, 0], np.random.default_rng(1).normal(size=(2, 3, 5)).astype(np.float32)
    cell = nn.RNNCell(2, 5, nonlinearity="relu")
    assert_close(cell(x, h), np.maximum(0, sum(halves(cell, x, h))))

    cell = nn.LSTMCell(2, 5)
    i, f, g, o = np.split(sum(halves(cell, x, h)), 4, axis=-1)
    kept = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    assert_close(pb.stack(cell(x, (h, c))), [sigmoid(o) * np.tanh(kept), kept])

    cell = nn.GRUCell(2, 5)
    (r, z, n), (of_r, of_z, of_n) = (np.split(part, 3, axis=-1) for part in halves(cell, x, h))
    z, n = sigmoid(z + of_z), np.tanh(n + sigmoid(r + of_r) * of_n)
    assert_close(cell(x, h), (1 - z) * n + z * h)


def by_hand(layer, x):
    """The last outputs and states of two bidirectional layers, by calling their cells in loops."""
    steps, ends = [x[:, n] for n in range(x.shape[1])], []
    for pair in (layer.cells[:2], layer.cells[2:]):
        both = []
        for cell, way in zip(pair, (1, -1), strict=True):
            state, outputs = None, []
            for step in steps[::way]:
                state = cell(step, state)
                outputs.append(state[0] if isinstance(state, tuple) else state)
            both.append(outputs[::way])
            ends.append(outputs[-1])
        steps = [pb.concat(each, axis=-1) for each in zip(*both, strict=True)]
    return pb.stack(steps, axis=1), pb.stack(ends)


@pytest.mark.parametrize("make", [nn.RNN, nn.LSTM, nn.GRU])
def test_a_stack_and_its_gradients_equal_loops_over_its_cells(make):
    layer = make(None, 3, num_layers=2, bidirectional=True)

    def scanned(layer, x):
        outputs, state = layer(x)
        return outputs, state[0] if make is nn.LSTM else state  # The cell state goes unused.

    def measured(run):
        results, pullback = pb.value_with_pullback(run, layer, X)
        return results, pullback(pb.map_leaves(pb.cos, results))

    actual = pb.compile(measured)(scanned)
    with pb.eager():
        expected = pb.leaves(measured(by_hand))
    assert pb.leaves(actual).keys() == expected.keys()
    for path, value in pb.leaves(actual).items():
        assert_close(value, expected[path], 1e-4)


def test_with_lengths_each_sequence_is_as_if_alone_whatever_its_padding():
    layer, x = nn.LSTM(2, 3, bidirectional=True), X.copy()
    x[1, 2:] = x[2] = np.nan
    start = tuple(pb.random.normal((2, 3, 3)) for _ in "hc")
    (outputs, end), pullback = pb.value_with_pullback(lambda m: m(x, start, lengths=LENGTHS), layer)
    grads = pullback((pb.ones_like(outputs), pb.map_leaves(pb.ones_like, end)))
    assert all(np.isfinite(grad).all() for grad in values_of(grads).values())
    for n, length in enumerate(LENGTHS):
        alone, its_end = layer(X[[n], :length], tuple(part[:, [n]] for part in start))
        assert_close(outputs[n], np.pad(alone[0], [(0, 4 - length), (0, 0)]))
        assert_close(pb.stack(end)[:, :, [n]], pb.stack(its_end))


def test_a_state_carries_a_sequence_on():
    layer = nn.GRU(2, 3, num_layers=2, bias=False)
    first, state = layer(X[:, :1])
    assert_close(pb.concat([first, layer(X[:, 1:], state)[0]], axis=1), layer(X)[0])


class Total(nn.Module):
    """Its state is the running sum of a lazy layer's outputs, and a count of the steps."""

    def __init__(self):
        self.linear = nn.Linear(None, 1, bias=False)

    def initial_state(self, batch_size):
        return {"sum": pb.zeros((batch_size, 1)), "steps": pb.zeros(batch_size, dtype=pb.int64)}

    def __call__(self, x, state):
        return {"sum": state["sum"] + self.linear(x), "steps": state["steps"] + 1}


def test_any_cell_runs_and_learns():
    layer, within = nn.Recurrent(Total()), (np.arange(4) < np.c_[LENGTHS])[..., None]

    def total(layer):
        outputs, state = layer(X, lengths=LENGTHS)
        return state["sum"].sum(), (outputs, state["steps"])

    (_, (outputs, steps)), grads = pb.value_with_gradient(total, layer, has_aux=True)
    assert steps.tolist() == LENGTHS
    assert_close(outputs, np.cumsum(layer.cells[0].linear(X), axis=1) * within)
    assert_close(grads.cells[0].linear.weight[:, 0], (X * within).sum((0, 1)))


def test_cells_of_different_kinds_stack():
    layer = nn.Recurrent((nn.GRUCell(2, 3), nn.LSTMCell(2, 1)), lambda x, state: state + x)
    outputs, state = layer(X, [None, None, pb.zeros((3, 4))])
    assert_close(outputs, np.cumsum(nn.Recurrent(layer.cells[:2])(X)[0], axis=1))
    assert [x.shape for x in pb.leaves(state).values()] == [(3, 3), (3, 1), (3, 1), (3, 4)]


def test_a_subclass_that_overrides_the_call_is_called():
    class Halved(nn.GRUCell):
        def __call__(self, x, state=None):
            return super().__call__(x, state) / 2

    cell = Halved(2, 3)
    assert_close(nn.Recurrent(cell)(X[:, :2])[1], cell(X[:, 1], cell(X[:, 0])))


def test_dropout_acts_between_layers_in_training():
    assert nn.GRU(2, 3, dropout=1)(X)[0].all()
    layer = nn.GRU(2, 3, num_layers=2, dropout=1)
    assert_close(layer(X)[0], layer(-X)[0])
    assert layer.eval()(X)[0].tolist() != layer(-X)[0].tolist()


def test_a_lazy_layer_gets_the_weights_that_its_size_would_have_given():
    def weights(size):
        pb.random.seed(1)
        (layer := nn.LSTM(size, 3, bidirectional=True))(X)
        return values_of(layer)

    assert weights(None) == weights(2)


def test_other_lengths_need_no_other_program_and_too_long_a_one_is_an_error():
    step = pb.compile(nn.RNN(2, 3))
    step(X, lengths=np.array(LENGTHS))
    with counting() as counted:
        step(X, lengths=np.array([1, 3, 4]))
    assert (counted.traces, counted.compilations, counted.compiled_runs) == (0, 0, 1)
    with pytest.raises(IndexError, match="Length 5 is out of range: it must be from 0 to 4"):
        step(X, lengths=np.array([1, 5, 4]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.LSTM(5, 3)(X), r"expects 5 features .* \(3, 4, 2\)"),
        (lambda: nn.LSTM(2, 3)(X[0]), r"use x\[None\]"),
        (lambda: nn.LSTM(2, 3)(X[None]), r"\(1, 3, 4, 2\)"),
        (lambda: nn.LSTM(2, 3)(X, pb.zeros((2, 1, 3, 3))), r"a pair \(h, c\)"),
        (lambda: nn.GRU(2, 3)(X, pb.zeros((3, 3))), r"must be \(1, 3, 3\), not \(3, 3\)"),
        (lambda: nn.GRU(2, 3)(X, lengths=[1, 2]), r"needs lengths of \(3,\)"),
        (lambda: nn.GRU(2, 3)(X, lengths=[1.0, 2, 3]), "length takes integers"),
        (lambda: nn.GRU(2, 3, batch_first=False), "batch_first cannot be False"),
        (lambda: nn.GRU(2, 3, num_layers=0), "num_layers must be at least 1"),
        (lambda: nn.RNN(2, 3, nonlinearity="gelu"), "nonlinearity must be one of"),
        (lambda: nn.Recurrent(nn.GRUCell), "must be a cell"),
        (lambda: nn.Recurrent(lambda x, state: x)(X), "initial_state"),
        (lambda: nn.Recurrent(lambda x, state: None)(X, pb.zeros(3)), "return its next state"),
        (lambda: nn.Recurrent(Total(), Total())(X, [None]), "each of 2 cells"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(pb.PullbackError, match=message):
        call()
