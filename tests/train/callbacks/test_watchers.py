import math

import numpy as np
import pytest
from safetensors.numpy import load_file

import pullback as pb
from pullback import data, optim, train
from tests.train.callbacks.toy import Crash, Line, Scores, X, crash_at, descent, learner_with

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
    learner = learner_with(Scores(*scores), train.EarlyStopping("score", **options))
    learner.fit(epochs=12)
    assert learner.epoch == len(learner.history) == last_epoch


def test_stays_stopped_until_reset_or_changed(capsys):
    stopper = train.EarlyStopping("score", patience=1)
    learner = learner_with(Scores(*SCORES), stopper, progress=True)
    learner.fit(epochs=12)
    learner.fit(epochs=12)
    assert learner.epoch == 3
    assert capsys.readouterr().out.count("Stopped early: score") == 2
    stopper.patience = 2
    learner.fit(epochs=12)
    assert learner.epoch == 6
    stopper.reset()
    learner.fit(epochs=12)
    assert learner.epoch == 11


def test_stays_stopped_after_a_restart_unless_the_script_was_edited(tmp_path):
    def script(patience):
        stopper = train.EarlyStopping("score", patience)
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
        keeper = train.KeepBest("score", restore=restore)
        learner = learner_with(Scores(*SCORES), keeper, run_dir=tmp_path)
        learner.fit(epochs=7)
        assert (keeper.epoch, keeper.best) == (4, 3)
        np.testing.assert_allclose(learner.model.weight, descent(step)[-1], rtol=1e-5)
    written = load_file(tmp_path / "best.safetensors")
    np.testing.assert_allclose(written["weight"], descent(16)[-1], rtol=1e-5)


def test_the_best_weights_survive_a_crash(tmp_path):
    def script(step):
        callbacks = Scores(*SCORES), train.KeepBest("score"), crash_at(step)
        learner = learner_with(*callbacks, run_dir=tmp_path)
        learner.fit(epochs=7)
        return learner

    with pytest.raises(Crash):
        script(22)
    np.testing.assert_allclose(script(None).model.weight, descent(16)[-1], rtol=1e-5)


def test_the_rate_falls_at_each_plateau_down_to_its_floor():
    rates = []
    learner = learner_with(
        Scores(*SCORES),
        train.ReduceOnPlateau("score", patience=2, factor=0.5, min_lr=0.008),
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
        train.KeepBest("train/score", model=model),
        train.ReduceOnPlateau("train/score", patience=1, factor=0.5, optimizer=optimizer),
        train.EarlyStopping("train/score", patience=2),
    ]
    run = train.Run({"model": model, "optimizer": optimizer}, callbacks=callbacks, progress=False)
    for _ in run.batches(data.Loader((X,), batch_size=32), epochs=12):
        model.weight += 1
        train.report(score=SCORES[run.epoch])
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
