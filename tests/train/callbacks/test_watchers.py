import functools
import math

import numpy as np
import pytest
from safetensors.numpy import load_file

import pullback as pb
from pullback import data, nn, optim, train
from tests.train.callbacks.toy import (
    Crash,
    Line,
    Scores,
    X,
    crash_at,
    descent,
    learner_with,
    loss_of,
)

SCORES = (5, 4, 4, 3, 3.5, 3, 9, 9, 2, 9, 9, 9)


@pytest.mark.parametrize(
    ("scores", "options", "last_epoch"),
    [
        (SCORES, {"patience": 1}, 3),
        (SCORES, {"patience": 2}, 6),
        (SCORES, {"patience": 5}, 12),
        (SCORES, {"patience": 2, "mode": "max"}, 3),
        (SCORES, {"patience": 3, "min_delta": 2.5}, 4),
        ((math.nan, 1, math.nan, math.nan), {"patience": 2}, 4),
    ],
)
def test_stops_at_the_patience_th_check_without_a_new_best(scores, options, last_epoch):
    learner = learner_with(Scores(*scores), train.EarlyStopping("cost", **options))
    learner.fit(epochs=12)
    assert learner.epoch == len(learner.history) == last_epoch


def test_stays_stopped_until_reset_or_changed(capsys):
    stopper = train.EarlyStopping("cost", patience=1)
    learner = learner_with(Scores(*SCORES), stopper, progress=True)
    learner.fit(epochs=12)
    learner.fit(epochs=12)
    assert learner.epoch == 3
    assert capsys.readouterr().out.count("Stopped early: cost") == 2
    stopper.patience = 2
    learner.fit(epochs=12)
    assert learner.epoch == 6
    stopper.reset()
    learner.fit(epochs=12)
    assert learner.epoch == 11


def test_stays_stopped_after_a_restart_unless_the_script_was_edited(tmp_path):
    def script(patience):
        stopper = train.EarlyStopping("cost", patience)
        learner = learner_with(Scores(*SCORES), stopper, run_dir=tmp_path)
        learner.fit(epochs=12)
        return learner.epoch

    assert script(1) == script(1) == 3
    with pytest.warns(pb.PullbackWarning, match="patience"):
        assert script(2) == 6


def test_a_misspelt_name_is_an_error_that_lists_the_names():
    with pytest.raises(pb.PullbackError, match=r"(?s)'val/loss'.*valid/loss"):
        learner_with(train.EarlyStopping("val/loss")).fit(epochs=1)


@pytest.mark.parametrize(("restore", "step"), [(True, 16), (False, 28)])
def test_the_best_epoch_is_kept_and_written(tmp_path, restore, step):
    for _ in range(2):  # The second time, the run is already finished.
        keep_best = train.KeepBest("cost", restore=restore)
        learner = learner_with(Scores(*SCORES), keep_best, run_dir=tmp_path)
        learner.fit(epochs=7)
        assert (keep_best.epoch, keep_best.best) == (4, 3)
        np.testing.assert_allclose(learner.model.weight, descent(step)[-1], rtol=1e-5)
    written = load_file(tmp_path / "best.safetensors")
    np.testing.assert_allclose(written["weight"], descent(16)[-1], rtol=1e-5)


def test_the_best_weights_survive_a_crash(tmp_path):
    def script(step):
        callbacks = Scores(*SCORES), train.KeepBest("cost"), crash_at(step)
        learner = learner_with(*callbacks, run_dir=tmp_path)
        learner.fit(epochs=7)
        return learner

    with pytest.raises(Crash):
        script(22)
    np.testing.assert_allclose(script(None).model.weight, descent(16)[-1], rtol=1e-5)


class Scripted:
    """A metric whose validation results are 0, 1, 1, 1."""

    def __init__(self, name, **attributes):
        vars(self).update(attributes, name=name)
        self.learner = None

    def sums(self, outputs, targets):
        return {}

    def result(self, sums):
        return min(self.learner.epoch, 1)


@pytest.mark.parametrize(
    ("metric", "is_higher_better"),
    [
        (Scripted("accuracy"), True),
        (Scripted("top5_acc"), True),
        (Scripted("MeanIoU"), True),
        (Scripted("dice_loss"), False),
        (Scripted("hits", mode="max"), True),
        (Scripted("recall_gap", mode="min"), False),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_watchers_know_which_direction_is_better(metric, is_higher_better):
    name, bests = f"valid/{metric.name}", []
    watchers = train.KeepBest(name), train.EarlyStopping(name, 9), train.ReduceOnPlateau(name)
    noting = train.when(train.Best(name), lambda learner: bests.append(learner.epoch))
    metric.learner = learner_with(*watchers, noting, metrics=[metric])
    metric.learner.fit(epochs=4)
    assert [each.best for each in watchers] == [int(is_higher_better)] * 3
    assert bests == [1, 2][: 1 + is_higher_better]


def test_built_in_metrics_have_a_direction_and_an_unknown_one_is_asked_for():
    def mode_of(metric, name):
        keep_best = train.KeepBest(f"valid/{name}")
        keep_best.before_fit(learner_with(metrics=[metric]))
        return keep_best.mode

    assert mode_of(functools.partial(train.accuracy), "accuracy") == "max"
    assert mode_of(train.top_k_accuracy(2), "top_2_accuracy") == "max"
    assert mode_of(train.F1("micro"), "micro_f1") == "max"
    assert mode_of(train.Perplexity(), "perplexity") == "min"
    assert mode_of(train.mean_absolute_error, "mean_absolute_error") == "min"
    with pytest.raises(pb.PullbackError, match="less or more of 'valid/hits'"):
        mode_of(Scripted("hits"), "hits")


@pytest.mark.parametrize("name", ["elbo", "valid/score", "neg_mean_squared_error", "dice_distance"])
def test_a_report_whose_name_does_not_tell_its_direction_is_asked_about(name):
    for watcher in (train.KeepBest(name), train.when(train.Best(name), print)):
        reporter = train.when(train.Every(steps=1), lambda _: train.report(**{name: 1.0}))
        with pytest.raises(pb.PullbackError, match=f"less or more of '{name}'"):
            learner_with(reporter, watcher).fit(epochs=1)


@pytest.mark.parametrize(
    "fits", [[{"steps": n} for n in (3, 6, 12, 13, 21, 28)], [{"more_epochs": 1}] * 7]
)
def test_pauses_do_not_roll_training_back_even_across_a_restart(fits, tmp_path):
    def script(*others):
        keep_best = train.KeepBest("cost")
        learner = learner_with(Scores(*SCORES), keep_best, *others, run_dir=tmp_path)
        for arguments in fits:
            learner.fit(**arguments)
        return learner

    with pytest.raises(Crash):
        script(crash_at(22))
    (unbroken := learner_with(Scores(*SCORES), train.KeepBest("cost"))).fit(epochs=7)
    learner = script(crash_at(None))
    assert learner.history == unbroken.history
    assert learner.model.weight.tolist() == unbroken.model.weight.tolist()


@pytest.mark.parametrize("change", ["assign", "reset", "stop"])
def test_a_fit_goes_on_from_the_best_weights_if_the_script_wants_that(change):
    keep_best, stopper = train.KeepBest("cost"), train.EarlyStopping("cost", 1 + (change != "stop"))
    learner = learner_with(Scores(*SCORES), keep_best, stopper)
    learner.fit(epochs=3)
    if change == "assign":
        learner.model.weight[0] += 1e-6
    else:
        (keep_best if change == "reset" else stopper).reset()
    learner.fit(epochs=4)
    np.testing.assert_allclose(learner.model.weight, descent(12)[-1], rtol=1e-5)


def test_the_best_weights_of_a_replaced_model_do_not_come_back():
    learner = learner_with(Scores(1, 2), keep_best := train.KeepBest("cost"))
    learner.fit(epochs=1)
    learner.model = nn.Sequential(Line())
    learner.fit(epochs=2)
    assert (keep_best.epoch, list(keep_best.weights)) == (2, ["0.weight"])


def test_the_rate_falls_at_each_plateau_down_to_its_floor():
    rates = []
    learner = learner_with(
        Scores(*SCORES),
        train.ReduceOnPlateau("cost", patience=2, factor=0.5, min_lr=0.008),
        train.when(train.Every(epochs=1), lambda learner: rates.append(learner.optimizer.lr)),
        lr=0.04,
    )
    learner.fit(epochs=12)
    assert rates == [0.04] * 5 + [0.02] * 2 + [0.01] * 3 + [0.008] * 2


def test_a_schedule_and_a_plateau_cannot_both_set_the_rate():
    with pytest.raises(pb.PullbackError, match="follows a schedule"):
        learner_with(train.ReduceOnPlateau(), lr=lambda step: 0.1).fit(epochs=1)


def test_a_hand_written_loop_names_what_they_act_on():
    model, optimizer = Line(), optim.SGD(lr=1.0)
    callbacks = [
        train.KeepBest("train/cost", model=model),
        train.ReduceOnPlateau("train/cost", patience=1, factor=0.5, optimizer=optimizer),
        train.EarlyStopping("train/cost", patience=2),
    ]
    run = train.Run({"model": model, "optimizer": optimizer}, callbacks=callbacks, progress=False)
    for _ in run.batches(data.Loader((X,), batch_size=32), epochs=12):
        model.weight += 1
        train.report(cost=SCORES[run.epoch])
    assert (run.epoch, optimizer.lr, float(model.weight[0, 0])) == (6, 0.125, 4)


@pytest.mark.parametrize(
    "make",
    [train.KeepBest, train.ReduceOnPlateau, train.MixUp, train.Statistics],
)
def test_a_plain_run_refuses_callbacks_that_need_a_learner(make):
    run = train.Run({}, callbacks=[make()], progress=False)
    with pytest.raises(pb.PullbackError, match=f"{make.__name__} needs the .* of a Learner"):
        next(run.batches([X], epochs=1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: train.EarlyStopping(3), "name must be a string"),
        (lambda: train.EarlyStopping(patience=0), "patience"),
        (lambda: train.KeepBest(mode="best"), "mode must be"),
        (lambda: train.KeepBest(min_delta=-1), "min_delta must be at least 0"),
        (lambda: train.ReduceOnPlateau(factor=2), "factor must be above 0 and below 1"),
        (lambda: train.ClipGradients("1"), "max_norm must be a number"),
        (lambda: train.WeightAverage(1), "decay must be at least 0 and below 1"),
        (lambda: train.MixUp(math.nan), "alpha must be above 0"),
    ],
)
def test_impossible_settings_are_named(make, message):
    with pytest.raises(pb.PullbackError, match=message):
        make()


def test_a_store_that_fails_for_a_while_neither_ends_the_fit_nor_loses_the_best(tmp_path):
    class Outage(train.Callback):
        def before_epoch(self, run):
            if run.epoch < 2:
                (blocker.mkdir if run.epoch == 0 else blocker.rmdir)()

    blocker = tmp_path / "best.safetensors"
    learner_with(Scores(1, 2), Outage(), train.KeepBest("cost"), run_dir=tmp_path).fit(epochs=2)
    np.testing.assert_allclose(load_file(blocker)["weight"], descent(4)[-1], rtol=1e-5)


def test_weights_that_were_set_after_a_fit_are_evaluated_in_place_of_their_average():
    keep_best = train.KeepBest("valid/loss", "max")
    learner = learner_with(train.WeightAverage(0.9), keep_best)
    learner.fit(epochs=2)
    assert learner.evaluate()["loss"] == pytest.approx(learner.history[0]["valid/loss"])
    learner.model.weight[:] = 1
    assert learner.evaluate()["loss"] == pytest.approx(loss_of(np.ones((3, 1))))
