import io

import numpy as np
import pytest
from PIL import Image

import pullback as pb
from pullback import nn, train
from tests.train.callbacks.toy import BATCHES, Line, descent, gradient, learner_with


def network():
    pb.random.seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.relu, nn.Dropout(0.5), nn.Linear(8, 1))


def weights_of(learner):
    return {path: x.tolist() for path, x in pb.leaves(learner.model).items()}


def test_the_search_follows_descent_at_rising_rates_until_it_diverges():
    search = train.find_learning_rate(learner_with(), start=1e-3, end=100, steps=60)
    weight, losses = np.zeros((3, 1)), []
    for step, rate in enumerate(np.geomspace(1e-3, 100, 60)[: len(search.rates)]):
        x, y = BATCHES[step % 4]
        losses.append(np.mean((x @ weight - y) ** 2))
        weight -= rate * gradient(weight, x, y)
        smoothed = np.average(losses, weights=0.8 ** np.arange(step + 1)[::-1])
        assert search.rates[step] == pytest.approx(rate)
        if rate < 1:  # Beyond that, rounding errors grow.
            assert search.losses[step] == pytest.approx(smoothed, rel=1e-3)
    assert len(search.rates) < 60
    assert search.losses[-1] > search.losses[0]
    assert 0.01 < search.suggestion < 0.5
    (axes,) = search.plot().axes
    assert (axes.get_xscale(), list(axes.lines[0].get_ydata())) == ("log", search.losses)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_search_leaves_no_trace(tmp_path, capsys, accumulate):
    class Growing(train.Callback):
        def __init__(self):
            self.steps = []

        def after_loss(self, learner):
            self.steps.append(learner.step)
            learner.loss = learner.loss * (1 + len(self.steps) / 100)

    def script(search, **options):
        model, extras = network(), [Growing(), train.WeightAverage(0.9), train.EarlyStopping()]
        learner = learner_with(*extras, model=model, lr=0.01, accumulate=accumulate, **options)
        if search:
            assert len(train.find_learning_rate(learner, end=0.1, steps=20).rates) == 20
            assert (capsys.readouterr().out, list(tmp_path.iterdir())) == ("", [])
        learner.fit(epochs=2)
        return weights_of(learner), learner.history

    assert script(True, run_dir=tmp_path, progress=True) == script(False)


@pytest.mark.draws
def test_statistics_are_those_of_numpy(tmp_path):
    statistics = train.Statistics(train.Every(steps=3))
    learner_with(statistics, model=nn.Sequential(Line()), run_dir=tmp_path).fit(epochs=2)
    weights = descent(6)
    for place, step in enumerate([3, 6]):
        x, y = BATCHES[(step - 1) % 4]
        for kind, path, values in [
            ("activations", "0", x @ weights[step - 1]),
            ("parameters", "0.weight", weights[step - 1]),
            ("gradients", "0.weight", gradient(weights[step - 2], x, y)),
        ]:
            found = {name: points[place] for name, points in statistics.series[kind][path].items()}
            expected = {"step": step, "mean": values.mean(), "std": values.std(), "zeros": 0}
            assert found == pytest.approx(expected, rel=1e-4)
    assert Image.open(io.BytesIO((tmp_path / "statistics.png").read_bytes())).format == "PNG"


def test_statistics_change_nothing_in_training():
    class Counting(nn.Module):
        def __init__(self):
            self.inner, self.calls = network(), nn.Buffer(pb.zeros(()))

        def __call__(self, x):
            self.calls = self.calls + 1
            train.report(calls=self.calls)
            return self.inner(x)

    statistics = train.Statistics(train.Every(steps=1, epochs=1))
    results = []
    for callbacks in [[statistics], []]:
        learner = learner_with(*callbacks, model=Counting(), lr=0.01)
        learner.fit(epochs=3)
        results.append((weights_of(learner), learner.history))
    assert results[0] == results[1]
    activations = statistics.series["activations"]
    assert list(activations) == ["inner.0", "inner.2", "inner.3"]
    assert 0.6 < np.mean(activations["inner.2"]["zeros"]) < 0.9  # Relu, then dropout.


def test_a_long_run_keeps_a_bounded_number_of_even_samples():
    statistics = train.Statistics(train.Every(steps=1))
    learner_with(statistics).fit(steps=600)
    assert statistics.series["parameters"]["weight"]["step"] == list(range(4, 601, 4))


def test_there_is_no_plot_before_a_sample():
    with pytest.raises(pb.PullbackError, match="no statistics yet"):
        train.Statistics().plot()
