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
]


class Identity(nn.Module):
    def __call__(self, x):
        return x


def measured(metric, outputs, targets):
    """Evaluate in batches of unequal size."""
    loader = data.Loader((outputs, targets), batch_size=16)
    learner = train.Learner(
        Identity(), optim.SGD(lr=0.1), lambda x, _: x.mean(), loader, metrics=[metric]
    )
    return learner.evaluate(loader)[getattr(metric, "name", None) or metric.__name__]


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
