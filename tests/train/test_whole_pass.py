"""Metrics that need all the samples of a pass, and the worst of those samples."""

import functools

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as oracle

import pullback as pb
from pullback import data, nn, optim, train
from tests.helpers import counting
from tests.train.test_metrics import Identity, classified, measured
from tests.train.toy import classifier, fitted, outcome, raising, samples

RANKINGS = [
    (train.AUROC, oracle.roc_auc_score),
    (train.AveragePrecision, oracle.average_precision_score),
]
BINARY = nn.binary_cross_entropy_with_logits


@pytest.mark.parametrize(("ours", "theirs"), RANKINGS)
def test_two_classes_are_ranked_exactly_with_ties_and_far_from_zero(ours, theirs):
    logits, labels = classified(2)
    logits = 100 * logits.round(1)  # As probabilities, most of these would be 0 or 1.
    scores = logits[:, 1].astype(float) - logits[:, 0]
    expected = pytest.approx(theirs(labels, scores), rel=1e-12)
    assert measured(ours(), logits, labels) == expected
    one = logits[:, 1].round()
    assert measured(ours(), one[:, None], labels) == pytest.approx(theirs(labels, one), rel=1e-12)


@pytest.mark.parametrize(("ours", "theirs"), RANKINGS)
@pytest.mark.parametrize("average", ["macro", "micro", "weighted"])
def test_each_of_several_classes_or_labels_is_ranked_against_the_rest(ours, theirs, average):
    logits, labels = classified(4, (27, 2))
    labels[::3, 1] = -100
    kept, truth = logits[labels >= 0].astype(float), np.eye(4)[labels[labels >= 0]]
    expected = theirs(truth, softmax(kept, -1), average=average)
    with pb.eager():
        assert measured(ours(average), logits, labels) == pytest.approx(expected)
        expected = theirs(truth, kept, average=average)
        assert measured(ours(average), kept, truth, BINARY) == pytest.approx(expected)


def test_probabilities_are_ranked_as_they_are():
    logits, labels = classified(3)
    learner = train.Learner(nn.softmax, optim.SGD(), lambda x, _: x.mean(), metrics=[train.AUROC()])
    expected = oracle.roc_auc_score(labels, softmax(logits, -1), multi_class="ovr")
    assert learner.evaluate([(logits, labels)])["auroc"] == pytest.approx(expected)


def test_a_ranking_without_both_classes_or_with_nan_has_no_value():
    with pb.eager():
        assert np.isnan(measured(train.AUROC(), np.arange(3.0), np.ones(3, int)))
        assert np.isnan(measured(train.AveragePrecision(), np.arange(3.0), np.zeros(3, int)))
        assert np.isnan(measured(train.AUROC(), np.array([0, np.nan, 1]), np.array([0, 1, 1])))


@pytest.mark.parametrize("shape", [(37,), (37, 3)])
def test_r2_is_exact_far_from_zero(shape):
    noise, targets = np.random.default_rng(0).normal(size=(2, *shape))
    targets = (targets + 1e6).astype(np.float32)
    outputs = (targets + 0.5 * noise).astype(np.float32)
    expected = oracle.r2_score(targets.astype(float), outputs.astype(float))
    assert measured(train.R2(), outputs, targets) == pytest.approx(expected, rel=1e-9)
    assert measured(train.R2(), outputs, np.ones_like(targets)) == 0


def test_the_confusion_matrix_has_the_actual_classes_as_rows_and_is_drawn():
    logits, labels = classified(3)
    metric = train.ConfusionMatrix(["ant", "$bee$", "cat"])
    expected = oracle.confusion_matrix(labels, logits.argmax(-1))
    np.testing.assert_array_equal(found := measured(metric, logits, labels), expected, strict=True)
    axes = metric.plot(found).axes[0]
    assert [x.get_text() for x in axes.get_yticklabels()] == metric.classes
    assert {x.get_position(): int(x.get_text()) for x in axes.texts}[0, 1] == expected[1, 0]
    with pytest.raises(pb.PullbackError, match="3 classes, but 2 names"):
        measured(train.ConfusionMatrix("ab"), logits, labels)


def test_scikit_learns_functions_get_the_whole_pass_in_their_own_order():
    (logits, labels), (two, truth) = classified(4), classified(2)
    macro = functools.partial(oracle.f1_score, average="macro")
    score, real = two[:, 1], two[:, 0] + two[:, 1]

    def log_loss(y_true, y_pred):  # As earlier releases of scikit-learn name them.
        return oracle.log_loss(y_true, y_pred)

    cases = [
        (log_loss, logits, labels, nn.cross_entropy, (labels, softmax(logits, -1))),
        (oracle.hinge_loss, logits, labels, nn.cross_entropy, (labels, logits)),
        (oracle.hinge_loss, score, truth * 1.0, BINARY, (truth, score)),
        (macro, logits, labels, nn.cross_entropy, (labels, logits.argmax(-1))),
        (oracle.log_loss, logits, labels, nn.cross_entropy, (labels, softmax(logits, -1))),
        (oracle.roc_auc_score, two, truth, nn.cross_entropy, (truth, two[:, 1] - two[:, 0])),
        (oracle.matthews_corrcoef, score, truth * 1.0, BINARY, (truth, score > 0)),
        (oracle.brier_score_loss, score, truth * 1.0, BINARY, (truth, expit(score))),
        (oracle.r2_score, score, real, nn.mse_loss, (real, score)),
    ]
    with pb.eager():
        for metric, *given, expected in cases:
            assert measured(metric, *given) == pytest.approx(metric(*expected), rel=1e-5)


def test_any_function_gets_all_outputs_and_targets_in_order_and_in_their_trees():
    x, y = np.arange(200.0, dtype=np.float32).reshape(100, 2), np.arange(100)
    seen = []
    metric = train.WholePass(lambda *given: seen.append(given) or 7, "seven")
    learner = train.Learner(
        lambda x: {"a.b": x, "c": (-x,)}, optim.SGD(), lambda *_: pb.zeros(()), metrics=[metric]
    )
    assert learner.evaluate(data.Loader((x, y), 3))["seven"] == 7
    np.testing.assert_equal(seen, [({"a.b": x, "c": (-x,)}, y)])
    with pytest.raises(pb.PullbackError, match="cannot join samples of the shapes"):
        learner.evaluate([(x[:2], y[:2]), (x[:2, :1], y[:2])])


def whole_pass_metrics():
    return [train.AUROC(), train.AveragePrecision(), train.ConfusionMatrix(), oracle.log_loss]


@pytest.mark.parametrize("training", [True, False])
def test_a_failure_in_the_middle_of_a_pass_loses_and_repeats_no_sample(tmp_path, training):
    def script(run_dir, *callbacks):
        learner = classifier(run_dir, *callbacks, metrics=whole_pass_metrics())
        learner.valid = data.Loader(samples(24), batch_size=4)
        return outcome(fitted(learner, epochs=2))

    def is_time(x):
        return (x.epoch, x.training, x.batch) == (1, training, 5)

    with pytest.raises(KeyError):
        script(tmp_path, raising(KeyError(), "before_batch", is_time))
    np.testing.assert_equal(script(tmp_path), script(None))


def test_they_join_the_steps_one_program_which_is_replayed(followed_calls):
    learner = fitted(classifier(metrics=whole_pass_metrics(), valid=None), epochs=1)
    followed_calls.clear()
    with counting() as counts:
        learner.fit(epochs=2)
    assert (counts.compiled_runs, counts.compilations, followed_calls) == (10, 0, [])


def test_top_losses_are_the_worst_samples_in_order_whatever_the_shuffle():
    logits, labels = classified(4)
    losses = -np.log(softmax(logits, -1)[np.arange(53), labels])
    worst, loader = np.argsort(-losses)[:5], data.Loader((logits, labels), 8, shuffle=True)
    found = train.Learner(Identity(), optim.SGD(), nn.cross_entropy, None, loader).top_losses(k=5)
    assert [x.position for x in found] == worst.tolist()
    assert [x.loss for x in found] == pytest.approx(losses[worst], rel=1e-5)
    np.testing.assert_equal(
        [x[2:] for x in found], [(logits[n], logits[n], labels[n]) for n in worst]
    )
    first = worst[0]
    cells = [str(first), f"{losses[first]:.4f}", str(labels[first]), str(logits[first].argmax())]
    assert str(found).splitlines()[1].split()[:4] == cells
    with pytest.raises(pb.PullbackError, match="Only images"):
        found.plot()

    own_loss = train.Learner(lambda x, y: nn.cross_entropy(x, y), optim.SGD())
    assert [x.position for x in own_loss.top_losses(loader, 5)] == worst.tolist()


def test_top_losses_put_nan_first_and_draw_images():
    images = np.arange(3.0)[:, None, None, None] * np.eye(4)[..., None]
    learner = train.Learner(lambda x: x.sum((1, 2, 3)), optim.SGD(), nn.mse_loss)
    found = learner.top_losses([(images, np.array([1, np.nan, 0]))])
    assert [x.position for x in found] == [1, 2, 0]
    axes = found.plot().axes[1]
    assert axes.get_title() == "#2 loss 64\ntarget 0\noutput 8"
    np.testing.assert_array_equal(axes.images[0].get_array(), np.eye(4))


def test_iou_takes_masks_without_an_axis_of_channels():
    random = np.random.default_rng(0)
    logits, masks = random.normal(size=(5, 4, 4)), random.random((5, 4, 4)) < [0, 0.5, 0.9, 0]
    expected = oracle.jaccard_score(masks.ravel(), logits.ravel() > 0)
    with pb.eager():
        assert measured(train.IoU(), logits, masks * 1.0, BINARY) == pytest.approx(expected)


def test_top_losses_take_nothing_for_samples_that_is_only_as_long_as_a_batch():
    class Penalised(nn.Module):
        def __init__(self):
            self.weight = pb.asarray([1.0, 2.0, 3.0])

        def __call__(self, x, edges):
            return x, self.weight

    learner = train.Learner(Penalised(), optim.SGD(), lambda o, t: (o[0] - t).sum() + o[1].sum())
    batches = [(np.array(x), np.zeros(3), np.zeros(len(x))) for x in ([5.0, 9.0, 1.0], [2.0, 7.0])]
    worst = learner.top_losses(batches, k=3)
    assert [x[:2] for x in worst] == [(1, 15), (4, 13), (0, 11)]
    assert [x.inputs for x in worst] == [(9,), (7,), (5,)]
