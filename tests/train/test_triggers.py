import math

import pytest

import pullback as pb
from pullback import train
from pullback.train import _run, _triggers
from tests.train.toy import at, batches_of, scalar_learner

SCORES = [5, 6, 4, math.nan, 4, 3]

# Six epochs of three steps. A firing is written as (step, epochs finished).
TABLE = [
    (lambda: train.Every(steps=4), [(4, 1), (8, 2), (12, 3), (16, 5)]),
    (lambda: train.Every(epochs=2), [(6, 2), (12, 4), (18, 6)]),
    (lambda: train.Every(steps=10, epochs=5), [(10, 3), (15, 5)]),
    (lambda: train.At(steps=[7, 2, 99]), [(2, 0), (7, 2)]),
    (lambda: train.At(epochs=3), [(9, 3)]),
    (lambda: train.Once(), [(1, 0)]),
    (lambda: train.Best("cost"), [(3, 1), (9, 3), (18, 6)]),
    (lambda: train.Best("cost", mode="max"), [(3, 1), (6, 2)]),
    (lambda: lambda event, run: event == "after_batch" and run.step == 11, [(11, 3)]),
]


@pytest.mark.parametrize("restarts", [[], [1, 4, 6, 11]])
@pytest.mark.parametrize(("trigger", "expected"), TABLE)
def test_firing_table(tmp_path, trigger, expected, restarts):
    fired = []
    for steps in [*restarts, 18]:
        callbacks = [
            at("before_epoch", lambda run: train.report(cost=SCORES[run.epoch])),
            train.when(trigger(), lambda run: fired.append((run.step, run.epoch))),
        ]
        learner = scalar_learner(
            [1], [2], [3], valid=batches_of([1]), callbacks=callbacks, run_dir=tmp_path
        )
        learner.fit(steps=steps)
    assert fired == expected


@pytest.mark.parametrize("as_source", [list, iter])
def test_with_accumulation_a_step_fires_once(as_source):
    fired = []
    callback = train.when(train.Every(steps=1), lambda run: fired.append(run.step))
    source = as_source(batches_of(*[[1]] * 5))
    scalar_learner(train=source, accumulate=2, callbacks=[callback]).fit(epochs=1)
    assert fired == [1, 2, 3]


def test_seconds_count_from_the_start_of_the_fit_and_then_from_the_last_firing(monkeypatch):
    class Clock:
        monotonic = staticmethod(lambda: 1000 + 4 * learner.step)

    fired = []
    callback = train.when(train.Every(seconds=10), lambda run: fired.append(run.step))
    learner = scalar_learner([1], [2], callbacks=[callback])
    for module in (_run, _triggers):
        monkeypatch.setattr(module, "time", Clock)
    learner.fit(steps=10)
    assert fired == [3, 6, 9]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: train.Every(), "needs steps="),
        (lambda: train.Every(steps=0), "steps"),
        (lambda: train.Every(seconds=-1), "seconds"),
        (lambda: train.At(epochs=[1.5]), "epochs"),
        (lambda: train.Best("loss", mode="low"), "mode"),
        (lambda: train.when(5, print), "Expected a trigger"),
        (lambda: train.when(train.Once, print), "Expected a trigger"),
        (lambda: train.when(train.Once(), None), "action"),
        (
            lambda: scalar_learner([1], callbacks=[train.when(train.Best("loss"), print)]).fit(1),
            "no 'loss', only epoch, step, train/loss",
        ),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(pb.PullbackError, match=message):
        mistake()
