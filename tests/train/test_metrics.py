import contextlib
import functools
import json

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics as oracle

import pullback as pb
from pullback import data, nn, optim, train

SCORES = [
    (train.Precision, oracle.precision_score),
    (train.Recall, oracle.recall_score),
    (train.F1, oracle.f1_score),
    (train.IoU, oracle.jaccard_score),
]


class Identity(nn.Module):
    def __call__(self, x):
        return x


def measured(metric, outputs, targets, loss=lambda x, _: x.mean(), **options):
    """Evaluate in batches of unequal size."""
    loader = data.Loader((outputs, targets), batch_size=16)
    learner = train.Learner(Identity(), optim.SGD(), loss, loader, metrics=[metric], **options)
    _, value = learner.evaluate(loader).values()
    return value


def classified(classes, shape=(53,)):
    source = np.random.default_rng(classes)
    labels = source.integers(classes, size=shape)
    logits = source.normal(size=(*shape, classes)) + np.eye(classes)[labels]
    return logits.astype(np.float32), labels


def test_accuracy_takes_class_numbers_or_probabilities():
    logits, labels = classified(4)
    expected = oracle.accuracy_score(labels, logits.argmax(-1))
    assert measured(train.accuracy, logits, labels) == pytest.approx(expected)
    assert measured(train.accuracy, logits, np.eye(4)[labels]) == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [int, float, bool])
@pytest.mark.parametrize(("logits", "labels"), [(-1, -1), ((-1, 1), -1), ((-1, 1), (-1, 1))])
def test_one_logit_a_sample_means_two_classes(logits, labels, dtype):
    scores, truth = np.array([2.0, -1, 0.5, -3, 1]), np.array([1, 0, 0, 1, 1])
    given = scores.reshape(logits), truth.astype(dtype).reshape(labels)
    assert float(train.accuracy(*given)) == pytest.approx(3 / 5)
    assert measured(train.F1(), *given) == pytest.approx(oracle.f1_score(truth, scores > 0))


@pytest.mark.parametrize("k", [1, 3])
def test_top_k_accuracy(k):
    logits, labels = classified(6)
    expected = oracle.top_k_accuracy_score(labels, logits, k=k)
    assert measured(train.top_k_accuracy(k), logits, labels) == pytest.approx(expected)


def test_equal_or_nan_outputs_earn_no_more_than_chance():
    top_2 = train.top_k_accuracy(2)
    assert top_2.__name__ == "top_2_accuracy"
    assert float(top_2(np.zeros((4, 4)), np.arange(4))) == 0.5
    assert float(top_2(np.full((4, 4), np.nan), np.arange(4))) == 0
    assert float(train.accuracy(np.full((4, 4), np.nan), np.zeros(4, int))) == 0


@pytest.mark.parametrize(("ours", "theirs"), SCORES)
@pytest.mark.parametrize("average", [None, "macro", "micro", "weighted"])
def test_class_scores_are_those_of_the_whole_pass(ours, theirs, average):
    logits, labels = classified(6)
    logits[:, 4:] = -9  # Class 4 is never predicted, and class 5 occurs nowhere.
    labels[labels == 5] = 0
    expected = theirs(labels, logits.argmax(-1), average=average or "macro", zero_division=0)
    assert measured(ours(average), logits, labels) == pytest.approx(expected)


@pytest.mark.parametrize(("ours", "theirs"), SCORES)
def test_two_classes_score_the_second(ours, theirs):
    logits, labels = classified(2)
    assert measured(ours(), logits, labels) == pytest.approx(theirs(labels, logits.argmax(-1)))


@pytest.mark.parametrize(("ours", "theirs"), SCORES)
@pytest.mark.parametrize("average", ["macro", "micro", "weighted"])
def test_multilabel_scores(ours, theirs, average):
    logits, _ = classified(4)
    truth = np.random.default_rng(0).random(logits.shape) < 0.3
    expected = theirs(truth, logits > 0, average=average)
    assert measured(ours(average, multilabel=True), logits, truth) == pytest.approx(expected)


def test_ignored_labels_count_nowhere():
    logits, labels = classified(5, (37, 6))
    labels[::3, 2:] = labels[20:, 1:] = -100
    kept, truth = logits[labels >= 0], labels[labels >= 0]
    entropy = oracle.log_loss(truth, softmax(kept.astype(float), axis=-1))
    assert measured(train.Perplexity(), logits, labels) == pytest.approx(np.exp(entropy), rel=1e-5)
    f1 = oracle.f1_score(truth, kept.argmax(-1), average="macro")
    assert measured(train.F1(), logits, labels) == pytest.approx(f1)
    accuracy = oracle.accuracy_score(truth, kept.argmax(-1))
    assert float(train.accuracy(logits, labels)) == pytest.approx(accuracy)


PADDED_WITH_0 = {
    "mean": functools.partial(nn.cross_entropy, ignore_index=0),
    "compiled": pb.compile(functools.partial(nn.cross_entropy, ignore_index=0)),
    "flat sum": lambda x, y: nn.cross_entropy(
        x.reshape(-1, 5), y.flatten(), ignore_index=0, reduction="sum"
    ),
    "replaced": lambda x, y: nn.cross_entropy(x, pb.where(y == 0, -100, y)),
    "replaced, then flat": lambda x, y: nn.cross_entropy(
        x.reshape(-1, 5), pb.where(y == 0, -100, y).flatten()
    ),
    "flat, then replaced": lambda x, y: nn.cross_entropy(
        x.reshape(-1, 5), pb.where(y.flatten() == 0, -100, y.flatten())
    ),
}


@pytest.mark.parametrize("loss", PADDED_WITH_0)
def test_what_the_loss_ignores_is_padding_for_the_metrics_too(loss):
    logits, labels = classified(5, (48, 2))
    kept, truth = logits[labels > 0], labels[labels > 0]
    entropy = oracle.log_loss(truth, softmax(kept.astype(float), axis=-1), labels=range(5))
    loader = data.Loader((logits, labels), batch_size=16)

    def in_numpy(outputs, targets):
        outputs, targets = np.asarray(outputs), np.asarray(targets)
        return np.mean(outputs.argmax(-1)[targets > 0] == targets[targets > 0])

    metrics = [train.accuracy, in_numpy, train.F1("micro"), train.Perplexity()]
    learner = train.Learner(Identity(), optim.SGD(), PADDED_WITH_0[loss], metrics=metrics)
    learner.callbacks.append(lambda event, learner: None)
    found, share = learner.evaluate(loader), oracle.accuracy_score(truth, kept.argmax(-1))
    expected = [share, share, share, np.exp(entropy)]
    assert list(found.values())[1:] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_model_that_ends_in_a_sigmoid_says_yes_above_a_half(compiled):
    source = np.random.default_rng(0)
    x, y = source.normal(size=(64, 3)), source.integers(0, 2, (64, 1)).astype(float)
    model = nn.Sequential(linear := nn.Linear(3, 1), nn.sigmoid)
    predicted = np.asarray(linear(pb.asarray(x, dtype=pb.float32))) > 0
    metrics, loader = [train.accuracy, train.F1()], data.Loader((x, y), 8)
    learner = train.Learner(model, optim.SGD(), nn.mse_loss, loader, metrics=metrics)
    with contextlib.nullcontext() if compiled else pb.eager():
        found = learner.evaluate(loader)
    assert found["accuracy"] == pytest.approx(oracle.accuracy_score(y, predicted))
    assert found["f1"] == pytest.approx(oracle.f1_score(y, predicted))


def test_each_head_has_the_padding_of_its_own_loss():
    logits, labels = classified(3, (32, 2))

    def loss(x, y):
        return nn.cross_entropy(x[:, 0], y[:, 0], ignore_index=0) + nn.cross_entropy(
            x[:, 1], y[:, 1]
        )

    def second(x, y):
        return train.accuracy(x[:, 1], y[:, 1])

    expected = oracle.accuracy_score(labels[:, 1], logits[:, 1].argmax(-1))
    assert measured(second, logits, labels, loss) == pytest.approx(expected)


def each(x, y):
    return nn.cross_entropy(x, y, reduction="none")


def picked(x, y):
    return -pb.take_along_axis(nn.log_softmax(x), y[..., None], axis=-1)[..., 0]


MASKS = {
    "factor": lambda x, y: (each(x, y) * (y > 0)).sum() / (y > 0).sum(),
    "where": lambda x, y: pb.where(y == 0, 0, each(x, y)).mean(),
    "selected losses": lambda x, y: each(x, y)[y > 0].mean(),
    "selected outputs": lambda x, y: nn.cross_entropy(x[y > 0], y[y > 0]),
    "flat": lambda x, y: (each(x.reshape(-1, 5), y.flatten()) * (y.flatten() > 0)).mean(),
    "time-major": lambda x, y: (each(x.swapaxes(0, 1), y.T) * (y.T > 0).astype(float)).sum(),
    "by hand": lambda x, y: (picked(x, y) * (y > 0)).sum() + 0.1 * (x**2).mean(),
    "from NumPy": lambda x, y: (each(x, y) * pb.asarray(np.array(y.tolist()) > 0)).mean(),
}
NO_MASKS = {
    "hard samples": lambda x, y: (losses := each(x, y))[losses > 1].mean(),
    "focal": lambda x, y: ((losses := each(x, y)) * (losses > 1)).mean(),
    "one-hot": lambda x, y: -(nn.log_softmax(x) * (y[..., None] == pb.arange(5))).mean(),
    "two parts": lambda x, y: (each(x, y) * (y > 0)).mean() + (each(x, y) * (y == 0)).mean(),
}


@pytest.mark.parametrize("name", [*MASKS, *NO_MASKS])
def test_what_a_loss_masks_by_itself_is_padding_for_the_metrics(name):
    logits, labels = classified(5, (48, 3))
    which = labels > (0 if name in MASKS else -1)
    metrics = [train.accuracy, train.F1("micro"), train.ConfusionMatrix(), oracle.accuracy_score]
    learner = train.Learner(Identity(), optim.SGD(), (MASKS | NO_MASKS)[name], metrics=metrics)
    with contextlib.nullcontext() if name in ("factor", "by hand") else pb.eager():
        found = learner.evaluate(data.Loader((logits, labels), batch_size=12))
    share = oracle.accuracy_score(labels[which], logits[which].argmax(-1))
    assert [found[x] for x in ("accuracy", "micro_f1", "accuracy_score")] == pytest.approx(
        [share] * 3
    )
    assert found["confusion_matrix"].sum() == which.sum()


def rows(x, y):
    return [(x[n, :end], y[n, :end]) for n, end in enumerate((y > 0).sum(1).tolist()) if end]


CUTS = {
    "loop": (lambda x, y: sum(nn.cross_entropy(*pair) for pair in rows(x, y)), lambda y: y > 0),
    "joined": (
        lambda x, y: nn.cross_entropy(*map(pb.concat, zip(*rows(x, y), strict=True))),
        lambda y: y > 0,
    ),
    "end": (lambda x, y: nn.cross_entropy(x[:, :2], y[:, :2]), lambda y: np.s_[:, :2]),
    "start": (lambda x, y: nn.cross_entropy(x[:, 2:], y[:, 2:]), lambda y: np.s_[:, 2:]),
    "samples": (lambda x, y: each(x, y)[:3].mean(), lambda y: np.arange(12) % 4 < 3),
    "one head": (lambda x, y: nn.cross_entropy(x[:, 0], y[:, 0]), lambda y: np.s_[:]),
    "every sample": (lambda x, y: sum(map(nn.cross_entropy, x, y)), lambda y: np.s_[:]),
}


@pytest.mark.parametrize("name", CUTS)
def test_what_a_loss_cuts_off_is_padding_too(name):
    (loss, kept), (logits, labels) = CUTS[name], classified(5, (12, 3))
    lengths = np.array([3, 1, 0, 2, 1, 1, 1, 1, 3, 3, 0, 3])
    labels = np.maximum(labels, 1) * (np.arange(3) < lengths[:, None])
    learner = train.Learner(Identity(), optim.SGD(), loss, metrics=[train.ConfusionMatrix()])
    with contextlib.nullcontext() if name in ("joined", "end") else pb.eager():
        found = learner.evaluate(data.Loader((logits, labels), batch_size=4))["confusion_matrix"]
    pair = (x[kept(labels)].flatten() for x in (labels, logits.argmax(-1)))
    np.testing.assert_array_equal(found, oracle.confusion_matrix(*pair, labels=range(5)))


def test_a_metric_of_only_the_part_that_was_cut_off_gets_all_of_that():
    x, y = np.random.default_rng(0).normal(size=(2, 8, 4, 3))

    def rest(x, y):
        return train.mean_absolute_error(x[:, 2:], y[:, 2:])

    with pb.eager():
        found = measured(rest, x, y, lambda x, y: nn.mse_loss(x[:, :2], y[:, :2]))
        assert found == pytest.approx(abs(x - y)[:, 2:].mean())
        of_features = lambda x, y: nn.mse_loss(x[..., :2], y[..., :2])  # noqa: E731
        found = measured(train.mean_absolute_error, x, y, of_features)
        assert found == pytest.approx(abs(x - y).mean())


@pytest.mark.parametrize(
    ("loss", "is_masked"),
    [
        (lambda x, y: 1 - 2 * (nn.sigmoid(x) * y).sum() / (nn.sigmoid(x).sum() + y.sum()), False),
        (lambda x, y: nn.softplus(x).mean() - (x * y).mean(), False),
        (lambda x, y: nn.kl_div(nn.log_softmax(x), y), False),
        (nn.cross_entropy, False),
        (nn.binary_cross_entropy_with_logits, False),
        (lambda x, y: nn.mse_loss(x * (y != 0), y * (y != 0)), True),
        (lambda x, y: nn.binary_cross_entropy_with_logits(x, y, weight=y != 0), True),
    ],
)
def test_a_target_of_zero_is_padding_only_if_the_loss_masks_it(loss, is_masked):
    x, labels = classified(3, (20,))
    y = np.eye(3, dtype=np.float32)[labels]
    expected = abs(x - y)[y >= is_masked].mean()
    with pb.eager():
        assert measured(train.mean_absolute_error, x, y, loss) == pytest.approx(expected)


def test_a_mask_among_the_targets_holds_for_elements_too_in_training():
    x, y = np.random.default_rng(0).normal(size=(2, 24, 3)).astype(np.float32)
    mask = y > -0.5

    def error(outputs, targets):
        return train.mean_absolute_error(outputs, targets["y"])

    def signs(outputs, targets):
        return train.accuracy(outputs, targets["y"] > 0, multilabel=True)

    def loss(outputs, targets):
        return ((outputs - targets["y"]) ** 2 * targets["mask"]).mean()

    loader = [(x[n::6], {"y": y[n::6], "mask": mask[n::6] * 1.0}) for n in range(6)]
    model = nn.Linear(3, 3)
    model.weight, model.bias = np.eye(3), np.zeros(3)
    learner = train.Learner(model, optim.SGD(0), loss, loader, metrics=[error, signs])
    learner.fit(epochs=1)
    assert learner.history[0]["train/error"] == pytest.approx(abs(x - y)[mask].mean())
    assert learner.history[0]["train/signs"] == pytest.approx((x * y > 0)[mask].mean())


def test_targets_are_multi_hot_if_the_loss_takes_them_so():
    logits, _ = classified(4, (32,))
    truth, loss = (
        np.random.default_rng(0).random((32, 4)) < 0.3,
        nn.binary_cross_entropy_with_logits,
    )
    assert measured(train.accuracy, logits, logits > 0, loss) == 1
    share = 1 - oracle.hamming_loss(truth, logits > 0)
    assert measured(train.accuracy, logits, truth, loss) == pytest.approx(share)
    assert float(train.accuracy(logits, truth, multilabel=True)) == pytest.approx(share)
    f1 = oracle.f1_score(truth, logits > 0, average="macro")
    assert measured(train.F1(), logits, truth, loss) == pytest.approx(f1)
    with pytest.raises(pb.PullbackError, match="the loss has multi-hot targets"):
        measured(train.top_k_accuracy(2), logits, truth, loss)
    with pytest.raises(pb.PullbackError, match="multilabel=True"):
        float(train.accuracy(logits, truth))


def test_probabilities_are_taken_as_the_loss_takes_them():
    logits, _ = classified(4, (32,))
    targets = softmax(logits[::-1], axis=-1) * (np.arange(32) % 4 > 0)[:, None]
    entropy = -(targets * np.log(softmax(logits, axis=-1))).sum() / 24
    assert measured(train.Perplexity(), logits, targets) == pytest.approx(np.exp(entropy), rel=1e-5)


class Confusion:
    name = "confusion"

    def sums(self, outputs, targets):
        cells = 3 * targets + outputs.argmax(-1)
        return {"counts": (cells[:, None] == pb.arange(9)).sum(0)}

    def result(self, sums):
        return sums["counts"].reshape(3, 3)


def recalls(outputs, targets):
    actual = targets[:, None] == pb.arange(3)
    return (actual & (outputs.argmax(-1) == targets)[:, None]).sum(0) / actual.sum(0)


def test_a_metrics_array_is_kept_in_the_history_the_log_and_snapshots(tmp_path, capsys):
    logits, labels = classified(3, (12,))

    def fitted():
        model, loader = nn.Linear(3, 3), data.Loader((logits, labels), batch_size=4)
        model.weight, model.bias = np.eye(3), np.zeros(3)
        parts = nn.cross_entropy, loader, None, [Confusion(), recalls]
        (learner := train.Learner(model, optim.SGD(0), *parts, run_dir=tmp_path)).fit(epochs=1)
        return learner.history[0]

    for row in (fitted(), fitted(), json.loads((tmp_path / "log.jsonl").read_text())):
        given = labels, logits.argmax(-1)
        np.testing.assert_array_equal(row["train/confusion"], oracle.confusion_matrix(*given))
        np.testing.assert_allclose(row["train/recalls"], oracle.recall_score(*given, average=None))
    assert "[3x3]" in capsys.readouterr().out


def test_mean_absolute_error():
    outputs, targets = np.random.default_rng(0).normal(size=(2, 37, 3))
    expected = oracle.mean_absolute_error(targets, outputs)
    assert measured(train.mean_absolute_error, outputs, targets) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: train.mean_absolute_error(pb.ones((3, 1)), pb.ones(3)), r"\(3, 1\).*\(3,\)"),
        (lambda: train.accuracy(pb.ones((3, 4)), [0, 1]), r"\(3, 4\).*\(2,\)"),
        (lambda: train.accuracy(pb.ones((2, 4)), [0.0, 1.0]), "must be integers"),
        (lambda: float(train.accuracy(pb.ones((2, 4)), [0, 4])), "Label 4 is out of range"),
        (lambda: train.F1("binary").sums(pb.ones((2, 4)), [0, 1]), "needs 2 classes"),
        (lambda: train.F1("mean"), "not 'mean'"),
        (lambda: train.top_k_accuracy(0), "k"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(pb.PullbackError, match=message):
        mistake()
