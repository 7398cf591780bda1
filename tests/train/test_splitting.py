"""Accumulation and validation give what one large batch gives."""

import contextlib
import functools
import shutil
import types
from pathlib import Path

import numpy as np
import pytest

import pullback as pb
from pullback import data, nn, optim, train

_source = np.random.default_rng(0)
X = _source.normal(size=(8, 3, 2)).astype(np.float32)
LABELS = _source.integers(1, 4, size=(2, 8, 3))
LABELS[0, 1], LABELS[0, 2:6, 1:], LABELS[1, 0], LABELS[1, 5:, 0] = -100, -100, -100, -100
TARGETS = {"a": LABELS[0], "b": LABELS[1], "y": _source.normal(size=(8, 3, 4)).astype(np.float32)}
START = _source.normal(size=(2, 2, 4)).astype(np.float32)
UNEVEN, EVEN = (1, 1, 3, 3), (4, 4)
SCALE = 6
ARGS = types.SimpleNamespace(batch_size=4, width=4)

summed = functools.partial(nn.cross_entropy, reduction="sum")
each = functools.partial(nn.cross_entropy, reduction="none")


class Heads(nn.Module):
    def __init__(self):
        self.a, self.b = map(pb.asarray, START)

    def __call__(self, x):
        return {"a": x @ self.a, "b": x @ self.b, "weight": self.a}


@pb.custom_derivative
def steeper(x):
    return x


@pb.derivative_of(steeper)
def _(x):
    return steeper(x), lambda seed: 3 * seed


def count(labels):
    return (labels != -100).sum()


def squares(o, t):
    return (o["b"] - t["y"]) ** 2


def two_heads(o, t):
    return nn.cross_entropy(o["a"], t["a"]) + 0.3 * nn.cross_entropy(o["b"], t["b"], [1, 2, 3, 0.1])


def skipping_empty_heads(o, t):
    return sum(nn.cross_entropy(o[name], t[name]) for name in "ab" if count(t[name]))


def read_counts(o, t):
    return sum(summed(o[name], t[name]) / max(int(count(t[name])), 1) for name in "ab")


def in_a_loop(o, t):
    total = count_so_far = 0
    for logits, labels in zip(o["a"], t["a"], strict=True):
        total += summed(logits, labels)
        count_so_far += count(labels)
    return total / pb.maximum(count_so_far, 1)


def by_samples(o, t):
    return [nn.mse_loss(x, y) for x, y in zip(o["b"], t["y"], strict=True)]


def over_a_local(o, t):
    scale = 600
    twice = 2 * scale
    return squares(o, t).sum() / twice


def over_a_chosen_local(o, t):
    scale, unused = 100 if SCALE else 10, None
    scale *= 12
    return squares(o, t).sum() / scale + (unused or 0)


def over_a_counter(o, t):
    cells = 0
    for _ in t["y"]:
        cells += 12
    return squares(o, t).sum() / cells


def over_a_local_size(o, t):
    rows, length, _ = t["y"].shape
    cells = rows * length
    return squares(o, t).sum() / cells


def over_a_cell(scale):
    return lambda o, t: squares(o, t).sum() / (2 * scale)


def scaled(total, by):
    return total / by


def over_a_local_in_a_loop(o, t):
    total = 0
    for name in "ab":
        scale = 24
        total += (o[name] ** 2).sum() / scale
    return total


def over_each_of_some(o, t):
    total, cells = 0, 0
    for scale in (24, 48):
        cells += 12
        total += squares(o, t).sum() / scale + squares(o, t).sum() / cells
    return total


def over_an_unpacked_width(o, t):
    _, _, width = pb.tile(t["y"], (1, 1, 6)).shape
    return squares(o, t).sum() / width


def over_the_length_of(rows):
    return lambda o, t: squares(o, t).sum() / len(rows)


LOSSES = {
    "a constant in a loop": over_a_local_in_a_loop,
    "a loop over constants": over_each_of_some,
    "an unpacked width": over_an_unpacked_width,
    "a closure's length": over_the_length_of(range(24)),
    "a helper's expression": lambda o, t: scaled(squares(o, t).sum(), by=4 * SCALE),
    "a helper's length": lambda o, t: scaled(4 * squares(o, t).sum(), len(t["y"])),
    "a width that is the size": lambda o, t: squares(o, t).sum() / t["y"].shape[-1],
    "a share of the length": lambda o, t: squares(o, t).sum() / (0.7 * len(t["y"])),
    "an estimate of the whole": lambda o, t: SCALE / len(t["y"]) * squares(o, t).sum(),
    "labels' mean times the length": lambda o, t: (
        nn.cross_entropy(o["a"], abs(t["a"]) % 4) * len(t["a"])
    ),
    "covariance": lambda o, t: ((rows := o["a"].reshape(-1, 4)).T @ rows)[0].sum(),
    "mean times the size": lambda o, t: squares(o, t).mean() * t["y"].size,
    "one over a read count": lambda o, t: 1 / max(int(count(t["a"])), 1) * summed(o["a"], t["a"]),
    "loop": lambda o, t: sum(by_samples(o, t)),
    "loop and a penalty": lambda o, t: sum(by_samples(o, t), (o["weight"] ** 2).sum()),
    "loop over the length": lambda o, t: sum(by_samples(o, t)) / len(t["y"]),
    "loop of shares": lambda o, t: sum([x / len(t["y"]) for x in by_samples(o, t)]),
    "loop of functions": lambda o, t: sum(1 - pb.exp(-x) for x in by_samples(o, t)),
    "loop of own lengths": lambda o, t: sum(x.sum() / len(x) for x in squares(o, t)),
    "loop of counts": lambda o, t: sum(map(nn.cross_entropy, o["a"], t["a"])),
    "loop of slices": lambda o, t: sum(squares(o, t)[n : n + 1].mean() for n in range(len(t["y"]))),
    "loop, stacked": lambda o, t: pb.stack(by_samples(o, t)).sum(),
    "loop, stacked for a mean": lambda o, t: pb.stack(by_samples(o, t)).mean(),
    "loop with a count": in_a_loop,
    "loop over time": lambda o, t: sum(x.mean() for x in squares(o, t).swapaxes(0, 1)),
    "squared norm": lambda o, t: pb.linalg.vector_norm(o["b"] - t["y"]) ** 2,
    "cubed norm": lambda o, t: pb.linalg.vector_norm(o["b"] - t["y"], ord=3) ** 3.0,
    "squared norm over the length": lambda o, t: (
        0.5 * pb.square(pb.linalg.matrix_norm(o["b"].reshape(-1, 4))) / len(t["y"])
    ),
    "time-major sum": lambda o, t: squares(o, t).sum(-1).T.mean(0).sum(),
    "time-major mean": lambda o, t: squares(o, t).sum(-1).T.mean(1).sum(),
    "time-major, stacked": lambda o, t: (
        pb.stack([squares(o, t)[:, n].sum(-1) for n in range(3)]).mean(0).sum()
    ),
    "time-major, through a layer": lambda o, t: (
        ((o["b"].swapaxes(0, 1) @ o["weight"].T) ** 2).mean((0, 2)).sum()
    ),
    "a local constant": over_a_local,
    "a chosen constant": over_a_chosen_local,
    "a counter": over_a_counter,
    "a local size": over_a_local_size,
    "a closure's constant": over_a_cell(600),
    "a default": lambda o, t, scale=1200: squares(o, t).sum() / scale,
    "a helper's constant": lambda o, t: scaled(squares(o, t).sum(), 1200),
    "a helper's size": lambda o, t: scaled(squares(o, t).sum(), t["y"].size),
    "two heads": two_heads,
    "compiled": pb.compile(two_heads),
    "checkpointed": pb.checkpoint(two_heads),
    "a head is skipped": skipping_empty_heads,
    "a head for each position": lambda o, t: sum(
        nn.cross_entropy(o["a"][:, n], t["a"][:, n]) for n in range(3)
    ),
    "stacked": lambda o, t: pb.stack([nn.cross_entropy(o[name], t[name]) for name in "ab"]).mean(),
    "length as a tensor": lambda o, t: squares(o, t).sum() / pb.asarray(len(t["y"])),
    "sum": lambda o, t: nn.mse_loss(o["b"], t["y"], reduction="sum"),
    "sum by hand": lambda o, t: 0.5 * squares(o, t).mean(-1).sum(),
    "sum over a constant": lambda o, t: squares(o, t).sum() / 10,
    "sum and means": lambda o, t: summed(o["a"], t["a"]) - squares(o, t).mean() + two_heads(o, t),
    "penalty": lambda o, t: summed(o["a"], t["a"]) + (o["weight"] ** 2).sum() + 1,
    "sum over a multiple of the size": lambda o, t: squares(o, t).sum() / 1200,
    "sum over a setting": lambda o, t: (squares(o, t) / (2 * SCALE**2)).sum(),
    "sum over a global's length": lambda o, t: squares(o, t).sum() / len(X),
    "sum by one over the size": lambda o, t: 0.25 * squares(o, t).sum(),
    "bits": lambda o, t: squares(o, t).sum() / (t["y"].size * np.log(2)),
    "length and then a constant": lambda o, t: squares(o, t).sum() / len(t["y"]) / 0.7,
    "mean times the length": lambda o, t: squares(o, t).mean() * t["y"].shape[0],
    "length times the mean": lambda o, t: len(t["y"]) * squares(o, t).mean(),
    "a weight over the size": lambda o, t: 0.1 / t["y"].size * squares(o, t).sum(),
    "mean times a width": lambda o, t: squares(o, t).mean() * t["y"].shape[-1],
    "one over the tokens": lambda o, t: 1 / count(t["a"]) * summed(o["a"], t["a"]),
    "all but padding": lambda o, t: summed(o["a"], t["a"]) / (t["a"].size - (t["a"] < 0).sum()),
    "tokens": lambda o, t: summed(o["a"], t["a"]) / count(t["a"]),
    "guarded": lambda o, t: summed(o["a"], t["a"]) / pb.maximum(count(t["a"]), 1),
    "where": lambda o, t: pb.where(count(t["a"]) > 0, summed(o["a"], t["a"]) / count(t["a"]), 0),
    "read counts": read_counts,
    "mask": lambda o, t: (squares(o, t).sum(-1) * (m := t["a"] > 0)).sum() / (4 * m.sum() + 1e-9),
    "ratio of means": lambda o, t: each(o["b"], t["b"]).mean() / (t["b"] > 0).mean(),
    "selection": lambda o, t: squares(o, t)[t["a"] > 0].mean(),
    "normalised weights": lambda o, t: (each(o["a"], t["a"]) * ((m := t["a"] > 0) / m.sum())).sum(),
    "einsum": lambda o, t: pb.einsum("btc,btc->", o["a"], o["b"]),
    "dot product": lambda o, t: o["a"].reshape(-1) @ t["y"].reshape(-1),
    "length": lambda o, t: squares(o, t).sum() / (2 * len(t["y"])),
    "reciprocal": lambda o, t: 1 / len(t["y"]) * squares(o, t).sum(),
    "divided first": lambda o, t: (squares(o, t) / len(t["y"])).sum(),
    "mean first": lambda o, t: squares(o, t).mean(0).sum(),
    "time first": lambda o, t: squares(o, t).sum(-1).T.sum(0).mean(),
    "custom rule": lambda o, t: steeper(squares(o, t)).sum() + steeper(squares(o, t).mean()),
}


def batches(sizes):
    ends = np.cumsum(sizes)
    rows = map(slice, ends - sizes, ends)
    return [(X[n], {name: x[n] for name, x in TARGETS.items()}) for n in rows]


def learner_of(loss, sizes, **options):
    parts = batches(sizes)
    options = {"accumulate": len(sizes), "progress": False, "batch_axis": 0, **options}
    return train.Learner(Heads(), optim.SGD(1.0), loss, parts, **options)


def assert_like_one_batch(learner, loss):
    ((x, targets),) = batches((8,))
    targets = {name: pb.asarray(each) for name, each in targets.items()}
    with pb.eager():
        value, grads = pb.value_with_gradient(lambda model: loss(model(x), targets), Heads())
    assert learner.evaluate(learner.train)["loss"] == pytest.approx(float(value), rel=1e-5)
    learner.fit(epochs=1)
    assert learner.history[0]["train/loss"] == pytest.approx(float(value), rel=1e-5)
    moved = START - np.stack([learner.model.a, learner.model.b])
    np.testing.assert_allclose(moved, np.stack([grads.a, grads.b]), rtol=1e-4, atol=1e-5)


def reader(event, learner):
    if event == train.Event.AFTER_LOSS:
        learner.loss.item()


@pytest.mark.parametrize("sizes", [UNEVEN, EVEN], ids=["uneven", "even"])
@pytest.mark.parametrize("name", LOSSES)
def test_parts_give_the_loss_and_the_gradient_of_the_whole(name, sizes):
    with pb.eager():
        assert_like_one_batch(learner_of(LOSSES[name], sizes), LOSSES[name])


@pytest.mark.parametrize("callbacks", [[], [reader]], ids=["whole", "read"])
@pytest.mark.parametrize(
    "name",
    [
        "compiled",
        "checkpointed",
        "read counts",
        "length",
        "custom rule",
        "bits",
        "sum over a setting",
        "loop",
        "squared norm",
        "time-major sum",
        "a closure's constant",
    ],
)
def test_so_they_do_when_compiled(name, callbacks):
    assert_like_one_batch(learner_of(LOSSES[name], EVEN, callbacks=callbacks), LOSSES[name])


def test_a_constant_that_is_named_as_the_batch_size_makes_a_mean():
    def loss(o, t):
        return squares(o, t).sum() / ARGS.batch_size

    with pb.eager():
        assert_like_one_batch(learner_of(loss, EVEN), lambda o, t: squares(o, t).sum() / 8)
        short = learner_of(loss, (4, 3)).evaluate(batches((4, 3)))["loss"]
        ((x, targets),) = batches((7,))
        assert short == pytest.approx(float(squares(Heads()(x), targets).sum()) / 8, rel=1e-5)


def test_any_other_constant_that_equals_the_batch_size_is_a_scale():
    def loss(o, t):
        return squares(o, t).sum() / ARGS.width

    with pb.eager():
        with pytest.warns(match=r"(?s)by 4, which is also the batch's size.*test_splitting.py"):
            assert_like_one_batch(learner_of(loss, EVEN), loss)
        learner_of(loss, EVEN, accumulate=1).fit(epochs=1)
        assert_like_one_batch(learner_of(loss, (3, 1, 4)), loss)
        learner_of(loss, (4,)).fit(epochs=1)


def test_so_they_do_for_a_model_that_returns_its_loss_and_a_callback_that_adds_to_it():
    class Whole(Heads):
        def __call__(self, x, targets):
            return two_heads(super().__call__(x), targets)

    class Penalty(train.Callback):
        def after_loss(self, learner):
            learner.loss = learner.loss + (learner.model.a**2).sum()

    learner = learner_of(None, EVEN, callbacks=[Penalty()])
    learner.model = Whole()
    assert_like_one_batch(learner, lambda o, t: two_heads(o, t) + (o["weight"] ** 2).sum())


def test_a_window_of_several_terms_survives_a_restart(tmp_path):
    def crash(event, learner):
        if event == train.Event.BEFORE_BATCH and learner.batch == 1:
            raise InterruptedError

    with contextlib.suppress(InterruptedError):
        learner_of(two_heads, EVEN, callbacks=[crash], run_dir=tmp_path).fit(epochs=1)
    resumed, unbroken = learner_of(two_heads, EVEN, run_dir=tmp_path), learner_of(two_heads, EVEN)
    for learner in (resumed, unbroken):
        learner.fit(epochs=1)
    assert resumed.history == unbroken.history
    assert resumed.model.b.tolist() == unbroken.model.b.tolist()


def test_a_gradient_that_a_callback_edits_is_the_one_that_is_accumulated():
    class Edit(train.Callback):
        def after_backward(self, learner):
            learner.grads.a, learner.grads.b = 0 * learner.grads.a, 2 * learner.grads.b

    edited, plain = learner_of(two_heads, EVEN, callbacks=[Edit()]), learner_of(two_heads, (8,))
    with pb.eager():
        for learner in (edited, plain):
            learner.fit(epochs=1)
    np.testing.assert_array_equal(edited.model.a, START[0])
    np.testing.assert_allclose(edited.model.b - START[1], 2 * (plain.model.b - START[1]), atol=1e-6)


@pytest.mark.parametrize("callbacks", [[], [train.MixUp()]], ids=["plain", "mixup"])
def test_terms_with_the_same_count_share_one_backward_pass(callbacks):
    def loss(o, t):
        return nn.cross_entropy(o["a"], t["a"]) + nn.cross_entropy(o["b"], t["a"])

    def stop(event, learner):
        if event == train.Event.AFTER_BATCH:
            raise train.CancelFit

    with pb.eager():
        (learner := learner_of(loss, EVEN, callbacks=[*callbacks, stop])).fit(epochs=1)
    assert sum(map(len, learner._position.window.totals.values())) == 2


@pytest.mark.parametrize("loss", [nn.mse_loss, lambda o, t: ((o - t) ** 2).sum() / len(t)])
def test_a_mean_over_graphs_is_not_weighted_by_their_nodes(loss):
    def pooled(nodes, owners):
        return (nodes * (owners == pb.arange(2)[:, None])).sum(-1)

    graphs = [(np.ones(size), np.arange(size) % 2, np.zeros(2)) for size in (3, 7)]
    with pb.eager():
        found = train.Learner(pooled, optim.SGD(), loss).evaluate(graphs)["loss"]
    assert found == pytest.approx(np.mean(np.square([2, 1, 4, 3])))


class Recurrent(nn.Module):
    """It takes and gives `(time, samples, features)`."""

    def __init__(self, how):
        pb.random.seed(0)
        self.how, self.layer, self.cell = how, nn.GRU(2, 4), nn.GRUCell(2, 4)
        self.joint = nn.Linear(6, 4)

    def __call__(self, x):
        if self.how == "layer":
            return self.layer(x.swapaxes(0, 1))[0].swapaxes(0, 1)
        states = [pb.zeros((x.shape[1], 4))]
        for row in x:
            if self.how == "cell":
                states.append(self.cell(row, states[-1]))
            else:
                states.append(pb.tanh(self.joint(pb.concat([row, states[-1]], axis=1))))
        return pb.stack(states[1:])


@pytest.mark.parametrize("how", ["layer", "cell", "by hand"])
@pytest.mark.parametrize(
    "loss",
    [
        lambda o, t: sum(map(nn.mse_loss, o, t)),
        lambda o, t: sum(((x - y) ** 2).sum() for x, y in zip(o, t, strict=True)) / len(t),
        lambda o, t: ((o - t) ** 2).mean(0).sum(),
        lambda o, t: ((o - t) ** 2).sum() / t.shape[1],
        nn.mse_loss,
    ],
    ids=["loop of means", "loop of sums", "sum", "over the samples", "mean"],
)
def test_time_major_batches_of_a_recurrent_model_give_those_of_the_whole(how, loss):
    x, y = X.swapaxes(0, 1), TARGETS["y"].swapaxes(0, 1)
    parts = [(x[:, rows], y[:, rows]) for rows in map(slice, (0, 1, 4), (1, 4, 8))]
    model = Recurrent(how)
    learner = train.Learner(model, optim.SGD(1.0), loss, parts, accumulate=3, progress=False)
    with pb.eager():
        value, grads = pb.value_with_gradient(
            lambda m: loss(m(pb.asarray(x)), pb.asarray(y)), model
        )
    if loss is nn.mse_loss or how == "cell":
        assert learner.evaluate(parts)["loss"] == pytest.approx(float(value), rel=1e-5)
    with pb.eager():
        learner.fit(epochs=1)
    assert learner.history[0]["train/loss"] == pytest.approx(float(value), rel=1e-5)
    for path, start in pb.leaves(Recurrent(how)).items():
        moved = start - pb.leaves(model)[path]
        np.testing.assert_allclose(moved, pb.leaves(grads)[path], rtol=1e-4, atol=1e-5)


def over_time(o, t):
    return sum(map(nn.mse_loss, o, t))


def time_major(samples):
    return tuple(np.stack(field, axis=1) for field in zip(*samples, strict=True))


class Along(nn.Module):
    """A model with no recurrence, which may work along the first axis in some other way."""

    def __init__(self, how):
        pb.random.seed(0)
        self.how, self.layer, self.convolution = how, nn.Linear(2, 4), nn.Conv1d(4, 4, 3, padding=1)

    def __call__(self, x):
        x = self.layer(x)
        if self.how == "convolution":
            return self.convolution(x.swapaxes(0, 1)).swapaxes(0, 1)
        if self.how == "attention":
            heads = x.swapaxes(0, 1)[:, None]
            return nn.attention(heads, heads, heads)[:, 0].swapaxes(0, 1)
        return x


@pytest.mark.parametrize(
    "loss", [over_time, nn.mse_loss, lambda o, t: ((o - t) ** 2).mean(0).sum()]
)
@pytest.mark.parametrize("how", ["convolution", "attention", "loader", "stated"])
def test_so_do_those_of_any_model_if_it_or_the_data_shows_the_axis(how, loss):
    samples = list(zip(X[:7], TARGETS["y"][:7], strict=True))
    parts = data.Loader(samples, 5, collate=time_major)
    parts, model = parts if how == "loader" else list(parts), Along(how)
    learner = train.Learner(model, optim.SGD(), loss, batch_axis=1 if how == "stated" else None)
    x, y = map(pb.asarray, time_major(samples))
    with contextlib.nullcontext() if loss is over_time else pb.eager():
        found = learner.evaluate(parts)["loss"]
    with pb.eager():
        assert found == pytest.approx(float(loss(model(x), y)), rel=1e-5)


def test_a_time_major_batch_that_is_square_by_chance_is_like_those_before_it():
    samples, model = list(zip(X, TARGETS["y"], strict=True)), Along(None)
    loader = data.Loader(samples, 5, collate=time_major)  # The last has 3 samples of 3 steps.
    x, y = map(pb.asarray, time_major(samples))
    with pb.eager():
        found = train.Learner(model, optim.SGD(), over_time).evaluate(loader)["loss"]
        assert found == pytest.approx(float(over_time(model(x), y)), rel=1e-5)


def test_a_sum_that_may_be_over_time_is_over_samples_and_warns_if_the_weights_depend_on_it():
    model, x, y = Along(None), X, TARGETS["y"]
    parts = [(x[:4], y[:4]), (x[4:], y[4:])]
    learner = train.Learner(model, optim.SGD(0.0), over_time, parts, progress=False)
    with pb.eager():
        expected = pytest.approx(float(over_time(model(x), y)), rel=1e-5)
        learner.fit(epochs=1)
        learner.accumulate = 2
        assert learner.evaluate(parts)["loss"] == expected
        with pytest.warns(match="batch_axis=1 if the batches are time-major"):
            learner.fit(epochs=2)
        learner.train = data.Loader((x, y), 3)
        learner.fit(epochs=3)
    assert [row["train/loss"] for row in learner.history] == [expected] * 3
    with pytest.raises(ValueError, match="batch_axis must be 0, 1 or None"):
        train.Learner(model, optim.SGD(), batch_axis=2)


@pytest.mark.parametrize("size", [1, 3], ids=["one", "as many as steps"])
def test_a_recurrent_layer_does_not_make_an_ordinary_batch_time_major(size):
    def loss(o, t):
        return sum(map(nn.mse_loss, o, t))

    layer, x, y = nn.LSTM(2, 4), X[:6], TARGETS["y"][:6]
    learner = train.Learner(lambda x: layer(x)[0], optim.SGD(), loss)
    with pb.eager():
        expected = float(loss(layer(x)[0], y))
    assert learner.evaluate(data.Loader((x, y), size))["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_long_chain_of_terms_is_split_without_recursion():
    def loss(o, t):
        return sum([squares(o, t).sum()] * 1500) / 1500.5

    with pb.eager():
        assert_like_one_batch(learner_of(loss, EVEN), loss)


def test_a_window_and_sums_of_version_1_go_on(tmp_path):
    """The sample was saved after two of the four batches."""
    source = np.random.default_rng(0)
    x, labels = source.normal(size=(12, 3)).astype(np.float32), source.integers(0, 3, 12)
    labels[[0, 1, 5]] = -100

    def fitted(run_dir):
        pb.random.seed(0)
        parts = nn.Linear(3, 3), optim.Adam(0.1), nn.cross_entropy, data.Loader((x, labels), 3)
        heard = []
        options = {"metrics": [train.accuracy, train.F1()], "accumulate": 4, "progress": False}
        callbacks = [lambda event, _: heard.append(event)]
        learner = train.Learner(*parts, callbacks=callbacks, run_dir=run_dir, **options)
        learner.fit(epochs=1)
        return learner, heard.count(train.Event.AFTER_BATCH)

    (tmp_path / "snapshots").mkdir()
    sample = Path(__file__).with_name("window-version-1.safetensors")
    shutil.copy(sample, tmp_path / "snapshots/run-000001-step-0.safetensors")
    (resumed, batches_left), (unbroken, _) = fitted(tmp_path), fitted(None)
    assert batches_left == 2
    assert resumed.history[0] == pytest.approx(unbroken.history[0])
    np.testing.assert_allclose(resumed.grads.weight, unbroken.grads.weight, rtol=1e-5)
