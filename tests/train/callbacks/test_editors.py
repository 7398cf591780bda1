import numpy as np
import pytest
from scipy import stats

import pullback as pb
from pullback import data, nn, optim, train
from tests.helpers import counting
from tests.train.callbacks.toy import Crash, Line, X, Y, crash_at, descent, learner_with, loss_of


def average_of(weights, decay):
    return np.average(weights, axis=0, weights=decay ** np.arange(len(weights))[::-1])


def test_clipping_limits_each_update():
    learner = learner_with(train.ClipGradients(4.0))
    learner.fit(epochs=4)
    expected = descent(16, edit=lambda grad: grad * min(1, 4 / np.linalg.norm(grad)))
    np.testing.assert_allclose(learner.model.weight, expected[-1], rtol=1e-5)


def test_the_average_is_validated_while_the_weights_train_on():
    average = train.WeightAverage(0.8)
    learner = learner_with(average)
    learner.fit(epochs=3)
    weights = descent(12)
    np.testing.assert_allclose(learner.model.weight, weights[-1], rtol=1e-5)
    expected = average_of(weights, 0.8)
    np.testing.assert_allclose(average.averaged(learner.model).weight, expected, rtol=1e-5)
    losses = [loss_of(average_of(weights[:step], 0.8)) for step in (4, 8, 12)]
    assert [row["valid/loss"] for row in learner.history] == pytest.approx(losses, rel=1e-4)
    np.testing.assert_allclose(learner.predict(learner.valid), X @ expected, atol=1e-5)


def test_the_best_model_is_the_one_that_was_validated():
    learner = learner_with(train.WeightAverage(0.8), train.KeepBest())
    learner.fit(epochs=2)
    np.testing.assert_allclose(learner.model.weight, average_of(descent(8), 0.8), rtol=1e-5)


@pytest.mark.parametrize("stop", [Crash, train.CancelBatch, train.CancelEpoch, train.CancelFit])
def test_a_validation_that_is_cut_short_leaves_the_trained_weights(stop):
    def interrupt(event, learner):
        if event == train.Event.BEFORE_BATCH and not learner.training:
            raise stop

    learner = learner_with(train.WeightAverage(0.8), interrupt)
    if stop is Crash:
        with pytest.raises(Crash):
            learner.fit(epochs=1)
    else:
        learner.fit(epochs=1)
    np.testing.assert_allclose(learner.model.weight, descent(4)[-1], rtol=1e-5)


def test_a_cancelled_step_is_not_averaged():
    def cancel(event, learner):
        if event == train.Event.BEFORE_STEP and learner.batch >= 2:
            raise train.CancelStep

    average = train.WeightAverage(0.5)
    learner_with(average, cancel).fit(epochs=1)
    np.testing.assert_allclose(average.averages["weight"], average_of(descent(2), 0.5), rtol=1e-5)


def test_an_average_can_be_updated_by_hand():
    model, average = Line(), train.WeightAverage(0.5)
    for _ in range(3):
        model.weight += 1
        average.update(model)
    np.testing.assert_allclose(average.averaged(model).weight, (1 / 4 + 2 / 2 + 3) / 1.75)


def test_mixup_trains_on_blended_inputs_and_labels():
    """With one-hot inputs that are their own labels, a blended input is the blended label."""
    seen = []

    def watch(event, learner):
        if event == train.Event.AFTER_BATCH:
            seen.append((learner.training, *map(np.asarray, (learner.inputs, learner.outputs))))
            losses.append(float(learner.loss))

    losses, loader = [], data.Loader((np.eye(6, dtype=np.float32), np.arange(6)), batch_size=6)
    learner = train.Learner(
        nn.Linear(6, 6),
        optim.SGD(lr=0.1),
        nn.cross_entropy,
        loader,
        loader,
        callbacks=[train.MixUp(2.0), watch],
        progress=False,
    )
    learner.fit(epochs=100)
    for (training, inputs, logits), loss in zip(seen, losses, strict=True):
        logarithms = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
        assert loss == pytest.approx(-(inputs * logarithms).sum(-1).mean(), rel=1e-4)
        assert training or np.array_equal(inputs, np.eye(6))
    shares = [1 - inputs.diagonal().min() for training, inputs, _ in seen if training]
    assert stats.kstest(shares, lambda share: 2 * stats.beta.cdf(share, 2, 2)).pvalue > 0.01


def test_cutmix_pastes_one_box_and_weights_the_labels_by_its_area():
    """Each image is filled with its own label, so its mean is the blended label."""
    labels, seen = np.arange(4, dtype=np.float32), []

    def watch(event, learner):
        if event == train.Event.AFTER_BATCH:
            seen.append((np.asarray(learner.inputs)[..., 0], float(learner.loss)))

    def fit(targets, loss):
        images = labels[:, None, None, None] * np.ones((6, 8, 1), np.float32)
        model, callbacks = nn.Linear(1, 1), [train.CutMix(), watch]
        parts = optim.SGD(0), loss, [(images, targets)]
        train.Learner(model, *parts, callbacks=callbacks, progress=False).fit(epochs=20)

    weights = np.array([1, 2, 4, 8], np.float32)
    fit(labels, lambda outputs, y: (y * weights).sum() + 0 * outputs.sum())
    for images, loss in seen:
        assert loss == pytest.approx(images.mean((1, 2)) @ weights, rel=1e-5)
        box = (images != labels[:, None, None]).any(0)
        assert box.sum() == box.any(0).sum() * box.any(1).sum() <= 0.55 * box.size
    assert len({images.tobytes() for images, _ in seen}) > 10

    seen.clear()
    masks = labels[:, None, None] * np.ones((6, 8), np.float32)
    fit(masks, lambda outputs, y: (y[:, 2, 3] * weights).sum() + 0 * outputs.sum())
    assert [loss for _, loss in seen] == [images[:, 2, 3] @ weights for images, _ in seen]
    with pytest.raises(pb.PullbackError, match="CutMix needs images"):
        learner_with(train.CutMix()).fit(epochs=1)


def test_cutmix_joins_the_steps_program_and_resumes_to_the_bit(tmp_path):
    def learner_of(run_dir, *callbacks):
        pb.random.seed(0)
        source = np.random.default_rng(0)
        images, labels = source.normal(size=(16, 4, 4, 1)), source.integers(0, 3, 16)
        model, loader = (
            nn.Sequential(nn.Flatten(), nn.Linear(16, 3)),
            data.Loader((images, labels), 4),
        )
        options = {"callbacks": [train.CutMix(), *callbacks], "run_dir": run_dir, "progress": False}
        return train.Learner(model, optim.SGD(0.1), nn.cross_entropy, loader, **options)

    (unbroken := learner_of(None)).fit(epochs=1)
    with counting() as counts:
        unbroken.fit(epochs=3)
    assert (counts.compiled_runs, counts.compilations) == (8, 0)
    with pytest.raises(Crash):
        learner_of(tmp_path, crash_at(6)).fit(epochs=3)
    (resumed := learner_of(tmp_path)).fit(epochs=3)
    assert resumed.model[1].weight.tolist() == unbroken.model[1].weight.tolist()


def test_mixup_refuses_a_batch_without_floats():
    with pytest.raises(pb.PullbackError, match="this batch has none"):
        learner_with(train.MixUp(), inputs=X.astype(int)).fit(epochs=1)


def test_a_nan_loss_stops_the_run_and_spoils_nothing(tmp_path):
    inputs = X.copy()
    inputs[20] = np.nan
    learner = learner_with(train.StopOnNaN(), inputs=inputs, run_dir=tmp_path)
    with pytest.raises(FloatingPointError, match="The loss is NaN or infinite"):
        learner.fit(epochs=1)
    assert learner.step == 2
    np.testing.assert_allclose(learner.model.weight, descent(2)[-1], rtol=1e-5)
    mended = learner_with(train.StopOnNaN(), run_dir=tmp_path)
    mended.fit(epochs=1)
    np.testing.assert_allclose(mended.model.weight, descent(4)[-1], rtol=1e-5)


def test_an_infinite_gradient_of_a_finite_loss_stops_the_run():
    learner = learner_with(train.StopOnNaN())
    learner.loss_function = lambda outputs, targets: pb.sqrt(outputs).mean()
    with pytest.raises(pb.PullbackError, match="The gradient is NaN or infinite"):
        learner.fit(epochs=1)
    assert learner.model.weight.tolist() == [[0], [0], [0]]


def test_a_plain_run_stops_at_a_reported_nan():
    run = train.Run({}, callbacks=[train.StopOnNaN()], progress=False)
    with pytest.raises(FloatingPointError, match="'train/cost' is nan at step 3"):
        for (x,) in run.batches(data.Loader((np.array([4.0, 1, -1, 9]),), 1), epochs=1):
            train.report(cost=pb.sqrt(x))


def all_together(*others, **options):
    pb.random.seed(0)
    return learner_with(
        train.MixUp(),
        train.ClipGradients(1.0),
        train.WeightAverage(0.9),
        train.StopOnNaN(),
        train.ReduceOnPlateau(patience=1, min_delta=100, factor=0.5),
        train.KeepBest(),
        train.EarlyStopping(patience=9),
        *others,
        model=nn.Sequential(nn.Linear(None, 8), nn.Dropout(0.2), nn.Linear(8, 1)),
        **options,
    )


def test_all_together_a_step_is_one_program_and_nothing_recompiles():
    learner = all_together()
    learner.fit(epochs=1)
    before = pb.counters()
    learner.fit(epochs=4)
    after = pb.counters()
    assert after.compiled_runs - before.compiled_runs == 3 * (4 + 4)
    assert after.compilations == before.compilations
    assert after.interpreted_runs == before.interpreted_runs


def test_all_together_resume_to_the_bit(tmp_path):
    def script(step, **options):
        statistics = train.Statistics(train.Every(steps=3))
        learner = all_together(statistics, crash_at(step), **options)
        learner.fit(epochs=4)
        weights = {path: x.tolist() for path, x in pb.leaves(learner.model).items()}
        return (
            weights,
            learner.history,
            statistics.series,
            learner.predict(data.Loader((X, Y), 8)).tolist(),
        )

    with pytest.raises(Crash):
        script(10, run_dir=tmp_path)
    assert script(None, run_dir=tmp_path) == script(None)
