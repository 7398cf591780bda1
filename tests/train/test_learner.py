import numpy as np
import pytest

import pullback as pb
from pullback import data, nn, optim, train
from tests.train.toy import (
    Scale,
    at,
    batches_of,
    classifier,
    network,
    outcome,
    samples,
    scalar_learner,
)


def gradients_at(event, *groups, **options):
    seen = []
    spy = at(event, lambda learner: seen.append(float(learner.grads.w)))
    scalar_learner(*groups, callbacks=[spy], **options).fit(epochs=1)
    return seen


@pytest.mark.parametrize("as_source", [list, iter])
def test_accumulation_weights_by_samples_and_counts_a_short_window_by_its_size(as_source):
    groups = [1], [3, 5, 7], [2, 4]
    for event, expected in [("before_step", [4, 3]), ("after_backward", [1, 5, 3])]:
        assert gradients_at(event, train=as_source(batches_of(*groups)), accumulate=2) == expected


@pytest.mark.parametrize("ignored", [-100, 0])
@pytest.mark.parametrize("weight", [None, (0.01, 0.02, 0.3)])
def test_accumulation_and_means_weight_by_counted_labels(ignored, weight):
    inputs, labels = samples(6)[0], np.array([1, ignored, ignored, 2, 1, 2])

    def fitted(size, accumulate):
        pb.random.seed(0)
        learner = train.Learner(
            nn.Linear(4, 3),
            optim.SGD(lr=1.0),
            lambda x, targets: nn.cross_entropy(x, targets, weight, ignore_index=ignored),
            data.Loader((inputs, labels), batch_size=size),
            accumulate=accumulate,
            progress=False,
        )
        learner.fit(epochs=1)
        return np.asarray(learner.model.weight), learner.history[0]["train/loss"]

    for size, accumulate in [(3, 2), (1, 6)]:
        for parts, whole in zip(fitted(size, accumulate), fitted(6, 1), strict=True):
            np.testing.assert_allclose(parts, whole, atol=1e-6)


def test_class_weights_count_in_the_mean_loss_but_not_in_metrics():
    logits, labels = np.log([[0.8, 0.2], [0.8, 0.2], [0.6, 0.4]]), np.array([0, 1, 0])
    learner = train.Learner(
        nn.Identity(),
        optim.SGD(),
        lambda outputs, targets: nn.cross_entropy(outputs, targets, [1, 8]),
        metrics=[train.accuracy],
    )
    means = learner.evaluate(data.Loader((logits, labels), batch_size=2))
    assert means == pytest.approx({"loss": -np.log(0.8 * 0.2**8 * 0.6) / 10, "accuracy": 2 / 3})


def test_history_holds_true_means_as_python_numbers():
    def square(outputs, targets):
        return (outputs**2).mean()

    learner = scalar_learner([1], [3, 5, 7], lr=0, valid=batches_of([2, 2], [8]), metrics=[square])
    learner.fit(epochs=1)
    (row,) = learner.history
    means = {"train/loss": 4, "train/square": 21, "valid/loss": 4, "valid/square": 24}
    assert row == pytest.approx({"epoch": 1, "step": 2, **means})
    assert {type(value) for value in row.values()} == {int, float}


def test_an_accumulating_metric_gets_its_sums_over_the_pass():
    class Ratio:
        name = "ratio"

        def sums(self, outputs, targets):
            return {"total": outputs.sum(), "large": (outputs > 4).sum()}

        def result(self, sums):
            return sums["total"] / sums["large"]

    learner = scalar_learner([1], [3, 5, 7], lr=0, metrics=[Ratio()])
    learner.fit(epochs=2)
    assert [row["train/ratio"] for row in learner.history] == [8, 8]


class Stream:
    def __iter__(self):
        return ((np.float32(x), np.float32(0)) for x in range(7))


def test_a_stream_without_a_length_trains_and_validates():
    validations = []
    learner = scalar_learner(
        train=data.Loader(Stream(), batch_size=3),
        valid=batches_of([1]),
        callbacks=[at("after_validate", validations.append)],
    )
    learner.fit(epochs=2)
    assert (learner.step, len(validations)) == (6, 2)


def test_a_generator_that_is_empty_in_the_second_epoch_is_an_error():
    with pytest.raises(ValueError, match=r"(?s)no batches in epoch 2.*only once"):
        scalar_learner(train=iter(batches_of([1]))).fit(epochs=2)


def test_fits_in_pieces_equal_one_fit():
    whole = classifier(accumulate=2)
    whole.fit(epochs=3)
    pieces = classifier(accumulate=2)
    pieces.fit(steps=3)
    assert (pieces.step, pieces.epoch, pieces.history) == (3, 0, [])
    pieces.model.eval()
    pieces.fit(steps=5)
    assert pieces.epoch == 1
    pieces.evaluate()
    pieces.fit(more_epochs=2)
    assert outcome(pieces) == outcome(whole)


def test_a_paused_generator_loses_no_batch():
    learner = scalar_learner(train=(batch for batch in batches_of([1], [10], [100], [1000])))
    learner.fit(steps=1)
    learner.fit(steps=3)
    assert float(learner.model.w) == 1 - 111


class Pair(nn.Module):
    def __init__(self):
        self.w = pb.asarray(1.0)

    def __call__(self, a, b):
        return self.w * (a - b)


A, B, LABEL = (np.array(values, np.float32) for values in ([5, 9], [1, 3], [3, 3]))


@pytest.mark.parametrize(
    ("batch", "unlabelled", "options"),
    [
        ((A, B, LABEL), (A, B), {}),
        ([A, B, LABEL], [A, B], {}),
        ({"b": B, "label": LABEL, "a": A}, {"b": B, "a": A}, {}),
        ({"b": B, "y": LABEL, "a": A}, {"b": B, "a": A}, {"targets": "y"}),
    ],
)
def test_batches_go_by_position_or_by_name(batch, unlabelled, options):
    learner = train.Learner(Pair(), optim.SGD(lr=0), nn.mse_loss, [batch], **options)
    for _ in range(2):  # Before training, and after it.
        assert learner.predict([batch, unlabelled]).tolist() == [4, 6, 4, 6]
        learner.fit(more_epochs=1)
    assert learner.history[0]["train/loss"] == (1 + 9) / 2


@pytest.mark.parametrize("batch", [(A, LABEL), {"x": A, "label": LABEL}])
def test_without_a_loss_function_the_model_returns_the_loss(batch):
    class Whole(Scale):
        def __call__(self, x, label):
            return (self.w * x * label).mean()

    learner = train.Learner(Whole(), optim.SGD(lr=1), None, [batch], progress=False)
    learner.fit(epochs=1)
    assert (learner.history[0]["train/loss"], float(learner.model.w)) == (21, 1 - 21)


def test_evaluate_and_predict_agree_with_numpy_and_leave_the_mode():
    learner = classifier()
    learner.fit(epochs=1)
    inputs, labels = samples(10)
    w1, b1, w2, b2 = map(np.asarray, pb.leaves(learner.model).values())
    logits = np.maximum(inputs @ w1 + b1, 0) @ w2 + b2
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(10), labels]
    expected = {"loss": losses.mean(), "accuracy": (logits.argmax(1) == labels).mean()}
    assert learner.evaluate(data.Loader((inputs, labels), 4)) == pytest.approx(expected, abs=1e-6)
    np.testing.assert_allclose(learner.predict(data.Loader((inputs,), 4)), logits, atol=1e-6)
    assert learner.model.training


def test_predict_joins_each_part_of_a_structured_output():
    class Two(Scale):
        def __call__(self, x):
            return {"same": x, "twice": 2 * x}

    joined = train.Learner(Two(), optim.SGD()).predict([A, B])
    assert {k: x.tolist() for k, x in joined.items()} == {
        "same": [5, 9, 1, 3],
        "twice": [10, 18, 2, 6],
    }


@pytest.mark.parametrize("event", ["after_loss", "after_step", "after_batch", "after_validate"])
def test_a_callback_may_evaluate_without_disturbing_the_run(event):
    plain, results = classifier(), []
    plain.fit(epochs=1)
    nosy = classifier(None, at(event, lambda learner: results.append(learner.evaluate())))
    nosy.fit(epochs=1)
    assert outcome(nosy) == outcome(plain)
    assert results[-1]["loss"] == plain.history[0]["valid/loss"]


def test_a_long_session_of_many_shapes_and_learners_gives_no_notice(recwarn):
    learner = classifier()
    for size in range(1, 11):
        learner.evaluate(data.Loader(samples(size), size))
        classifier(model=lambda size=size: network(size), accumulate=2).fit(steps=1)
    assert not recwarn.list


def test_a_part_in_evaluation_mode_stays_so_while_the_rest_trains():
    modes = set()
    spy = at("after_forward", lambda x: modes.add((x.model.training, x.model[2].training)))
    learner = classifier(None, spy)
    learner.model[2].eval()
    learner.fit(epochs=2)
    assert modes == {(True, False), (False, False)}


@pytest.mark.parametrize("steps_before", [0, 3])
def test_an_isolated_trial_leaves_no_trace(tmp_path, steps_before):
    def made(run_dir):
        return classifier(run_dir, optimizer=optim.Adam(lr=lambda updates: 0.1 / (1 + updates)))

    plain = made(None)
    plain.fit(epochs=2)
    tried = made(tmp_path)
    if steps_before:
        tried.fit(steps=steps_before)
    files = set(tmp_path.rglob("*"))
    with tried.isolated():
        tried.optimizer.lr = 5.0
        tried.fit(epochs=3)
        assert tried.step == 30
    assert set(tmp_path.rglob("*")) == files
    tried.fit(epochs=2)
    assert outcome(tried) == outcome(plain)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: scalar_learner([1]).fit(), "how long"),
        (lambda: scalar_learner([1]).fit(epochs=-1), "epochs"),
        (lambda: scalar_learner([1]).fit(epochs=1, more_epochs=1), "not both"),
        (lambda: scalar_learner(train=None).fit(1), "no data"),
        (lambda: scalar_learner().fit(1), "no batches in epoch 1"),
        (lambda: scalar_learner(train=samples()), "data.Loader"),
        (lambda: scalar_learner([1], accumulate=0), "accumulate"),
        (lambda: scalar_learner(train=[{"x": A}]).fit(1), "no 'label'"),
        (lambda: scalar_learner(train=[(A,)]).fit(1), "no targets"),
        (lambda: scalar_learner([1], metrics=[train.accuracy] * 2), "named 'accuracy'"),
        (lambda: scalar_learner([1, 2], metrics=[lambda y, _: y]).fit(1), "batch's mean"),
        (lambda: scalar_learner([1], callbacks=[train.Snapshots()]).fit(1), "run_dir"),
        (lambda: scalar_learner([1], callbacks=[lambda _, x: x.fit(2)]).fit(1), "already training"),
        (lambda: train.Learner(Scale(), optim.SGD), "optimizer"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(pb.PullbackError, match=message):
        mistake()


def test_a_dict_without_the_targets_item_is_named_before_the_model_sees_it():
    with pytest.raises(pb.PullbackError, match=r"no 'label'.*\['x', 'y'\]"):
        scalar_learner(train=[{"x": A, "y": B}]).fit(1)
